import copy
import pickle

import pytest
import torch

import tilewright as tw

LAYERS = [
    ("Linear", (6, 4), {}, (3, 6)),
    ("Linear", (6, 4, False), {}, (2, 3, 6)),
    ("Conv2d", (4, 6, 3, 2, 1), {"groups": 2}, (2, 4, 7, 7)),
    ("Conv2d", (4, 6, 3), {"padding": "same", "bias": False}, (4, 7, 7)),
    ("Conv2d", (4, 6, 3), {"padding": 2, "padding_mode": "reflect"}, (2, 4, 7, 7)),
    ("Conv3d", (4, 6, 3), {"padding": 1, "padding_mode": "circular"}, (2, 4, 3, 4, 5)),
    ("ConvTranspose1d", (4, 6, 3, 2, 1, 1), {"groups": 2}, (2, 4, 7)),
    ("ConvTranspose2d", (4, 6, 2, 2), {}, (4, 3, 5)),
    ("ConvTranspose3d", (4, 6, 2), {"dilation": 2, "bias": False}, (2, 4, 3, 4, 5)),
]


@pytest.mark.parametrize(("name", "args", "keywords", "shape"), LAYERS)
def test_layer_replaces_its_twin(device, name, args, keywords, shape):
    theirs = getattr(torch.nn, name)(*args, device=device, **keywords)
    ours = getattr(tw.nn, name)(*args, device=device, **keywords, activation="tanh")
    ours.load_state_dict(theirs.state_dict())
    x = torch.randn(shape, device=device)
    assert isinstance(getattr(tw.nn, name)(*args, **keywords), type(theirs))
    assert repr(ours) == repr(theirs)[:-1].replace("(", "Act(", 1) + ", activation='tanh')"
    for layer in (ours, copy.deepcopy(ours), pickle.loads(pickle.dumps(ours))):
        torch.testing.assert_close(layer(x), theirs(x).tanh())


def test_unknown_activation_is_refused_at_construction():
    with pytest.raises(ValueError, match="unknown activation"):
        tw.nn.Linear(2, 2, activation="Relu")
    with pytest.raises(ValueError, match="unknown activation"):
        tw.nn.Conv2d(2, 2, 1, activation="Relu")


def test_model_runs_on_meta_and_exports():
    model = torch.nn.Sequential(tw.nn.Conv2d(1, 2, 3, activation="gelu"), torch.nn.Flatten(), tw.nn.Linear(18, 4))
    x = torch.randn(5, 1, 5, 5)
    torch.testing.assert_close(torch.export.export(model, (x,)).module()(x), model(x))
    assert model.to("meta")(x.to("meta")).shape == (5, 4)
