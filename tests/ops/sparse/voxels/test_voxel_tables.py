"""Neighbour tables: how they are ordered, when they are reused, and when they are freed."""

import copy
import gc
import pickle
import weakref

import pytest
import torch
import torch.distributed as dist
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from tilewright.cases.dense_voxels import random_coords
from tilewright.kernels.sparse.voxels.neighbours import Window, table_tile
from tilewright.ops import sparse
from tilewright.runtime.launch import observing
from tilewright.runtime.targets import device_target

SIZE = (2, 6, 7, 8)


def voxels(device, share=0.3):
    coords = random_coords(SIZE, share).to(device)
    return sparse.VoxelTensor(torch.randn(len(coords), 5, device=device), coords, SIZE[1:], SIZE[0])


class UNet(torch.nn.Module):
    def __init__(self, device):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.randn(5, 3, 3, 3, 5, device=device) / 8)
        self.bias = torch.nn.Parameter(torch.randn(5, device=device))

    def forward(self, x):
        parameters = self.weight, self.bias
        x = sparse.subm_conv3d(x, *parameters)
        coarse = sparse.conv3d(x.replace_feature(x.features.relu()), *parameters, 2, 1)
        coarse = sparse.subm_conv3d(coarse, *parameters) + sparse.max_pool3d(x, 3, 2, 1)
        return torch.cat([sparse.inverse_conv3d(coarse, *parameters), sparse.subm_conv3d(x, *parameters)], dim=1)


def results(run, model, x):
    out = run(x)
    return out.coords, out.features, *torch.autograd.grad(out.features.square().sum(), list(model.parameters()))


def table_kernels(function, *arguments):
    names = []
    with observing(lambda kernel, *_: names.append(kernel.__name__)):
        function(*arguments)
    return [name for name in names if name in ("readers_kernel", "arrange_kernel")]


def test_each_geometry_of_each_set_of_sites_is_built_once(device):
    model, x = UNet(device), voxels(device)
    built = table_kernels(results, model, model, x)
    # Two submanifold tables, and one strided table with its reverse.
    assert (built.count("readers_kernel"), built.count("arrange_kernel")) == (3, 4)
    assert table_kernels(results, model, model, x.replace_feature(2 * x.features).to(device)) == []


def test_tables_are_freed_without_the_cycle_collector(device):
    model, x = UNet(device), voxels(device)
    # Compiling a kernel may leave cycles that hold its arguments.
    results(model, model, voxels(device))
    gc.disable()
    try:
        out = model(x)
        coarse, links = next(iter(x.sites._strided.values()))
        watched = [weakref.ref(each) for each in (x.sites, coarse, links, links._table.sources)]
        del x, out, coarse, links
        assert [each() for each in watched] == [None] * 4
    finally:
        gc.enable()


def test_writing_to_coordinates_leaves_the_tensor_as_it_was(device):
    model, coords = UNet(device), random_coords(SIZE, 0.3).to(device, torch.int32)
    features, before = torch.randn(len(coords), 5, device=device), coords.clone()
    x = sparse.VoxelTensor(features, coords, SIZE[1:], SIZE[0])
    expected = model(x).features
    coords[:, 3] = 7 - coords[:, 3]
    x.coords.zero_()
    assert torch.equal(x.coords, before) and torch.equal(model(x).features, expected)
    assert not torch.equal(model(sparse.VoxelTensor(features, coords, SIZE[1:], SIZE[0])).features, expected)


def test_tables_from_inference_serve_training(device):
    model, x = UNet(device), voxels(device)
    with torch.inference_mode():
        same = sparse.VoxelTensor(x.features, x.coords, SIZE[1:], SIZE[0])
        model(same)
    torch.testing.assert_close(results(model, model, same), results(model, model, x), rtol=0, atol=0)
    sparse.global_avg_pool(model(same)).sum().backward()


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))], ids=["copy", "pickle"])
def test_copies_keep_their_history(device, duplicate):
    model = UNet(device).requires_grad_(False)
    coarse = sparse.conv3d(voxels(device), model.weight, model.bias, 2)
    first, second = (sparse.inverse_conv3d(x, model.weight, model.bias) for x in (coarse, duplicate(coarse)))
    assert torch.equal(first.dense(), second.dense())


def test_a_pickle_holds_no_tables(device):
    x = voxels(device)
    size = len(pickle.dumps(x))
    UNet(device)(x)
    assert len(pickle.dumps(x)) < 1.1 * size


@pytest.mark.parametrize("order", [1, -1])
def test_a_key_reaches_either_branch_of_a_sum(device, order):
    weight = torch.randn(5, 3, 3, 3, 5, device=device)
    x = voxels(device)
    fine = sparse.conv3d(x, weight, stride=(1, 1, 2), padding=1)
    main = sparse.conv3d(fine, weight, stride=2, padding=1, indice_key="main")
    shortcut = sparse.conv3d(fine, weight[:, :1, :1, :1], stride=2, indice_key="shortcut")
    first, second = (main, shortcut)[::order]
    total = first + second
    for key, kernel in (("main", weight), ("shortcut", weight[:, :1, :1, :1])):
        up = sparse.inverse_conv3d(total, kernel, indice_key=key)
        assert up.sites is fine.sites
        assert sparse.inverse_conv3d(up, weight).sites is x.sites
    by_default = weight if first is main else weight[:, :1, :1, :1]
    assert sparse.inverse_conv3d(total, by_default).sites is fine.sites
    elsewhere = total.to("meta").history
    assert [len(step.before) for step in elsewhere] == [0, 1, 1] and elsewhere[2].before[0].source.keys.is_meta


def test_sorting_lets_tiles_skip_taps(device):
    """Pairs of sites along x alternate with pairs along y, so unsorted tiles would use five taps each."""
    height = table_tile(device_target(torch.empty(0, device=device).device)).sites
    pairs = [[(0, 0, 3 * i), (0, i % 2, 3 * i + 1 - i % 2)] for i in range(2 * height)]
    coords = torch.tensor(pairs, device=device).view(-1, 3)
    x = sparse.VoxelTensor(torch.zeros(len(coords), 1, device=device), coords, (2, 6 * height), 1)
    table = x.sites.submanifold(Window((3, 3), (1, 1), (1, 1), (1, 1)))._table
    assert table.used.tolist() == [2] * 4


def test_activation_checkpointing(device):
    model, x = UNet(device), voxels(device)
    found = results(lambda x: checkpoint(model, x, use_reentrant=False), model, x)
    torch.testing.assert_close(found, results(model, model, x))


def test_selective_checkpointing_does_not_count_the_operators_that_build_tables(device):
    """They run in the first pass only, so their results would be handed to other calls in the second."""
    model, x = UNet(device), voxels(device)

    def contexts():
        return create_selective_checkpoint_contexts([torch.ops.aten.add.Tensor, torch.ops.aten.arange.start])

    found = results(lambda x: checkpoint(model, x, use_reentrant=False, context_fn=contexts), model, x)
    torch.testing.assert_close(found, results(model, model, x))


@pytest.mark.slow
@pytest.mark.filterwarnings("error:Dynamo does not know")
def test_compiles_with_graph_breaks(device):
    torch.compiler.reset()
    model, graphs = UNet(device), []

    def from_coords(x):
        return model(sparse.VoxelTensor(x.features, x.coords, x.spatial_shape, x.batch_size))

    def backend(graph, inputs):
        graphs.append(graph.code)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    for run in (model, from_coords):
        compiled = torch.compile(run, backend=backend)
        for share in (0.3, 0.5):
            x = voxels(device, share)
            torch.testing.assert_close(results(compiled, model, x), results(model, model, x))
    assert any("relu" in code for code in graphs)


@pytest.mark.parametrize("options", [{"find_unused_parameters": True}, {"static_graph": True}], ids=str)
def test_distributed_data_parallel_sees_into_the_output(device, tmp_path, options):
    model, x = UNet(device), voxels(device)
    expected = results(model, model, x)[2]
    dist.init_process_group("gloo", init_method=f"file://{tmp_path / 'store'}", rank=0, world_size=1)
    try:
        parallel = torch.nn.parallel.DistributedDataParallel(model, **options)

        def halve(_, bucket):
            (future := torch.futures.Future()).set_result(bucket.buffer() / 2)
            return future

        parallel.register_comm_hook(None, halve)
        for _ in range(2):
            model.zero_grad()
            parallel(x).features.square().sum().backward()
            torch.testing.assert_close(model.weight.grad, expected / 2)
    finally:
        dist.destroy_process_group()
