"""SparseAdagrad, SparseFtrl, and SGD with sparse gradients. `tilewright check` holds their formulas to float64."""

import copy
from functools import partial

import pytest
import torch
from torch.testing import assert_close

import tilewright as tw
from tests.optim.sparse_support import WIDTH, random_gradient, sparse, table, twin
from tests.ranks import run_ranks
from tilewright.checkpoint import FlexCheckpoint

KINDS = {
    "sgd": partial(tw.optim.SGD, lr=0.1),
    "adagrad": partial(tw.optim.SparseAdagrad, lr=0.1, initial_accumulator_value=0.3, lr_decay=0.1, weight_decay=0.1),
    "rowwise": partial(tw.optim.SparseAdagrad, lr=0.1, initial_accumulator_value=0.3, rowwise=True),
    "ftrl": partial(tw.optim.SparseFtrl, lr=0.1, l1=0.01, l2=0.1),
}
every_kind = pytest.mark.parametrize("kind", KINDS)


def step_alike(optimizers, params, dense=False, steps=3):
    for _ in range(steps):
        grad = random_gradient(params[0])
        for optimizer, param in zip(optimizers, params, strict=True):
            param.grad = grad.to_dense() if dense else grad.clone()
            optimizer.step()


@pytest.mark.parametrize("dense", [False, True])
def test_adagrad_follows_torchs_and_takes_over_its_state(dense, device):
    ours = twin(theirs := table(dtype=torch.float64, device=device))
    options = dict(lr=0.1, lr_decay=0.05, initial_accumulator_value=0.2, maximize=True)
    optimizers = [tw.optim.SparseAdagrad([ours], **options), torch.optim.Adagrad([theirs], **options)]
    step_alike(optimizers, [ours, theirs], dense)
    assert_close(optimizers[0].state[ours]["sum"], optimizers[1].state[theirs]["sum"])
    optimizers[0] = tw.optim.SparseAdagrad([ours])
    optimizers[0].load_state_dict(copy.deepcopy(optimizers[1].state_dict()))
    step_alike(optimizers, [ours, theirs], dense)
    assert_close(ours, theirs)


@pytest.mark.parametrize("options", [{}, {"maximize": True}, {"momentum": 0.9, "nesterov": True}], ids=str)
def test_sgd_follows_torchs_and_takes_over_its_state(options, device):
    ours = twin(theirs := table(dtype=torch.float64, device=device))
    optimizers = [tw.optim.SGD([ours], 0.1, **options), torch.optim.SGD([theirs], 0.1, **options)]
    step_alike(optimizers, [ours, theirs])
    optimizers[0].load_state_dict(copy.deepcopy(optimizers[1].state_dict()))
    step_alike(optimizers, [ours, theirs])
    assert_close(ours, theirs)


def test_small_steps_of_sgd_add_up_in_a_16_bit_table():
    param = torch.nn.Parameter(torch.ones(400, WIDTH, dtype=torch.bfloat16))
    optimizer = tw.optim.SGD([param], 2**-12)
    param.grad = sparse(range(400), torch.ones_like(param), param.shape)
    for _ in range(128):
        optimizer.step()
    assert abs(param.float().mean().item() - (1 - 2**-5)) < 2e-3 and param.max() < 1 + 2**-9


def test_ftrl_gives_exact_zeros_and_survives_a_rate_of_zero():
    param = torch.nn.Parameter(torch.zeros(2, WIDTH))
    optimizer = tw.optim.SparseFtrl([param], 0.0, l1=1.0, initial_accumulator_value=0.0)
    param.grad = sparse([0, 1], torch.tensor([[0.0], [0.5]]).expand(2, WIDTH), param.shape)
    for rate, moved in ((0.0, [False, False]), (1.0, [False, False]), (1.0, [False, False]), (1.0, [False, True])):
        optimizer.param_groups[0]["lr"] = rate
        optimizer.step()
        assert param.any(1).tolist() == moved and param.isfinite().all()


def model_with(embedding):
    torch.manual_seed(0)
    return torch.nn.Sequential(embedding, torch.nn.Linear(WIDTH, 1, device=embedding.weight.device))


def train(model, optimizer, batches):
    for keys in batches:
        optimizer.zero_grad()
        model(keys).square().mean().backward()
        optimizer.step()


@every_kind
def test_a_growing_hash_table_trains_as_a_plain_one(kind, device):
    batches = [torch.randint(stop, (30,), device=device) for stop in (3, 40, 100)]
    hashed, rows = (tw.nn.HashEmbedding(WIDTH, seed=1, capacity=2, device=device) for _ in range(2))
    plain = tw.nn.Embedding.from_pretrained(rows(torch.arange(100, device=device)).detach(), freeze=False, sparse=True)
    for model in (models := [model_with(hashed), model_with(plain)]):
        train(model, KINDS[kind](model.parameters()), batches)
    assert_close(hashed.export().rows, plain.weight[hashed.keys()])
    assert_close(*(each[1].weight for each in models))


@every_kind
def test_an_evicted_key_comes_back_with_fresh_state(kind):
    results = []
    for history in ([torch.tensor([5])], []):
        hashed = tw.nn.HashEmbedding(WIDTH, seed=1)
        optimizer = KINDS[kind](hashed.parameters())
        train(hashed, optimizer, history or [torch.tensor([6])])
        hashed.evict(max_keys=0)
        train(hashed, optimizer, [torch.tensor([5])])
        results.append(hashed.export().rows)
    assert torch.equal(*results)


def save_and_load(way, folder, model, optimizer, new_model, new_optimizer):
    if way == "state dicts":
        new_model.load_state_dict(model.state_dict())
        new_optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
        return
    FlexCheckpoint(folder).save(model, optimizer)
    FlexCheckpoint(folder).load(new_model, new_optimizer)


@every_kind
@pytest.mark.parametrize("way", ["state dicts", "FlexCheckpoint"])
@pytest.mark.parametrize("is_hashed", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_run_resumes_to_the_bit(kind, way, is_hashed, dtype, tmp_path):
    def start():
        embedding = tw.nn.HashEmbedding(WIDTH, capacity=4) if is_hashed else tw.nn.Embedding(50, WIDTH, sparse=True)
        return (model := model_with(embedding).to(dtype)), KINDS[kind](model.parameters())

    batches, first, second = torch.randint(50, (4, 30)), start(), start()
    train(*first, batches[:2])
    save_and_load(way, tmp_path / "run", *first, *second)
    for each in (first, second):
        train(*each, batches[2:])
    assert_close(first[0].state_dict(), second[0].state_dict(), rtol=0, atol=0)


def test_a_row_wise_state_is_one_number_a_key_and_replaces_another_optimizers():
    hashed = tw.nn.HashEmbedding(WIDTH)
    for make in (tw.optim.SparseAdam, KINDS["rowwise"]):
        train(hashed, make(hashed.parameters()), [torch.arange(3)])
    state = hashed.state_dict()
    assert state["row_sum"].shape == (3, 1) and "exp_avg" not in state
    with pytest.raises(RuntimeError, match="two optimizers"):
        hashed.load_state_dict(state | {"sum": torch.zeros(3, WIDTH)})


def test_a_checkpoint_of_another_optimizer_is_refused(tmp_path):
    hashed = tw.nn.HashEmbedding(WIDTH)
    train(model := model_with(hashed), optimizer := tw.optim.SparseAdam(model.parameters()), [torch.arange(3)])
    FlexCheckpoint(tmp_path / "run").save(model, optimizer)
    with pytest.raises(tw.checkpoint.CheckpointError, match="SparseFtrl cannot go on from the saved SparseAdam"):
        FlexCheckpoint(tmp_path / "run").load(model, KINDS["ftrl"](model.parameters()))


@pytest.mark.parametrize("options", [{"momentum": 0.9}, {"weight_decay": 0.1}], ids=str)
def test_sgd_refuses_to_move_all_rows_of_a_hash_table(options):
    hashed = tw.nn.HashEmbedding(WIDTH)
    with pytest.raises(RuntimeError, match="cannot follow a hash table"):
        train(hashed, tw.optim.SGD(hashed.parameters(), 0.1, **options), [torch.arange(3)])


@every_kind
def test_bad_ids_and_options(kind):
    before = (param := table()).detach().clone()
    param.grad = sparse([1, 20], torch.ones(2, WIDTH), param.shape)
    with pytest.raises(IndexError, match="id 20"):
        KINDS[kind]([param]).step()
    assert torch.equal(param, before)
    with pytest.raises(ValueError, match="Invalid l"):
        KINDS[kind]([param], lr=-1.0)


@every_kind
def test_a_loss_scaler_changes_nothing_and_skips_an_overflow(kind):
    scaled, plain = (tw.nn.HashEmbedding(WIDTH, seed=1) for _ in range(2))
    keys, scaler = torch.arange(3), torch.amp.GradScaler("cpu", 64.0)
    optimizer = KINDS[kind](scaled.parameters(), **{"fused": True} if kind == "sgd" else {})
    for factor in (torch.inf, 1):
        optimizer.zero_grad()
        scaler.scale(scaled(keys).square().mean() * factor).backward()
        scaler.step(optimizer)
        scaler.update()
    train(plain, KINDS[kind](plain.parameters()), [keys])
    assert_close(scaled.export().rows, plain.export().rows)
    assert scaled.steps == 1


def shards_match_one_table(rank, folder):
    for kind, make in KINDS.items():
        whole, shard = tw.nn.HashEmbedding(WIDTH, seed=1), tw.nn.ShardedHashEmbedding(WIDTH, seed=1)
        batches = torch.randint(40, (3, 2, 10), generator=torch.Generator().manual_seed(0))
        train(whole, make(whole.parameters()), batches)
        train(shard, optimizer := make(shard.parameters()), batches[:, rank])
        assert_close(shard.export().rows, whole.export().rows[shard.owns(whole.keys())])
        FlexCheckpoint(folder / kind).save(shard, optimizer)
        joined = tw.nn.HashEmbedding(WIDTH)
        FlexCheckpoint(folder / kind).load(joined, make(joined.parameters()))
        assert_close(joined.state_dict(), whole.state_dict())


@pytest.mark.slow
def test_sharded_tables(tmp_path):
    run_ranks(2, shards_match_one_table, tmp_path)


def test_adam_refuses_a_sparse_gradient():
    optimizer = tw.optim.Adam([param := table()])
    param.grad = random_gradient(param)
    with pytest.raises(RuntimeError, match="sparse gradients"):
        optimizer.step()
    assert not optimizer.state


def test_a_rowwise_adagrad_takes_the_means_of_torchs_sums():
    theirs = torch.optim.Adagrad([weight := torch.randn(5, 4, requires_grad=True)])
    weight.grad = torch.randn(5, 4)
    theirs.step()
    (ours := tw.optim.SparseAdagrad([weight], rowwise=True)).load_state_dict(theirs.state_dict())
    ours.step()
    assert ours.state[weight].keys() == {"step", "row_sum"}
    assert_close(ours.state[weight]["row_sum"], 2 * weight.grad.square().mean(1, keepdim=True))
