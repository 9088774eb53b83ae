"""Saving, loading and planning with FlexCheckpoint, against `torch.distributed.checkpoint`."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch

from tilewright.cases.declaration import benchmark
from tilewright.cases.maker import Maker
from tilewright.cases.workload import OURS, BenchError, Call, Contender, Workload
from tilewright.checkpoint import FlexCheckpoint

MODEL_BYTES = 512_000_000
# GPT-2's proportions: one large table, matrices of 2 to 9 MB in float32, and twice as many small vectors.
WIDTH = 768
EMBEDDING_SHARE = 0.25

KEY_COUNTS = (1_000, 10_000, 100_000)
RULES = (
    "layers.$L.attn.q, layers.$L.attn.k, layers.$L.attn.v -> layers.$L.attn.qkv, axis=0",
    "layers.*.mlp.up^T -> layers.*.mlp.fc",
    "**.gamma -> **.weight",
    "layers.$L.** -> blocks.${L+1}.**",
)
_UNCHANGED = ("attn.out", "mlp.down", "norm1.bias", "norm2.bias")
SAVED_LAYER = ("attn.q", "attn.k", "attn.v", "mlp.up", "norm1.gamma", "norm2.gamma", *_UNCHANGED)
LIVE_LAYER = ("attn.qkv", "mlp.fc", "norm1.weight", "norm2.weight", *_UNCHANGED)

Transfer = Callable[[torch.nn.Module, Path], None]


def transformer(make: Maker, size: int, width: int) -> torch.nn.Module:
    """A module of `size` bytes to within a row of its embedding, with all its weights zero."""
    nn, elements = torch.nn, size // make.dtype.itemsize
    with torch.device("meta"):
        block = partial(nn.TransformerEncoderLayer, width, nhead=1, dim_feedforward=4 * width)
        per_block = sum(each.numel() for each in block().parameters())
        count = int(elements * (1 - EMBEDDING_SHARE)) // per_block
        embedding = nn.Embedding((elements - count * per_block) // width, width)
        model = nn.ModuleDict({"embedding": embedding, "blocks": nn.ModuleList(block() for _ in range(count))})
    model.to(make.dtype).to_empty(device=make.device).requires_grad_(False)
    for parameter in model.parameters():
        parameter.zero_()
    return model


def _trained(make: Maker, size: int, width: int) -> torch.nn.Module:
    model = transformer(make, size, width)
    for parameter in model.parameters():
        parameter.copy_(make.randn(*parameter.shape))
    return model


def _our_save(model: torch.nn.Module, path: Path) -> None:
    FlexCheckpoint(path).save(model)


def _our_load(model: torch.nn.Module, path: Path, verify: bool = True) -> None:
    # A new object each time, so that nothing is remembered from the call before.
    FlexCheckpoint(path).load(model, verify=verify)


def _dcp_save(model: torch.nn.Module, path: Path, threads: int = 1) -> None:
    import torch.distributed.checkpoint as dcp

    writer = dcp.FileSystemWriter(path, sync_files=True, thread_count=threads, overwrite=True)
    _call_dcp(dcp.save, model, storage_writer=writer)


def _dcp_load(model: torch.nn.Module, path: Path) -> None:
    import torch.distributed.checkpoint as dcp

    _call_dcp(dcp.load, model, storage_reader=dcp.FileSystemReader(path))


def _call_dcp(function: Callable[..., object], model: torch.nn.Module, **storage: Any) -> None:
    from torch.distributed.checkpoint import CheckpointException

    try:
        # It warns of running in one process, and of overwriting.
        with warnings.catch_warnings(action="ignore", category=UserWarning):
            function(model.state_dict(), no_dist=True, **storage)
    except CheckpointException as error:
        # Not an Exception, so it would end the whole run.
        raise BenchError("; ".join(str(cause) for cause, _ in error.failures.values())) from None


def _whole_model_workload(contenders: list[Contender], source: torch.nn.Module) -> Workload:
    weights = list(source.parameters())
    return Workload(
        contenders,
        counted=(sum(each.nbytes for each in weights) / 1e9, "GB/s"),
        host_bound=True,
        expected=weights,
        measures_memory=True,
        memory_landmarks={"largest tensor": max(each.nbytes for each in weights)},
    )


def loading(make: Maker, verify: bool, size: int = MODEL_BYTES, width: int = WIDTH) -> Workload:
    source = _trained(make, size, width)

    def prepare(save: Transfer, load: Transfer) -> Call:
        path, model = make.temporary_folder(), transformer(make, size, width)
        save(source, path)

        def call() -> Iterator[torch.Tensor]:
            load(model, path)
            return model.parameters()

        return call

    ours = Contender(OURS, partial(prepare, _our_save, partial(_our_load, verify=verify)))
    return _whole_model_workload([ours, Contender("dcp", partial(prepare, _dcp_save, _dcp_load))], source)


def saving(make: Maker, size: int = MODEL_BYTES, width: int = WIDTH) -> Workload:
    source = _trained(make, size, width)

    def prepare(save: Transfer, load: Transfer) -> Call:
        path = make.temporary_folder()

        def read_back() -> Iterator[torch.Tensor]:
            model = transformer(make, size, width)
            load(model, path)
            yield from model.parameters()

        def call() -> Iterator[torch.Tensor]:
            save(source, path)
            return read_back()

        return call

    peers = [
        Contender("dcp", partial(prepare, partial(_dcp_save, threads=count), _dcp_load), f"{count}-thread")
        for count in sorted({1, torch.get_num_threads()})
    ]
    return _whole_model_workload([Contender(OURS, partial(prepare, _our_save, _our_load)), *peers], source)


def planning(make: Maker, keys: int) -> Workload:
    layers = range(keys // len(SAVED_LAYER))

    def weight(name: str) -> torch.Tensor:
        return torch.zeros(6 if name == "attn.qkv" else 2, 2, dtype=make.dtype)

    def prepare() -> Call:
        path = make.temporary_folder()
        FlexCheckpoint(path).save({f"layers.{at}.{name}": weight(name) for at in layers for name in SAVED_LAYER})
        model = {f"blocks.{at + 1}.{name}": weight(name) for at in layers for name in LIVE_LAYER}

        def call() -> list[torch.Tensor]:
            if problems := FlexCheckpoint(path).plan(model, rules=list(RULES)).problems:
                raise BenchError(f"the plan does not fit the model: {problems[0]}")
            return []

        return call

    return Workload([Contender(OURS, prepare)], counted=(keys, "keys/s"), host_bound=True, expected=[])


_MODEL = f"a transformer of {MODEL_BYTES // 10**6} MB"
CASES = [
    benchmark("checkpoint-load-unverified", f"into {_MODEL}, with verify=False", partial(loading, verify=False)),
    benchmark("checkpoint-load-verified", f"into {_MODEL}, with checksums", partial(loading, verify=True)),
    benchmark("checkpoint-save", f"{_MODEL}, with fsync", saving),
    *(
        benchmark(f"checkpoint-plan-{keys}", f"{keys:,} keys through {len(RULES)} rules", partial(planning, keys=keys))
        for keys in KEY_COUNTS
    ),
]
