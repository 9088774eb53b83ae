"""Work is counted in calls, which unlike time do not depend on the machine's load."""

import cProfile

import pytest
import torch

from tests.checkpoint.support import assert_identical, module_of, saved
from tilewright.checkpoint import FlexCheckpoint


def layers(name, count):
    return {f"{name}.{number}": torch.full((2,), float(number)) for number in range(count)}


def export_unstacked(path, count):
    model, like = layers("e", count), saved(path, {"s": torch.zeros(count, 2)})
    file = FlexCheckpoint(path / "out").export(model, rules="s -> e.*, stack=0", like=like)
    FlexCheckpoint(file).load(loaded := {"s": torch.zeros(count, 2)})
    assert_identical(loaded["s"], torch.stack(list(model.values())))


def stack_and_unstack(path, count):
    model = {key: torch.zeros(2) for key in layers("f", count)}
    saved(path, layers("e", count)).load(model, rules=["e.* -> s, stack=1", "s -> f.*, stack=1"])
    assert_identical(model, layers("f", count))


def load_and_export_ties(path, count):
    model = dict.fromkeys(layers("e", count), torch.zeros(2))
    saved(path, {f"e.{count - 1}": torch.ones(2)}).load(model)
    assert model["e.0"].tolist() == [1, 1]
    FlexCheckpoint(path / "out").export(model, like=saved(path, model))


def one_optimizer_each(path, count):
    model = module_of(layers("e", count))
    optimizers = [torch.optim.SGD([param]) for param in model.parameters()]
    saved(path, model, optimizers).load(model, optimizers)


@pytest.mark.parametrize("work", [export_unstacked, stack_and_unstack, load_and_export_ties, one_optimizer_each])
def test_work_grows_linearly(tmp_path, work):
    def calls(count):
        with cProfile.Profile() as profile:
            work(tmp_path / str(count), count)
        return sum(entry.callcount for entry in profile.getstats())

    calls(2)
    assert calls(200) < 4.5 * calls(50)
