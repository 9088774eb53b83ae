"""Groups of ranks take turns, and each runs several scenarios."""

import itertools
import signal
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor, init_device_mesh
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import tilewright as tw
from tests.checkpoint.support import assert_identical, flip_byte
from tests.ranks import run_ranks
from tilewright.checkpoint import CheckpointError, FlexCheckpoint

pytestmark = pytest.mark.slow


def network(seed):
    """Five rows do not divide among 2, 3 or 4 ranks, and one row leaves some with nothing."""
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(4, 5), nn.Tanh(), nn.Linear(5, 1)).double()


def sharded(model):
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    for module in (model[0], model):
        fully_shard(module, mesh=mesh)
    return model


def train(model, optimizer, steps):
    for step in steps:
        optimizer.zero_grad()
        model(torch.randn(6, 4, generator=torch.Generator().manual_seed(step)).double()).square().mean().backward()
        optimizer.step()


def whole(model):
    return {key: each.full_tensor() if isinstance(each, DTensor) else each for key, each in model.state_dict().items()}


class Position:
    def __init__(self, value):
        self.value = value

    def state_dict(self):
        return {"value": self.value}

    def load_state_dict(self, state):
        self.value = state["value"]


def fsdp_starts(folder):
    model = sharded(network(0))
    train(model, optimizer := torch.optim.AdamW(model.parameters(), lr=0.1), range(3))
    FlexCheckpoint(folder / "fsdp").save(model, optimizer)


def fsdp_goes_on_from_meta(folder):
    with torch.device("meta"):
        model = sharded(network(1))
    optimizer = torch.optim.AdamW(model.parameters())
    FlexCheckpoint(folder / "fsdp").load(model, optimizer, device="cpu")
    train(model, optimizer, range(3, 6))
    future = FlexCheckpoint(folder / "fsdp").save(model, optimizer, blocking=False)
    # Collectives of training, while the save has its own.
    train(model, optimizer, range(100, 110))
    future.result()


def ddp_and_each_ranks_own_state(folder):
    rank, checkpoint = dist.get_rank(), FlexCheckpoint(folder / "ddp")
    model = nn.parallel.DistributedDataParallel(network(0))
    torch.manual_seed(rank)
    checkpoint.save(model, state={"own": Position(rank), "shared": Position(7)}, rng=True)
    expected, state = torch.rand(3), {"own": Position(None), "shared": Position(None)}
    checkpoint.load(model, state=state)
    assert_identical([torch.rand(3), state["own"].value, state["shared"].value], [expected, rank, 7])
    (file,) = checkpoint.path.glob("weights*")
    assert_identical(load_file(file), network(0).state_dict())


def own_state_needs_the_same_ranks(folder):
    checkpoint = FlexCheckpoint(folder / "ddp")
    with pytest.raises(CheckpointError, match="differed between 2 ranks"):
        checkpoint.load(network(1), state={"own": Position(None)})
    checkpoint.load(network(1), state={"shared": (shared := Position(None))})
    assert shared.value == 7


def fused_weights_reach_their_ranks(folder):
    mesh, checkpoint = init_device_mesh("cpu", (2,)), FlexCheckpoint(folder / "fused")
    stored = {"gate": torch.arange(4.0), "up": torch.arange(4.0, 8)}
    checkpoint.save({key: distribute_tensor(value, mesh, [Shard(0)]) for key, value in stored.items()})
    model, rule = (
        {"both": distribute_tensor(torch.zeros(8), mesh, [Shard(0)])},
        "gate, up -> both, axis=0, interleave=2",
    )
    checkpoint.load(model, rules=rule)
    assert model["both"].to_local().tolist() == [[0, 1, 4, 5], [2, 3, 6, 7]][dist.get_rank()]
    file = FlexCheckpoint(folder / "exported").export({"both": model["both"] + 1}, rules=rule, like=checkpoint)
    assert_identical(load_file(file), {key: value + 1 for key, value in stored.items()})


def a_rank_reads_only_its_slice_and_all_hear_of_its_damage(folder):
    mesh, checkpoint = init_device_mesh("cpu", (2,)), FlexCheckpoint(folder / "damaged")
    checkpoint.save({"w": torch.ones(1024, 1024)})
    if dist.get_rank() == 0:
        flip_byte(next(checkpoint.path.glob("weights*")))
    dist.barrier()
    model = {"w": distribute_tensor(torch.zeros(1024, 1024), mesh, [Shard(1)])}
    with pytest.raises(CheckpointError, match=r"On rank 1: .*weights.*damaged"):
        checkpoint.load(model, rules="w^T -> w")
    assert not model["w"].to_local().any()


def one_ranks_mistake_is_raised_on_all(folder):
    checkpoint, is_first = FlexCheckpoint(folder / "ddp"), dist.get_rank() == 0
    with pytest.raises(CheckpointError, match="On rank 1"):
        checkpoint.save(network(0), extra=None if is_first else print)
    with pytest.raises(CheckpointError, match="On rank 1"):
        checkpoint.load(network(0), rules=None if is_first else "nonsense")
    if is_first:
        FlexCheckpoint(folder / "alone", collective=False).save(network(0))


def what_differs_between_ranks_is_refused(folder):
    rank, checkpoint = dist.get_rank(), FlexCheckpoint(folder / "differing")
    model = nn.ModuleDict({"dense": network(0), "expert": nn.Linear(2, 2), "table": tw.nn.HashEmbedding(4, seed=1)})
    model.table(torch.tensor([[1, 2], [2, 1]][rank]))
    optimizer = torch.optim.SGD(model.dense.parameters(), lr=0, momentum=0.9)
    checkpoint.save(model, optimizer, extra="old")
    model.expert.bias.data[1] += rank
    model.table(torch.tensor([10 + rank]))
    train(model.dense[0], optimizer, [rank])
    for save in (
        lambda: checkpoint.save(model, optimizer),
        lambda: checkpoint.save(model, optimizer, blocking=False).result(),
    ):
        with pytest.raises(CheckpointError, match="collective=False") as caught:
            save()
        moments = [f"the optimizer state 'momentum_buffer' of 'dense.0.{name}'" for name in ("weight", "bias")]
        names = ["'expert.bias'", "'table'", *moments]
        assert caught.value.problems == [f"{name} differs between ranks 0 and 1" for name in names]
        assert checkpoint.extra() == "old"
    checkpoint.save({f"experts.{rank}": model.expert.bias})
    checkpoint.load(own := {f"experts.{rank}": torch.zeros(2)}, only=list(own))
    assert_identical(own[f"experts.{rank}"], model.expert.bias.data)


def buffers_are_those_of_the_first_rank(folder):
    model, checkpoint = nn.parallel.DistributedDataParallel(nn.BatchNorm1d(2)), FlexCheckpoint(folder / "buffers")
    model(torch.full((3, 2), 10.0 + dist.get_rank())).sum().backward()
    for source in (model, model.module, model.module.state_dict()):
        checkpoint.save(source)
        checkpoint.load(loaded := nn.BatchNorm1d(2))
        assert loaded.running_mean.tolist() == [1, 1]


def ctrl_c_on_one_rank_ends_the_save_on_all(folder):
    class Pressed(Position):
        def state_dict(self):
            if dist.get_rank() == 1:
                signal.raise_signal(signal.SIGINT)
            return {}

    signal.signal(signal.SIGINT, signal.default_int_handler)
    checkpoint = FlexCheckpoint(folder / "interrupted")
    with pytest.raises(KeyboardInterrupt):
        checkpoint.save(network(0), state={"key": Pressed(0)})
    assert not checkpoint.exists()
    dist.barrier()
    checkpoint.save(network(0), extra=2)
    assert checkpoint.extra() == 2


def ctrl_c_while_an_export_gathers_ends_it_on_all(folder):
    def pressing(tensor):
        if dist.get_rank() == 1 and next(calls) == 1:
            signal.raise_signal(signal.SIGINT)
        return full_tensor(tensor)

    signal.signal(signal.SIGINT, signal.default_int_handler)
    calls, full_tensor = itertools.count(), DTensor.full_tensor
    model, like, target = sharded(network(0)), FlexCheckpoint(folder / "like"), FlexCheckpoint(folder / "stopped")
    like.save(model)
    with mock.patch.object(DTensor, "full_tensor", pressing), pytest.raises(KeyboardInterrupt):
        target.export(model, like=like)
    assert not target.exists()
    dist.barrier()
    assert target.export(model, like=like).exists()


def a_background_save_on_a_subgroup_leaves_later_groups_alone(folder):
    pair = dist.new_group([0, 2])
    if dist.get_rank() != 1:
        checkpoint = FlexCheckpoint(folder / "pair", group=pair)
        checkpoint.save({f"w{dist.get_rank()}": torch.ones(2)}, blocking=False).result()
        assert checkpoint.plan({}).unexpected == ["w0", "w2"]
    dist.all_reduce(count := torch.ones(()), group=dist.new_group([0, 1, 2]))
    assert count == 3


def hooks_of_a_sharded_model_rename_and_compute(folder):
    def migrate(_, state, prefix, *__):
        state[f"{prefix}weight"], state[f"{prefix}bias"] = state.pop(f"{prefix}kernel"), -state[f"{prefix}bias"]

    expected, model, checkpoint = network(0).state_dict(), sharded(network(1)), FlexCheckpoint(folder / "hooked")
    old = expected | {"0.bias": -expected["0.bias"], "0.unknown": torch.ones(1)}
    old["0.kernel"] = old.pop("0.weight")
    checkpoint.save(old)
    model[0].register_load_state_dict_pre_hook(migrate)
    assert checkpoint.load(model, strict=False).unexpected == ["0.unknown"]
    assert_identical(whole(model), expected)
    assert_identical(model(inputs := torch.ones(1, 4).double()), network(0)(inputs))


def tensor_parallel_under_fsdp(folder):
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("data", "tensor"))

    def build(seed, parallel):
        torch.manual_seed(seed)
        model = nn.Sequential(nn.Linear(4, 6), nn.Linear(6, 3))
        if parallel:
            parallelize_module(model, mesh["tensor"], {"0": ColwiseParallel(), "1": RowwiseParallel()})
            fully_shard(model, mesh=mesh["data"])
        return model

    for parallel in (True, False):
        FlexCheckpoint(folder / "2d").save(build(0, parallel))
        FlexCheckpoint(folder / "2d").load(model := build(1, not parallel))
        assert_identical(whole(model), build(0, False).state_dict())


def layouts():
    count = dist.get_world_size()
    line = init_device_mesh("cpu", (count,))
    found = [(line, [placement]) for placement in (Shard(0), Shard(1), Replicate())]
    if count == 4:
        square = init_device_mesh("cpu", (2, 2))
        found += [(square, [first, Shard(0)]) for first in (Shard(0), Shard(1), Replicate())]
    return found


def random_tensors():
    torch.manual_seed(5)
    return {f"w{n}": torch.randn(shape) for n, shape in enumerate([[5, 2], *torch.randint(1, 9, (17, 2)).tolist()])}


def save_in_every_layout(folder):
    choices, tensors = layouts(), random_tensors()
    model = {key: distribute_tensor(tensors[key], *choices[n % len(choices)]) for n, key in enumerate(tensors)}
    FlexCheckpoint(folder / "layouts").save(model)


def load_into_every_layout(folder):
    expected = {key: value.T for key, value in random_tensors().items()}
    for layout in layouts():
        model = {key: distribute_tensor(torch.zeros(value.shape), *layout) for key, value in expected.items()}
        FlexCheckpoint(folder / "layouts").load(model, rules="w*^T -> w*")
        assert_identical({key: value.full_tensor() for key, value in model.items()}, expected)


GROUPS = [
    (4, [save_in_every_layout, load_into_every_layout, tensor_parallel_under_fsdp]),
    (
        2,
        [
            fsdp_starts,
            ddp_and_each_ranks_own_state,
            fused_weights_reach_their_ranks,
            a_rank_reads_only_its_slice_and_all_hear_of_its_damage,
            one_ranks_mistake_is_raised_on_all,
            what_differs_between_ranks_is_refused,
            buffers_are_those_of_the_first_rank,
            hooks_of_a_sharded_model_rename_and_compute,
            ctrl_c_on_one_rank_ends_the_save_on_all,
            ctrl_c_while_an_export_gathers_ends_it_on_all,
        ],
    ),
    (
        3,
        [
            fsdp_goes_on_from_meta,
            own_state_needs_the_same_ranks,
            load_into_every_layout,
            a_background_save_on_a_subgroup_leaves_later_groups_alone,
        ],
    ),
]


def run_scenarios(rank, scenarios, folder):
    for scenario in scenarios:
        scenario(folder)


def test_checkpoints_move_between_numbers_of_ranks(tmp_path):
    for count, scenarios in GROUPS:
        run_ranks(count, run_scenarios, scenarios, tmp_path)
    (model, optimizer), (unbroken, unbroken_optimizer) = (
        (each, torch.optim.AdamW(each.parameters(), lr=lr)) for each, lr in ((network(2), 0.5), (network(0), 0.1))
    )
    FlexCheckpoint(tmp_path / "fsdp").load(model, optimizer)
    train(model, optimizer, range(6, 9))
    train(unbroken, unbroken_optimizer, range(9))
    torch.testing.assert_close(model.state_dict(), unbroken.state_dict(), rtol=1e-12, atol=1e-12)
    next((tmp_path / "fsdp").glob("shards*")).unlink()
    with pytest.raises(CheckpointError, match="shards-"):
        FlexCheckpoint(tmp_path / "fsdp").load(model)
