import warnings

import pytest
import torch
from torch import nn

import tilewright as tw


class OwnForward(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


class OwnConvolution(nn.Conv2d):
    def _conv_forward(self, x, weight, bias):
        return super()._conv_forward(x, weight - weight.mean(), bias)


class OursChanged(tw.nn.ReLU):
    def forward(self, x):
        return x


class Sealed(nn.Linear):
    def __init_subclass__(cls):
        raise TypeError("sealed")


class Tagged(torch.Tensor):
    pass


def changed(module, **attributes):
    for name, value in attributes.items():
        setattr(module, name, value)
    return module


def scripted(module):
    with warnings.catch_warnings(action="ignore"):
        return torch.jit.script(module)


LEFT = {
    "its class has its own forward": lambda: OwnForward(2, 2),
    "its class has its own _conv_forward": lambda: OwnConvolution(2, 2, 1),
    "has its own forward": OursChanged,
    "its forward was replaced on the instance": lambda: changed(nn.ReLU(), forward=abs),
    "its attribute 'activation' would clash": lambda: changed(nn.Linear(2, 2), activation="relu"),
    "its class cannot be subclassed: sealed": lambda: Sealed(2, 2),
    "its limits are not 0 and 6": lambda: changed(nn.ReLU6(), max_val=1),
    "its weight is complex64": lambda: nn.Linear(2, 2, dtype=torch.complex64),
    "its weight is sparse": lambda: changed(nn.Linear(2, 2), weight=nn.Parameter(torch.eye(2).to_sparse())),
    "its bias is a Tagged": lambda: changed(nn.Linear(2, 2), bias=nn.Parameter(torch.ones(2).as_subclass(Tagged))),
    "it is lazy": lambda: nn.LazyLinear(2),
    "lazy: run the model once": nn.LazyBatchNorm2d,
    "it is TorchScript": lambda: scripted(nn.Linear(2, 2)),
    "no such layer": lambda: nn.PReLU(),
}


@pytest.mark.parametrize("reason", LEFT)
def test_what_is_left_alone_has_its_reason(reason):
    model = nn.Sequential(layer := LEFT[reason]())
    cls, before = type(layer), tw.nn.coverage(model)
    assert tw.nn.coverage(tw.nn.convert(model)) == before
    assert type(layer) is cls
    assert before["0"].status == "left" and reason in before["0"].reason


def test_a_lazy_layer_is_swapped_once_it_has_run():
    layer = nn.LazyLinear(2)
    layer(torch.ones(3))
    assert type(tw.nn.convert(layer)) is tw.nn.Linear


def test_a_child_that_is_never_called_is_not_claimed():
    report = tw.nn.coverage(tw.nn.convert(nn.MultiheadAttention(4, 2)))
    assert report.not_ours == {
        "": "Tilewright has no such layer",
        "out_proj": "its parent reads its weights and never calls it",
    }


def test_before_and_after():
    model = nn.Sequential(nn.Linear(4, 4), nn.ReLU(), nn.CELU(), nn.Linear(4, 4), tw.nn.SwiGLU(), nn.ModuleList())
    model[3].weight = model[0].weight
    statuses = [each.status for each in tw.nn.coverage(model).values()]
    assert statuses == ["convertible", "convertible", "left", "convertible", "ours"]
    assert type(model[0]) is nn.Linear
    assert str(tw.nn.coverage(tw.nn.convert(model))).splitlines() == [
        "status  layer   count  parameters  first  note",
        "ours    Linear  1      20          0      fused",
        "ours    ReLU    1      0           1      fused",
        "ours    Linear  1      4           3",
        "ours    SwiGLU  1      0           4",
        "left    CELU    1      0           2      Tilewright has no such layer",
        "Ours: 4 of 5 layers, 24 of 24 parameters",
    ]
