"""Record the launches that the cases would make on a GPU, compile them for it, and judge the result."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

import torch

from tilewright import kernels
from tilewright.cases.case import Case, Size
from tilewright.cases.catalog import checked_cases
from tilewright.cases.maker import Maker
from tilewright.common.dtypes import dtype_name
from tilewright.common.errors import TilewrightError
from tilewright.runtime.audit import rules
from tilewright.runtime.audit.compile import compile_records
from tilewright.runtime.audit.coverage import modules_in, unreached
from tilewright.runtime.audit.machine_code import MachineCode
from tilewright.runtime.audit.records import Record
from tilewright.runtime.launch import checked_mode, observing
from tilewright.runtime.settings import tiles_for
from tilewright.runtime.targets import GPU_TARGETS, Target

# Every distinct launch is compiled for this target, and one for each kernel and tile for the others.
PRIMARY_TARGET = "sm_90"


@dataclass
class Launch:
    case: str
    record: Record
    demands: rules.Demands
    code: MachineCode | None = None
    occupancy: float | None = None
    faults: list[str] = field(default_factory=list)

    def as_json(self) -> dict[str, Any]:
        record = self.record
        facts = {"case": self.case, "kernel": record.name, "tile": record.tile, "grid": record.grid}
        code = dataclasses.asdict(self.code) if self.code else {}
        return facts | code | {"occupancy": self.occupancy, "faults": self.faults}


@dataclass
class Plan:
    """`recorded` holds every launch, and `launches` those to compile. `faults` are those of whole cases."""

    target: Target
    recorded: list[Record] = field(default_factory=list)
    launches: list[Launch] = field(default_factory=list)
    faults: list[str] = field(default_factory=list)

    def all_faults(self) -> list[str]:
        found = (f"{each.case}: {each.record.name}: {fault}" for each in self.launches for fault in each.faults)
        return [*self.faults, *found]


def record_case(case: Case, dtype: torch.dtype, target: Target) -> list[Record]:
    records: list[Record] = []
    make = Maker(torch.device("cpu"), dtype, blank=not case.reads_values)
    # A case that `reads_values` runs once, so checked kernels suit it: they take less time to build.
    with tiles_for(target), case.settings(), checked_mode():
        with observing(lambda *launch: records.append(Record.of(*launch)), execute=case.reads_values):
            case.evaluate(case.ours, case.inputs(make), make.like)
    return records


def plan_audit(cases: Iterable[Case], target: Target, *, full: bool) -> Plan:
    plan, seen = Plan(target), set()
    # Aligned cases come first, so that the one launch that stands for a tile is held to the most.
    for case in sorted(cases, key=lambda case: case.size != Size.ALIGNED):
        demands = rules.Demands(case.size == Size.ALIGNED, case.allows_tf32)
        for dtype in case.dtypes:
            name = f"{case.name} {dtype_name(dtype)}"
            try:
                records = record_case(case, dtype, target)
            except TilewrightError as error:
                plan.faults.append(f"{name}: {error}")
                continue
            plan.recorded += records
            if case.needs_tensor_cores and not any(record.has_dot() for record in records):
                plan.faults.append(f"{name}: no tensor-core instruction, as none of its kernels has a dot")
            for record in records:
                key = _identity(record, full or target.name == PRIMARY_TARGET), demands.allows_tf32
                if key not in seen:
                    seen.add(key)
                    plan.launches.append(Launch(name, record, demands))
    return plan


def _identity(record: Record, exact: bool) -> object:
    if exact:
        return record.specialization()
    return id(record.kernel), record.tile, record.tensors()[0].dtype.itemsize


def compile_launches(
    launches: Sequence[Launch], target: Target, on_progress: Callable[[], None] = lambda: None
) -> None:
    """Fill in each launch's code and faults."""
    results = compile_records([launch.record for launch in launches], target)
    for launch, result in zip(launches, results, strict=True):
        launch.faults += rules.launch_faults(launch.record, target)
        if isinstance(result, str):
            launch.faults.append(f"compile error: {result}")
        else:
            launch.code, launch.occupancy = result.code, rules.occupancy(result.code, target)
            launch.faults += rules.code_faults(launch.record, launch.demands, result.source, result.code, target)
        on_progress()


def compile_plans(plans: Sequence[Plan], jobs: int, on_progress: Callable[[], None] = lambda: None) -> None:
    """Each subprocess compiles for one target. With fewer targets than jobs, a target gets several."""
    parts = -(-jobs // len(plans))
    shares = [(plan.launches[part::parts], plan.target) for plan in plans for part in range(parts)]
    pool = ThreadPoolExecutor(jobs)
    try:
        longest_first = sorted(shares, key=lambda share: -len(share[0]))
        for future in [pool.submit(compile_launches, *share, on_progress) for share in longest_first]:
            future.result()
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def unreached_kernels(plans: Sequence[Plan]) -> list[str]:
    """Some kernels serve only some cards, so the other targets' launches count too."""
    audited = {plan.target for plan in plans}
    others = [
        plan_audit(checked_cases(), target, full=False) for target in GPU_TARGETS.values() if target not in audited
    ]
    return unreached(modules_in(kernels), [record for plan in (*plans, *others) for record in plan.recorded])
