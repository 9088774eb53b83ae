import copy
from functools import partial

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from tilewright import nn

SHAPES = {"BatchNorm1d": (6, 5, 7), "BatchNorm2d": (6, 5, 3, 4), "BatchNorm3d": (6, 5, 2, 3, 4)}


def assert_trains_alike(ours, theirs, shape, call=None):
    for training in (True, True, True, False):
        x, grad = torch.randn(shape, requires_grad=True), torch.randn(shape)
        found = []
        for layer, function in ((ours, ours if call is None else call), (theirs, theirs)):
            layer.train(training)
            y = function(x)
            found.append((y, torch.autograd.grad(y, [x, *layer.parameters()], grad), layer.state_dict()))
        torch.testing.assert_close(*found)


@pytest.mark.parametrize("name", SHAPES)
def test_layers_match_torchs(name):
    ours, theirs = getattr(nn, name)(5, 1e-3, 0.2), getattr(torch.nn, name)(5, 1e-3, 0.2)
    assert isinstance(ours, type(theirs))
    assert repr(ours) == repr(theirs)
    assert_trains_alike(ours, theirs, SHAPES[name])
    with pytest.raises(ValueError, match="expected"):
        ours(torch.ones(2, 5, 1, 1, 1, 1))


@pytest.mark.parametrize("options", [{"momentum": None}, {"affine": False}, {"track_running_stats": False}], ids=str)
def test_options(options):
    assert_trains_alike(nn.BatchNorm1d(5, **options), torch.nn.BatchNorm1d(5, **options), (20, 5))


def test_statistics_stand_still_once_tracking_is_switched_off():
    ours, theirs = nn.BatchNorm1d(5), torch.nn.BatchNorm1d(5)
    ours.track_running_stats = theirs.track_running_stats = False
    assert_trains_alike(ours, theirs, (20, 5))


def test_a_swap_of_class_is_enough():
    theirs = torch.nn.BatchNorm1d(5)
    ours = copy.deepcopy(theirs)
    ours.__class__ = nn.BatchNorm1d
    assert_trains_alike(ours, theirs, (20, 5))


def test_activation():
    x, layer = torch.randn(20, 5), nn.BatchNorm1d(5, activation="tanh")
    plain = torch.nn.BatchNorm1d(5)(x)
    torch.testing.assert_close((layer(x), layer.activated(x, None)), (plain.tanh(), plain))
    assert repr(layer).endswith("activation='tanh')")
    with pytest.raises(ValueError, match="BatchNorm2d: unknown activation"):
        nn.BatchNorm2d(5, activation="swish")


@pytest.mark.parametrize("name", SHAPES)
def test_torchs_conversion_is_refused_only_if_it_would_drop_an_activation(name):
    convert, kind = torch.nn.SyncBatchNorm.convert_sync_batchnorm, getattr(nn, name)
    assert type(convert(kind(5))) is torch.nn.SyncBatchNorm
    with pytest.raises(TypeError, match=f"{name}Act cannot be replaced .* has no activation='relu'"):
        convert(torch.nn.Sequential(kind(5, activation="relu")))


@pytest.mark.parametrize("momentum", [0.1, None])
def test_a_compiled_layer_moves_its_statistics(momentum):
    torch.compiler.reset()
    ours, theirs = nn.BatchNorm1d(5, momentum=momentum), torch.nn.BatchNorm1d(5, momentum=momentum)
    assert_trains_alike(ours, theirs, (20, 5), torch.compile(ours, fullgraph=True, backend="aot_eager"))


def after_two_calls(layer, call):
    """Both come before one backward pass, as in a siamese network."""
    torch.manual_seed(0)
    x, grad = torch.randn(2, 20, 5, requires_grad=True), torch.randn(2, 20, 5)
    torch.stack([call(each) for each in x]).backward(grad)
    return x.grad, layer.weight.grad, layer.state_dict()


@pytest.mark.parametrize("reentrant", [True, False])
def test_checkpointing_moves_the_statistics_as_it_does_torchs(reentrant):
    layers = nn.BatchNorm1d(5), torch.nn.BatchNorm1d(5)
    found = [after_two_calls(each, partial(checkpoint, each, use_reentrant=reentrant)) for each in layers]
    torch.testing.assert_close(*found)


@pytest.mark.parametrize("momentum", [0.1, None])
def test_compiled_checkpointing_moves_the_statistics_once_a_call(momentum):
    torch.compiler.reset()
    ours, theirs = nn.BatchNorm1d(5, momentum=momentum), torch.nn.BatchNorm1d(5, momentum=momentum)
    compiled = torch.compile(
        lambda x: checkpoint(ours, x, use_reentrant=False), fullgraph=True, backend="aot_eager_decomp_partition"
    )
    torch.testing.assert_close(after_two_calls(ours, compiled), after_two_calls(theirs, theirs))
