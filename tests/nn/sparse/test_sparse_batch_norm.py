import copy

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

import tilewright as tw
from tests.compare import assert_as_accurate
from tests.ranks import run_ranks
from tilewright.nn.sparse import BatchNorm, SyncBatchNorm, VoxelTensor

RANKS, WIDTH = 2, 16


def in_a_row(features):
    coords = torch.zeros(len(features), 4, dtype=torch.int32, device=features.device)
    coords[:, 3] = torch.arange(len(features))
    return VoxelTensor(features, coords, (1, 1, 999), 1)


def with_twin(layer, **options):
    """The layer with random parameters, and a BatchNorm1d that has its state."""
    for each in layer.parameters():
        torch.nn.init.normal_(each)
    twin = torch.nn.BatchNorm1d(WIDTH, **options)
    twin.load_state_dict(layer.state_dict())
    return layer, twin


@pytest.mark.parametrize("kind", [BatchNorm, SyncBatchNorm])
def test_one_process_gives_batch_norm_1d_of_the_features(kind, device):
    layer, twin = (each.to(device) for each in with_twin(kind(WIDTH, 1e-3, 0.2), eps=1e-3, momentum=0.2))
    for training in (True, True, False):
        x, grad = torch.randn(50, WIDTH, device=device, requires_grad=True), torch.randn(50, WIDTH, device=device)
        found, expected = layer.train(training)(in_a_row(x)).features, twin.train(training)(x)
        assert_close(found, expected)
        assert_close(
            torch.autograd.grad(found, [x, *layer.parameters()], grad),
            torch.autograd.grad(expected, [x, *twin.parameters()], grad),
        )
        assert_close(layer.state_dict(), twin.state_dict())


def test_no_site_or_a_single_one_is_fine(device):
    layer = with_twin(BatchNorm(WIDTH))[0].to(device)
    assert layer(in_a_row(torch.zeros(0, WIDTH, device=device))).features.shape == (0, WIDTH)
    assert not layer.running_mean.any()
    x = torch.randn(1, WIDTH, device=device, requires_grad=True)
    y = layer(in_a_row(x)).features
    assert_close([y[0], layer.running_mean, layer.running_var], [layer.bias, 0.1 * x[0], torch.ones_like(y[0])])
    with pytest.raises(NotImplementedError, match="second derivative"):
        torch.autograd.grad(y.sum(), x, create_graph=True)
    y.sum().backward()
    assert not x.grad.any() and not layer.weight.grad.any() and (layer.bias.grad == 1).all()


def test_another_activation_takes_voxels_and_shares_statistics_too(device, monkeypatch):
    layer, x = SyncBatchNorm(WIDTH, device=device), torch.randn(9, WIDTH, device=device)
    expected, groups = layer(x).relu(), []
    monkeypatch.setattr(layer, "_group", lambda: "all ranks")
    monkeypatch.setattr("tilewright.ops.sync_batch_norm._of_all_ranks", lambda x, group: groups.append(group) or x)
    assert_close((layer.activated(x, "relu"), layer.activated(in_a_row(x), "relu").features), (expected, expected))
    assert groups == ["all ranks"] * 2


def test_a_sparse_tensor_or_a_wrong_width_is_refused():
    with pytest.raises(TypeError, match="from_sparse_coo"):
        BatchNorm(2)(torch.eye(2).to_sparse())
    with pytest.raises(RuntimeError, match="should contain 3 elements, not 2"):
        BatchNorm(2)(in_a_row(torch.ones(1, 3)))


def test_conversion_keeps_parameters_activations_and_modes():
    model = torch.nn.ModuleList(
        [BatchNorm(2, activation="relu").eval(), torch.nn.BatchNorm2d(2), tw.nn.BatchNorm1d(2, activation="silu")]
    )
    before = model.state_dict(keep_vars=True)
    assert SyncBatchNorm.convert_sync_batchnorm(model, group := object()) is model
    assert all(type(each) is SyncBatchNorm and each.process_group is group for each in model)
    assert [(each.activation, each.training) for each in model] == [("relu", False), (None, True), ("silu", True)]
    after = model.state_dict(keep_vars=True)
    assert list(after) == list(before) and all(after[key] is before[key] for key in before)


def test_conversion_refuses_a_subclass_and_then_changes_nothing():
    model = torch.nn.Sequential(BatchNorm(2), type("Frozen", (torch.nn.BatchNorm2d,), {})(2))
    with pytest.raises(TypeError, match="1 is a Frozen"):
        SyncBatchNorm.convert_sync_batchnorm(model)
    assert type(model[0]) is BatchNorm


@pytest.mark.parametrize("kind", [BatchNorm, SyncBatchNorm])
def test_torchs_conversion_is_refused_with_the_call_to_use(kind):
    model = torch.nn.Sequential(kind(2))
    with pytest.raises(TypeError, match=r"Use tw\.nn\.sparse\.SyncBatchNorm\.convert_sync_batchnorm"):
        torch.nn.SyncBatchNorm.convert_sync_batchnorm(model)
    assert type(model[0]) is kind


def of_one_process(twin, x, grad):
    """The result, the gradients and the running statistics."""
    x = x.detach().requires_grad_()
    y = twin(x).relu()
    gradients = torch.autograd.grad(y, [x, *twin.parameters()], grad.to(x.dtype))
    return [y, *gradients, twin.running_mean, twin.running_var]


def uneven_ranks_equal_one_process(rank, dtype, momentum):
    layer, twin = with_twin(SyncBatchNorm(WIDTH, momentum=momentum, activation="relu"), momentum=momentum)
    replica, wide = DistributedDataParallel(layer), copy.deepcopy(twin).double()
    for counts in ((700, 40), (0, 90), (30, 1), (60, 0)):
        # The ranks' means differ, and are far from zero.
        x = torch.cat([torch.randn(count, WIDTH) + 20 + 3 * at for at, count in enumerate(counts)]).to(dtype)
        grad = torch.randn_like(x)
        layer.zero_grad()
        own = x.split(counts)[rank].requires_grad_()
        y = replica(in_a_row(own)).features
        y.backward(grad.split(counts)[rank])
        found = [y, own.grad, layer.weight.grad * RANKS, layer.bias.grad * RANKS, layer.running_mean, layer.running_var]
        expected, exact = of_one_process(twin, x, grad), of_one_process(wide, x.double(), grad)
        for whole in (expected, exact):
            whole[:2] = [each.split(counts)[rank] for each in whole[:2]]
        for number, results in enumerate(zip(found, expected, exact, strict=True)):
            assert_as_accurate(*(each.detach() for each in results), f"result {number} of {counts} in {dtype}")
    assert layer.num_batches_tracked == 4


def no_rank_has_a_site(rank):
    layer = SyncBatchNorm(WIDTH, activation="relu")
    layer(in_a_row(torch.zeros(0, WIDTH, requires_grad=rank == 0))).features.sum().backward()
    assert not layer.weight.grad.any() and not layer.running_mean.any() and (layer.running_var == 1).all()


def evaluation_and_a_group_of_one_wait_for_nobody(rank):
    groups = [dist.new_group([each]) for each in range(RANKS)]
    if rank == 0:
        x = torch.randn(50, WIDTH)
        assert_close(SyncBatchNorm(WIDTH).eval()(x), torch.nn.BatchNorm1d(WIDTH).eval()(x))
        assert_close(SyncBatchNorm(WIDTH, process_group=groups[0])(x), torch.nn.BatchNorm1d(WIDTH)(x))


def converted_dense_layers_are_shared_too(rank):
    images = torch.randn(5, WIDTH, 3, 3).to(memory_format=torch.channels_last).requires_grad_()
    twin, grad = torch.nn.BatchNorm2d(WIDTH, track_running_stats=False), torch.randn(5, WIDTH, 3, 3)
    layer, own = SyncBatchNorm.convert_sync_batchnorm(copy.deepcopy(twin)), [slice(2), slice(2, 5)][rank]
    found, expected = layer(images[own]), twin(images)
    assert_close(found, expected[own])
    gradients = torch.autograd.grad(found, images, grad[own]), torch.autograd.grad(expected, images, grad)
    assert_close(*(each[own] for (each,) in gradients))


def run_rank(rank):
    uneven_ranks_equal_one_process(rank, torch.float32, 0.1)
    uneven_ranks_equal_one_process(rank, torch.bfloat16, None)
    no_rank_has_a_site(rank)
    converted_dense_layers_are_shared_too(rank)
    evaluation_and_a_group_of_one_wait_for_nobody(rank)


@pytest.mark.slow
def test_two_ranks_give_the_statistics_and_gradients_of_one():
    run_ranks(RANKS, run_rank)
