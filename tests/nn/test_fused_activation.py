"""A layer with `activation=` among the tools that find layers by their class."""

import copy
import pickle

import peft
import pytest
import timm.layers
import torch
from torch import nn

import tilewright as tw

LAYERS = {
    "Linear": ((4, 4), (6, 4)),
    "Conv1d": ((4, 4, 3), (6, 4, 5)),
    "Conv2d": ((4, 4, 3), (6, 4, 5, 5)),
    "BatchNorm1d": ((4,), (6, 4)),
    "BatchNorm2d": ((4,), (6, 4, 5, 5)),
    "BatchNorm3d": ((4,), (6, 4, 2, 2, 2)),
}
BASES = (nn.Linear, nn.modules.conv._ConvNd, nn.modules.batchnorm._BatchNorm)
NORMS = [tw.nn.BatchNorm1d, tw.nn.sparse.BatchNorm, tw.nn.sparse.SyncBatchNorm]


def set_later(name, args):
    layer = getattr(tw.nn, name)(*args)
    layer.activation = "tanh"
    return layer


def pickled_under_the_twins_class(name, args):
    layer = getattr(tw.nn, name)(*args)
    vars(layer)["activation"] = "tanh"
    return pickle.loads(pickle.dumps(layer))


WAYS = {
    "constructor": lambda name, args: getattr(tw.nn, name)(*args, activation="tanh"),
    "sibling": lambda name, args: getattr(tw.nn, f"{name}Act")(*args, activation="tanh"),
    "skip_init": lambda name, args: nn.utils.skip_init(getattr(tw.nn, name), *args, activation="tanh"),
    "copy": lambda name, args: copy.deepcopy(set_later(name, args)),
    "pickle": lambda name, args: pickle.loads(pickle.dumps(set_later(name, args))),
    "pickle of the twin": pickled_under_the_twins_class,
}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("name", LAYERS)
def test_it_has_the_twins_keys_and_is_not_the_twin(name, way):
    args, shape = LAYERS[name]
    layer, twin, x = WAYS[way](name, args), getattr(nn, name)(*args), torch.randn(shape)
    assert type(layer) is getattr(tw.nn, f"{name}Act") and not isinstance(layer, BASES)
    layer.reset_parameters()
    layer.load_state_dict(twin.state_dict())
    assert list(dict(layer.named_parameters())) == list(dict(twin.named_parameters()))
    torch.testing.assert_close(layer(x), twin(x).tanh())
    torch.testing.assert_close(layer.state_dict(), twin.state_dict())
    assert tw.nn.coverage(layer).ours == [""] == list(tw.nn.coverage(layer))


@pytest.mark.parametrize("name", LAYERS)
def test_a_subclass_is_told_what_to_derive_from(name):
    args, _ = LAYERS[name]
    with pytest.raises(TypeError, match=f"Mine cannot take activation='relu'.*tw.nn.{name}Act"):
        type("Mine", (getattr(tw.nn, name),), {})(*args, activation="relu")
    assert type("Mine", (getattr(tw.nn, f"{name}Act"),), {})(*args, activation="relu").activation == "relu"


@pytest.mark.parametrize("name", ["Linear", "Conv1d", "Conv2d"])
def test_peft_refuses_it(name):
    model = nn.Sequential(getattr(tw.nn, name)(*LAYERS[name][0], activation="relu"))
    with pytest.raises(ValueError, match=r"activation='relu'\) is not supported"):
        peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=["0"]))


def test_torchs_quantisation_keeps_the_activation():
    model, x = nn.Sequential(tw.nn.Linear(4, 4, activation="relu")), torch.randn(6, 4)
    assert torch.equal(torch.ao.quantization.quantize_dynamic(model)(x), model(x))


@pytest.mark.parametrize("kind", NORMS)
@pytest.mark.parametrize(
    "rebuild",
    [nn.SyncBatchNorm.convert_sync_batchnorm, timm.layers.convert_sync_batchnorm, timm.layers.convert_splitbn_model],
)
def test_rebuilding_a_norm_is_refused(kind, rebuild):
    model, x = nn.Sequential(kind(4, activation="relu")), torch.randn(6, 4)
    before = model(x)
    with pytest.raises(TypeError, match="has no activation='relu'"):
        rebuild(model)
    assert torch.equal(model(x), before)


@pytest.mark.parametrize("kind", NORMS)
def test_tools_that_adjust_a_norm_reach_it(kind):
    model, twin = copy.deepcopy(nn.Sequential(kind(4, activation="relu"))), nn.Sequential(nn.BatchNorm1d(4))
    batches = [torch.randn(6, 4) + 3 for _ in range(3)]
    for each in (model, twin):
        torch.optim.swa_utils.update_bn(batches, each)
    torch.testing.assert_close(model.state_dict(), twin.state_dict())
    assert model[0].momentum == 0.1

    for module in model.modules():
        if isinstance(module, nn.modules.batchnorm._BatchNorm):
            module.eval().requires_grad_(False)
    assert not model[0].training and not model[0].weight.requires_grad
    torch.func.replace_all_batch_norm_modules_(model)
    assert list(model.state_dict()) == ["0.weight", "0.bias"]


@pytest.mark.parametrize("strict", [False, True])
def test_a_model_of_them_exports_compiles_and_checkpoints(strict, tmp_path):
    model = nn.Sequential(tw.nn.Conv2d(1, 2, 3, activation="gelu"), tw.nn.BatchNorm2d(2, activation="relu")).eval()
    x = torch.randn(5, 1, 5, 5)
    assert torch.equal(torch.export.export(model, (x,), strict=strict).module()(x), model(x))
    assert torch.equal(torch.compile(model, fullgraph=True, backend="aot_eager")(x), model(x))
    (stored := tw.checkpoint.FlexCheckpoint(tmp_path)).save(model)
    stored.load(plain := nn.Sequential(nn.Conv2d(1, 2, 3), nn.BatchNorm2d(2)))
    model.load_state_dict(dict(plain.state_dict()))
    torch.testing.assert_close(model.state_dict(), plain.state_dict())
