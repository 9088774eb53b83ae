import copy
import io
import subprocess
import sys

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, parametrize

import tilewright as tw
from tests.nn.conversion.support import assert_same_function, converted_copy
from tests.operators import operators_of
from tilewright.nn.conversion import convert_products
from tilewright.nn.conversion.twins import stand_in_for


class ZeroBias(nn.Linear):
    def __init__(self, width):
        super().__init__(width, width)

    def reset_parameters(self):
        super().reset_parameters()
        nn.init.zeros_(self.bias)


def small_cnn():
    features = nn.Sequential(nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4), nn.ReLU(inplace=True), nn.MaxPool2d(2))
    return nn.Sequential(features, nn.Flatten(), nn.Linear(16, 5), nn.LogSoftmax(1), nn.Identity())


def test_every_layer_that_has_a_twin_is_swapped():
    twins = [name for name in tw.nn.__all__ if issubclass(getattr(nn, name, object), nn.Module)]
    assert {name: stand_in_for(getattr(nn, name)) for name in twins} == {name: getattr(tw.nn, name) for name in twins}


def test_a_model_computes_the_same(device):
    model = small_cnn().to(device)
    ours = converted_copy(model)
    assert repr(ours) == repr(model)
    assert not tw.nn.coverage(ours).not_ours and "4" not in tw.nn.coverage(ours)
    assert_same_function(ours, model, torch.randn(3, 2, 6, 6, device=device))


@pytest.mark.parametrize("training", [True, False])
def test_a_model_of_volumes_computes_the_same(device, training):
    down = [
        nn.Conv3d(2, 4, 3, padding=1),
        nn.Hardswish(),
        nn.MaxPool3d(2),
        nn.InstanceNorm3d(4, affine=True),
        nn.ELU(0.5),
    ]
    up = [nn.ConvTranspose3d(4, 3, 2, 2), nn.Mish(), nn.AvgPool3d(2), nn.Upsample(scale_factor=2, mode="trilinear")]
    signal = [nn.Flatten(2), nn.InstanceNorm1d(3, track_running_stats=True), nn.MaxPool1d(2), nn.AvgPool1d(3)]
    ends = [nn.Linear(10, 4), nn.Softplus(2), nn.Linear(4, 4), nn.Hardsigmoid(), nn.Dropout(0.0)]
    model = nn.Sequential(*down, *up, *signal, *ends).to(device, torch.float64).train(training)
    ours = converted_copy(model)
    coverage = tw.nn.coverage(ours)
    assert not coverage.not_ours and [name for name in coverage if coverage[name].fused] == [
        "0",
        "1",
        "5",
        "6",
        "15",
        "16",
    ]
    assert_same_function(ours, model, torch.randn(2, 2, 4, 4, 4, dtype=torch.float64, device=device))


def test_what_has_no_kernel_or_is_left_to_inductor_stays():
    model = tw.nn.convert(nn.Sequential(nn.Upsample(4, mode="bicubic"), nn.Dropout()), pointwise=False)
    assert [type(each) for each in model] == [nn.Upsample, nn.Dropout]
    assert tw.nn.coverage(model).not_ours["0"] == "Tilewright has no bicubic interpolation"


def test_objects_keys_ties_and_hooks_stay():
    model = nn.Sequential(nn.Embedding(7, 4), nn.Linear(4, 7, bias=False))
    model[1].weight = model[0].weight
    seen = []
    handle = model[1].register_forward_hook(lambda module, *_: seen.append(module))
    before = [*model.modules(), *model.parameters()], list(model.state_dict())
    assert tw.nn.convert(model) is model
    assert list(map(id, before[0])) == list(map(id, [*model.modules(), *model.parameters()]))
    assert before[1] == list(model.state_dict())
    assert operators_of(model, torch.tensor([1, 2])) == ["embedding", "linear"]
    handle.remove()
    model(torch.tensor([1]))
    assert seen == [model[1]]


def test_converting_twice_changes_nothing():
    model = nn.ModuleList([small_cnn(), ZeroBias(4), parametrizations.weight_norm(nn.Linear(4, 4))])
    classes = [type(each) for each in tw.nn.convert(model).modules()]
    assert [type(each) for each in tw.nn.convert(model).modules()] == classes


def test_a_bare_layer_and_one_on_meta_are_swapped():
    assert type(tw.nn.convert(nn.Linear(2, 2, device="meta"))) is tw.nn.Linear


@pytest.mark.parametrize("function", [tw.nn.convert, tw.nn.coverage])
def test_only_a_module_is_accepted(function):
    with pytest.raises(TypeError, match="Module, not a OrderedDict"):
        function(nn.Linear(2, 2).state_dict())


def test_a_subclass_without_its_own_forward_keeps_its_methods():
    layer, x = tw.nn.convert(ZeroBias(4)), torch.randn(3, 4)
    assert isinstance(layer, ZeroBias) and type(layer).__name__ == "ZeroBias"
    nn.init.ones_(layer.bias)
    layer.reset_parameters()
    assert not layer.bias.any()
    torch.save(layer, file := io.BytesIO())
    for each in (copy.deepcopy(layer), torch.load(io.BytesIO(file.getvalue()), weights_only=False)):
        assert type(each) is type(layer) and each.weight is not layer.weight
        assert torch.equal(each(x), layer(x))
    assert operators_of(type(layer)(4), x) == ["linear"]


def test_a_parametrized_layer_is_swapped_and_can_be_restored():
    model, x = parametrizations.weight_norm(nn.Linear(4, 3)), torch.randn(5, 4)
    ours = converted_copy(model)
    assert operators_of(ours, x) == operators_of(copy.deepcopy(ours), x) == ["linear"]
    assert_same_function(ours, model, x)
    assert [(each.status, each.parameters) for each in tw.nn.coverage(ours).values()] == [("ours", 18)]
    parametrize.remove_parametrizations(ours, "weight")
    assert type(ours) is tw.nn.Linear
    torch.testing.assert_close(ours(x), model(x))


def test_a_compiled_model_is_compiled_again():
    torch.compiler.reset()
    graphs = []
    model = torch.compile(nn.Sequential(nn.Linear(4, 4)), backend=lambda graph, _: graphs.append(graph.code) or graph)
    expected = model(x := torch.randn(3, 4))
    torch.testing.assert_close(tw.nn.convert(model)(x), expected)
    assert ["tilewright" in code for code in graphs] == [False, True]


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize("hooked", [False, True])
@torch.no_grad()
def test_an_encoder_that_nests_a_padded_batch(hooked):
    layer = nn.TransformerEncoderLayer(8, 2, 16, activation=nn.GELU(), batch_first=True)
    model = nn.TransformerEncoder(layer, 2).eval()
    ours = converted_copy(model)
    if hooked:
        ours.layers[1].register_forward_hook(lambda *_: None)
    x, padding = torch.randn(2, 4, 8), torch.arange(4) >= torch.tensor([[4], [2]])
    torch.testing.assert_close(ours(x, src_key_padding_mask=padding), model(x, src_key_padding_mask=padding))
    assert operators_of(ours.train(), x).count("linear") == 4


def test_an_inplace_activation_still_overwrites():
    x = torch.tensor([-1.0, 2.0])
    assert tw.nn.convert(nn.ReLU(inplace=True))(x) is x
    assert x.tolist() == [0, 2]


def test_convert_products_swaps_nothing_else():
    model = convert_products(small_cnn())
    assert tw.nn.coverage(model).ours == ["0.0", "2"]
    assert type(model[0]) is nn.Sequential


def test_transformers_is_not_imported():
    script = "import sys, torch, tilewright as tw; tw.nn.convert(torch.nn.GELU()); exit('transformers' in sys.modules)"
    subprocess.run([sys.executable, "-c", script], check=True)
