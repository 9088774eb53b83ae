import os

import pytest
import torch
import triton

from tests.verify import planted
from tilewright import kernels
from tilewright.cases.catalog import checked_cases
from tilewright.runtime.audit.compile import compile_records
from tilewright.runtime.audit.coverage import modules_in, unreached
from tilewright.runtime.audit.records import Record
from tilewright.runtime.targets import GPU_TARGETS
from tilewright.verify.audit import compile_launches, plan_audit


def audited(cases, target):
    plan = plan_audit(cases, target, full=True)
    compile_launches(plan.launches, target)
    return plan


def faults_of(plan, case):
    return [fault for fault in plan.all_faults() if fault.startswith(case.name + " ")]


@pytest.mark.slow
def test_each_planted_fault_is_caught_and_sound_twins_pass():
    driver = vars(triton.runtime.driver).copy()
    plan = audited([*planted.SOUND, *planted.FAULTY.values()], GPU_TARGETS["sm_90"])
    assert [fault for case in planted.SOUND for fault in faults_of(plan, case)] == []
    for words, case in planted.FAULTY.items():
        assert any(words in fault.partition(":")[2] for fault in faults_of(plan, case)), (words, plan.all_faults())
    assert vars(triton.runtime.driver) == driver
    product = next(launch for launch in plan.launches if launch.case == "product bfloat16")
    assert set(product.code.instructions["tensor_core"]) == {"HGMMA"}
    assert product.code.shared_bytes == 3 * 2 * 64 * 64 * 2
    assert product.occupancy == 4 * 128 / 2048


@pytest.mark.slow
def test_faults_are_caught_on_amd():
    faulty = {words: planted.FAULTY[words] for words in ("narrower than 128 bits", "compiled out")}
    faulty["2^32 threads"] = planted.case("long-grid", planted.add, lambda x: (x, x, x, 1, 2048), grid=(2**24,))
    faulty["spills"] = planted.product_case("large-tile", block=256, block_k=16, num_warps=1)
    faulty["no tensor-core"] = planted.product_case("tiny-tile", block=2, block_k=16)
    sound = [planted.SOUND[0], planted.case("add", planted.add, lambda x: (x, x, x, 1, 4096))]
    plan = audited([*sound, *faulty.values()], GPU_TARGETS["gfx942"])
    assert [fault for case in sound for fault in faults_of(plan, case)] == []
    for words, case in faulty.items():
        assert any(words in fault.partition(":")[2] for fault in faults_of(plan, case)), (words, plan.all_faults())


class EndsTheCompiler:
    def __reduce__(self):
        return os._exit, (7,)


def test_a_compiler_that_dies_is_a_fault():
    record = Record.of(planted.never_launched, (1,), (torch.empty(1),), {"num_warps": EndsTheCompiler()})
    assert ["status 7" in result for result in compile_records([record], GPU_TARGETS["sm_90"])] == [True]


def test_a_kernel_without_a_case_is_caught():
    recorded = plan_audit(planted.SOUND, GPU_TARGETS["sm_90"], full=False).recorded
    assert unreached([planted], recorded) == ["tests.verify.planted.never_launched"]


def test_the_cases_reach_every_kernel():
    recorded = plan_audit(checked_cases(), GPU_TARGETS["sm_90"], full=False).recorded
    assert unreached(modules_in(kernels), recorded) == []


@pytest.mark.parametrize(("target", "full", "count"), [("sm_90", False, 2), ("sm_80", False, 1), ("sm_80", True, 2)])
def test_which_launches_are_compiled(target, full, count):
    cases = [planted.case(f"add-{n}", planted.add, lambda x, n=n: (x, x, x, n, 1024)) for n in (1, 2, 3)]
    assert len(plan_audit(cases, GPU_TARGETS[target], full=full).launches) == count
