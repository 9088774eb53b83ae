import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import tilewright as tw
from tests.nn.sparse.voxel_samples import occupancy, random_voxels
from tilewright.nn import sparse

WIDTH = 16


def dense_weight(layer):
    return layer.weight.double().movedim(-1, 1)


def assert_same_with_gradients(found, exact, leaves):
    grad = torch.randn_like(found)
    assert_close(found, exact.float(), atol=1e-5, rtol=1e-5)
    expected = torch.autograd.grad(exact, leaves, grad.double())
    assert_close(torch.autograd.grad(found, leaves, grad), expected, atol=1e-4, rtol=1e-5)


@pytest.mark.parametrize(("kind", "shape"), [(sparse.SubmConv3d, (6, 7, 5)), (sparse.SubmConv2d, (9, 8))])
def test_a_submanifold_layer_is_the_centred_dense_conv_at_its_sites(kind, shape, device):
    x, dilation = random_voxels(WIDTH, device, shape), (2, 1, 1)[: len(shape)]
    layer = kind(WIDTH, WIDTH, 3, 1, 0, dilation, 1, True, "any", activation="relu", device=device)
    convolve = F.conv3d if len(shape) == 3 else F.conv2d
    exact = convolve(x.dense().double(), dense_weight(layer), layer.bias.double(), 1, "same", dilation)
    assert_same_with_gradients(layer(x).dense(), exact.relu() * occupancy(x), [x.features, *layer.parameters()])


@pytest.mark.parametrize(("kind", "shape"), [(sparse.Conv3d, (6, 7, 5)), (sparse.Conv2d, (9, 8))])
def test_a_strided_layer_is_the_dense_conv_where_it_meets_a_site(kind, shape, device):
    x, axes = random_voxels(WIDTH, device, shape, density=0.1), len(shape)
    geometry = (2, 1, 3)[:axes], (1, 0, 2)[:axes], (1, 2, 1)[:axes]
    layer = kind(WIDTH, WIDTH, 3, *geometry, activation="relu", device=device)
    convolve = F.conv3d if axes == 3 else F.conv2d
    exact = convolve(x.dense().double(), dense_weight(layer), layer.bias.double(), *geometry).relu()
    met = convolve(occupancy(x), exact.new_ones(1, 1, *layer.kernel_size), None, *geometry) > 0
    assert_same_with_gradients(layer(x).dense(), exact * met, [x.features, *layer.parameters()])


def test_inverse_layers_go_back_in_turn_or_by_key(device):
    x = random_voxels(WIDTH, device, (8, 8, 8), density=0.05)
    down = sparse.Conv3d(WIDTH, WIDTH, 2, 2, indice_key="first", activation="relu", device=device)
    up, keyed = (sparse.InverseConv3d(WIDTH, WIDTH, 2, key, activation="relu").to(device) for key in (None, "first"))
    low = up(sparse.MaxPool3d(2)(down(x)))
    assert torch.equal(occupancy(low), occupancy(down(x)))
    for layer in (up, keyed):
        weight = dense_weight(layer).transpose(0, 1)
        exact = F.conv_transpose3d(low.dense().double(), weight, layer.bias.double(), 2).relu() * occupancy(x)
        assert_close(layer(low).dense(), exact.float())
    with pytest.raises(RuntimeError, match="indice_key='other'"):
        sparse.InverseConv3d(WIDTH, WIDTH, 2, indice_key="other").to(device)(low)


def test_pooling_layers_ignore_absent_sites(device):
    x = random_voxels(WIDTH, device)
    filled = x.dense().masked_fill(occupancy(x) == 0, -torch.inf)
    for geometry in ((2,), (3, 2, 1, (1, 2, 1))):
        exact = F.max_pool3d(filled, *geometry).nan_to_num(neginf=0)
        assert torch.equal(sparse.MaxPool3d(*geometry)(x).dense(), exact)
    assert_close(sparse.GlobalAvgPool()(x), (x.dense().sum((2, 3, 4)) / occupancy(x).sum((2, 3, 4))).float())


def network():
    return torch.nn.Sequential(
        sparse.SubmConv3d(WIDTH, WIDTH, 3, bias=False),
        sparse.BatchNorm(WIDTH),
        sparse.ReLU(inplace=True),
        sparse.Conv3d(WIDTH, WIDTH, 3, 2, 1, bias=False),
        sparse.GlobalAvgPool(),
    )


def test_a_sequential_trains_in_mixed_precision_and_sees_each_step(device):
    x, plain = random_voxels(WIDTH, device), network().to(device)
    mixed = tw.nn.MixedPrecision(copy.deepcopy(plain))
    assert list(mixed.state_dict()) == list(plain.state_dict())
    wide, results = copy.deepcopy(plain)(x), []
    for model, forward in ((plain, torch.autocast(device.type, torch.bfloat16)(plain)), (mixed, mixed)):
        (before := forward(x)).sum().backward()
        torch.optim.SGD(model.parameters(), lr=0.1).step()
        results.append([before, forward(x), *(each.grad for each in model.parameters())])
    assert_close(*results)
    assert [each.dtype for each in results[1]] == [torch.bfloat16] * 2 + [torch.float32] * 4
    before, after = results[1][:2]
    assert (before - wide).norm() < 0.02 * wide.norm() < (after - wide).norm()


def test_no_sites_give_zeros_and_zero_gradients(device):
    model = network().to(device)
    (y := model(random_voxels(WIDTH, device, density=0))).sum().backward()
    assert y.shape == (2, WIDTH) and not y.any()
    assert all(not each.grad.any() for each in model.parameters())


def test_convert_copies_and_pickles_keep_the_layers(device):
    x, model = random_voxels(WIDTH, device), network().to(device)
    expected, kinds = model(x), [type(each) for each in model]
    for other in (pickle.loads(pickle.dumps(model)), tw.nn.convert(copy.deepcopy(model))):
        assert [type(each) for each in other] == kinds
        assert torch.equal(other(x), expected)


def test_weights_have_spconvs_shape_and_torchs_spread():
    layer, twin = sparse.Conv3d(32, 500, (3, 1, 2)), torch.nn.Conv3d(32, 500, (3, 1, 2))
    assert layer.weight.shape == (500, 3, 1, 2, 32) and layer.weight.is_contiguous()
    for ours, theirs in zip(layer.parameters(), twin.parameters(), strict=True):
        assert ours.std().item() == pytest.approx(theirs.std().item(), rel=0.1)
    bare = torch.nn.utils.skip_init(sparse.SubmConv2d, 2, 3, 3, dilation=2, bias=False, dtype=torch.float64)
    assert bare.bias is None and bare.weight.dtype == torch.float64
    assert repr(bare) == "SubmConv2d(2, 3, kernel_size=(3, 3), dilation=(2, 2), bias=False)"


@pytest.mark.parametrize(
    ("build", "error", "cause"),
    [
        (lambda: sparse.SubmConv3d(2, 2, 3, stride=2), ValueError, "stride must be 1. Use Conv3d"),
        (lambda: sparse.SubmConv3d(2, 2, (3, 2, 3)), ValueError, "must be odd"),
        (lambda: sparse.Conv3d(2, 2, (3, 3)), RuntimeError, "Conv3d: the kernel size must be 1 or 3 ints"),
        (lambda: sparse.Conv2d(2, 2, 3, padding="same"), TypeError, "padding must be an int or 2 ints"),
        (lambda: sparse.Conv3d(2, 2, 3, padding=-1), RuntimeError, "padding must be .* from 0"),
        (lambda: sparse.Conv3d(2, 2, 3, groups=2), NotImplementedError, "groups must be 1"),
        (lambda: sparse.Conv3d(0, 2, 3), ValueError, "channels must be positive"),
        (lambda: sparse.InverseConv3d(2, 2, 3, activation="soft"), ValueError, "unknown activation"),
        (lambda: sparse.MaxPool3d(2, 0), RuntimeError, "MaxPool3d: stride must be .* from 1"),
    ],
)
def test_a_bad_layer_is_refused_when_it_is_built(build, error, cause):
    with pytest.raises(error, match=cause):
        build()


def test_a_spconv_checkpoint_loads_by_a_rule_for_its_pointwise_convs(tmp_path, device):
    """Spconv multiplies by `weight.view(Cin, Cout)` where the kernel and the stride are 1."""
    model = torch.nn.ModuleDict(
        {
            "conv": sparse.SubmConv3d(WIDTH, WIDTH, 3),
            "norm": sparse.BatchNorm(WIDTH),
            "shortcuts": torch.nn.ModuleList(sparse.SubmConv3d(WIDTH, each, 1, bias=False) for each in (WIDTH, 32)),
        }
    ).to(device)
    stored = {"conv.weight": torch.randn(WIDTH, 3, 3, 3, WIDTH), "conv.bias": torch.randn(WIDTH)}
    stored |= {f"norm.{key}": value + 1 for key, value in torch.nn.BatchNorm1d(WIDTH).state_dict().items()}
    stored |= {f"shortcuts.{at}.weight": torch.randn(each, 1, 1, 1, WIDTH) for at, each in enumerate((WIDTH, 32))}
    torch.save(stored, original := tmp_path / "spconv.pth")
    rules = "shortcuts.*.weight -> shortcuts.*.weight, column_major"
    tw.checkpoint.FlexCheckpoint(original).load(model, rules=rules)

    x = random_voxels(WIDTH, device)
    for at, layer in enumerate(model["shortcuts"]):
        expected = x.features @ stored[f"shortcuts.{at}.weight"].view(WIDTH, -1).to(device)
        assert_close(layer(x).features, expected)
    tw.checkpoint.FlexCheckpoint(back := tmp_path / "back.safetensors").export(model, rules=rules, like=original)
    exported = {key: torch.zeros_like(value) for key, value in stored.items()}
    tw.checkpoint.FlexCheckpoint(back).load(exported)
    assert_close(exported, stored, rtol=0, atol=0)
