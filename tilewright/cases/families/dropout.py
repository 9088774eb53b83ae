"""Dropout."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch.nn.functional as F

from tilewright import ops
from tilewright.cases.case import ALL_DTYPES, BFLOAT16, FLOAT32, as_leaves
from tilewright.cases.declaration import Operator, forward_and_backward
from tilewright.cases.dropout_masks import dropped, first_seed, reseeded
from tilewright.cases.maker import Maker
from tilewright.cases.workload import EAGER, OURS, Call, Contender, Function, Workload, call_of
from tilewright.ops.dropout import seeded_dropout

_RATE = 0.1


def _with_seed(make: Maker, shape: tuple[int, ...]) -> list[Any]:
    return [make.randn(*shape), make.randint(2**62, 1)]


def _workload(shape: tuple[int, ...], make: Maker, grad: bool) -> Workload:
    (x,) = as_leaves([make.randn(*shape)], grad)

    def prepare(function: Function) -> Call:
        return reseeded(call_of(partial(function, p=_RATE), [x]), make.device)

    reference = partial(prepare, partial(dropped, seed=first_seed(x)))
    contenders = [
        Contender(OURS, partial(prepare, ops.dropout), reference=reference),
        Contender(EAGER, partial(prepare, F.dropout)),
    ]
    return Workload(contenders, bytes_moved=(4 if grad else 2) * x.nbytes)


DROPOUT = Operator(lambda x, seed: seeded_dropout(x, seed, _RATE, None), partial(dropped, p=_RATE), _with_seed)

CASES = [
    DROPOUT.small("dropout-odd", (7, 333), dtypes=ALL_DTYPES, derivatives=2),
    DROPOUT.aligned("dropout-large", (1024, 1024), dtypes=FLOAT32 + BFLOAT16),
    DROPOUT.aligned("dropout-64-bit", (2**32 + 4096,), derivatives=0, compile_only=True),
    *forward_and_backward("dropout-tokens", "4096 x 1024", partial(_workload, (4096, 1024))),
    *forward_and_backward("dropout-small", "2048 x 384", partial(_workload, (2048, 384))),
]
