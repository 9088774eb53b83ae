"""Every tunable choice is tested here, on the cases of `tilewright check` that consult it."""

import functools
import random
from contextlib import ExitStack

import pytest
import torch

from tilewright.cases.case import Size
from tilewright.cases.catalog import checked_cases
from tilewright.kernels.dense.conv.tiles import conv
from tilewright.kernels.dense.gemm import gemm
from tilewright.kernels.tiling.choice import TUNABLE_CHOICES
from tilewright.kernels.tiling.tuned import key_of
from tilewright.runtime.settings import tiles_for
from tilewright.runtime.targets import GPU_TARGETS, Target
from tilewright.verify.audit import record_case
from tilewright.verify.check import compare

TARGETS = {"cpu": Target("cpu", 4), **GPU_TARGETS}
LARGE_PRODUCT = {"batch": 1, "m": 4096, "n": 4096, "k": 4096, "dtype": torch.bfloat16, "fused": False, "aligned": True}
GPU_TILE = {"m": 128, "n": 128, "k": 64, "splits": 1, "warps": 4, "stages": 3, "persistent": False}


@functools.cache
def uses(target):
    """For each choice, the cases that consult it, each with a problem."""
    found = {name: {} for name in TUNABLE_CHOICES}

    def note(choice, case, target, *problem):
        found[choice.name].setdefault(case.name, (case, problem))
        return choice.usual(target, *problem)

    for case in checked_cases():
        if not case.compile_only:
            with ExitStack() as stack:
                for choice in TUNABLE_CHOICES.values():
                    stack.enter_context(choice.answering(functools.partial(note, choice, case)))
                record_case(case, case.dtypes[0], target)
    return {name: list(each.values()) for name, each in found.items()}


def random_legal_tile(choice, target, problem, rng):
    """A walk, since the tuner walks too, and most random draws would be illegal."""
    rounded = dict(key_of(choice.name, problem).problem)
    fields = choice.space.fields_of(target, choice.default(target, *problem))
    for _ in range(20):
        fields = rng.choice(choice.space.neighbours(target, fields, rounded))
    return fields


@pytest.mark.parametrize("target", ["cpu", "sm_90"])
@pytest.mark.parametrize("name", TUNABLE_CHOICES)
def test_legal_tiles_give_right_results(name, target):
    choice, rng, target = TUNABLE_CHOICES[name], random.Random(name + target), TARGETS[target]
    small = [use for use in uses(target)[name] if use[0].size == Size.SMALL] or uses(target)[name]
    assert small, "no case of `tilewright check` consults it"
    for case, _ in rng.sample(small, min(2, len(small))):

        @functools.cache
        def answer(target, *problem):
            return choice.default(target, *problem)._replace(**random_legal_tile(choice, target, problem, rng))

        with tiles_for(target), choice.answering(answer), case.settings():
            assert compare(case, case.dtypes[0], torch.device("cpu")).failure is None, case.name
        assert answer.cache_info().currsize


@pytest.mark.parametrize("target", TARGETS.values(), ids=TARGETS)
def test_every_default_has_somewhere_to_climb(target):
    for name, choice in TUNABLE_CHOICES.items():
        for case, problem in uses(target)[name]:
            fields = choice.space.fields_of(target, choice.default(target, *problem))
            assert choice.space.neighbours(target, fields, dict(key_of(name, problem).problem)), (name, case.name)


def test_neighbours_are_one_step_or_one_trade_away():
    start = {"m": 16, "n": 512, "k": 512, "splits": 3}
    found = gemm.space.neighbours(TARGETS["cpu"], start, LARGE_PRODUCT | {"m": 64})
    changes = [{"m": 32}, {"n": 256}, {"k": 1024}, {"k": 256}, {"splits": 6}, {"splits": 1}, {"m": 32, "n": 256}]
    assert found == [start | change for change in changes]


@pytest.mark.parametrize(
    ("target", "tile", "problem"),
    [
        ("sm_89", {"stages": 4}, {}),
        ("sm_90", {"m": 256, "n": 256, "k": 16}, {}),
        ("sm_90", {"splits": 8}, {}),
        ("sm_80", {"persistent": True}, {}),
        ("sm_90", {"persistent": True, "k": 16}, {"dtype": torch.float64}),
        ("sm_90", {"persistent": True, "stages": 4}, {"fused": True}),
        ("gfx942", {"k": 16}, {}),
    ],
)
def test_products_that_a_card_could_not_run_are_illegal(target, tile, problem):
    assert gemm.space.refusal(TARGETS[target], GPU_TILE | {"stages": 2}, LARGE_PRODUCT) is None
    assert "does not fit" in gemm.space.refusal(TARGETS[target], GPU_TILE | tile, LARGE_PRODUCT | problem)


def test_convolutions_keep_their_warps():
    assert "warps" not in conv.space.values(TARGETS["sm_90"])
