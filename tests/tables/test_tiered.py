import copy
import io
import pickle
from functools import partial

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import tilewright as tw
from tests.checkpoint.support import assert_identical
from tests.ranks import run_ranks
from tests.tables.twins import HOT_KEYS, WIDTH, assert_same, batch, loss_of, new_table, train, trained, twins
from tilewright.checkpoint import FlexCheckpoint

OPTIMIZERS = {
    "adam": partial(tw.optim.SparseAdam, lr=0.1),
    "async": partial(tw.optim.SparseAdamAsync, lr=0.1),
    "adagrad": partial(tw.optim.SparseAdagrad, lr=0.1),
    "rowwise": partial(tw.optim.SparseAdagrad, lr=0.1, rowwise=True),
    "ftrl": partial(tw.optim.SparseFtrl, lr=0.1),
    "sgd": partial(tw.optim.SGD, lr=0.01),
    "torch": partial(torch.optim.SGD, lr=0.01),
}


@pytest.fixture(params=["cpu", "files"])
def place(request, tmp_path):
    return "cpu" if request.param == "cpu" else tmp_path / "spill"


def churn(table):
    """Moves every row that may move."""
    with torch.no_grad():
        for number in range(100, 130):
            table(batch(number, 12))


def both(tables, work):
    """Does `work` with each table and an optimizer for it, and compares what it returns too."""
    assert_identical(*(work(table, tw.optim.SparseAdam(table.parameters(), lr=0.1)) for table in tables))
    assert len(tables[0]) > HOT_KEYS
    assert_same(*tables)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_training_gives_the_bits_of_an_untiered_table(tmp_path, name, dtype):
    tables = twins(tmp_path, dtype=dtype)
    for table in tables:
        train(table, OPTIMIZERS[name](table.parameters()), range(30))
    assert len(tables[0]) > 3 * HOT_KEYS
    assert_same(*tables)


@pytest.mark.parametrize(
    "options",
    [
        {"min_count": 2, "capacity": 200},
        {"min_count": 2, "admission": "bloom", "bloom_size": 999},
        {"padding_key": -100_000, "kind": tw.nn.HashEmbeddingBag},
        {"kind": tw.nn.HashEmbeddingBag, "mode": "max", "dtype": torch.float16},
    ],
)
def test_every_call_agrees(place, options):
    def work(table, optimizer):
        results = []
        for turn, limit in enumerate([{"steps_to_live": 12}, {"min_norm": 1.5}, {"max_keys": 100}]):
            train(table, optimizer, range(20 * turn, 20 * turn + 20))
            results.append(table.evict(**limit))
            keys = torch.arange(1, 200, 2 + turn) * 7919 - 100_000
            table.insert(keys, torch.linspace(0, 2, len(keys) * WIDTH).view(-1, WIDTH))
            results += [table.keys(), *table.export(), table.exp_avg, table.eval()(batch(turn).view(-1, 3)).detach()]
            table.train()
        return results

    both(twins(place, **options), work)


def test_another_optimizer_starts_the_moments_of_cold_keys_at_zero(place):
    tables = twins(place)
    for turn, name in enumerate(["adam", "adam", "rowwise", "ftrl"]):
        for table in tables:
            train(table, OPTIMIZERS[name](table.parameters()), range(10 * turn, 10 * turn + 10))
        assert_same(*tables)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_accumulated_gradients_and_several_lookups_in_a_pass(dtype):
    def work(table, optimizer):
        for step in range(15):
            optimizer.zero_grad()
            for part in range(2):
                first = batch(4 * step + part, 10) % 13
                (loss_of(table(first)) + loss_of(table(first.flip(0)[:4])) + loss_of(table(first * 2))).backward()
                churn(table)
            optimizer.step()

    both(twins("cpu", dtype=dtype), work)


def test_a_collection_with_one_table_under_two_names():
    def work(table, optimizer):
        tables = tw.nn.TableCollection({"a": table, "b": table, "c": new_table("cpu")})
        for number in range(20):
            optimizer.zero_grad()
            tables["c"].zero_grad()
            results = tables({name: batch(3 * number + n) for n, name in enumerate("abc")})
            sum(map(loss_of, results.values())).backward()
            optimizer.step()

    both(twins("cpu"), work)


def test_clipping_agrees():
    def work(table, optimizer):
        norms = []
        for number in range(30):
            optimizer.zero_grad()
            loss_of(table(batch(number, 50))).backward()
            norms.append(tw.optim.clip_grad_norm_(table.parameters(), 1.0))
            optimizer.step()
        return norms

    both(twins("cpu"), work)


def test_the_gradients_of_several_lookups_all_reach_hooks_and_autograd_grad():
    table, seen = new_table(), []
    table.weight.register_hook(lambda grad: seen.append(grad.to_dense().sum().item()))
    (grad,) = torch.autograd.grad(sum(table(batch(number)).sum() for number in range(3)), table.weight)
    assert grad.to_dense().sum() == 3 * 24 * WIDTH
    (table(batch(0)).sum() + table.weight.sum() + table(batch(1)).sum()).backward()
    assert seen == [3 * 24 * WIDTH, 2 * 24 * WIDTH + table.weight.numel()] and table.weight.grad.sum() == seen[1]


@pytest.mark.parametrize("training", [True, False])
def test_rows_stay_for_a_retained_graph_and_an_applied_gradient(training):
    def work(table, optimizer):
        churn(table)
        loss = loss_of(table.train(training)(batch(100, 12)))
        for is_last in (False, True):
            churn(table)
            loss.backward(retain_graph=not is_last)
            for _ in range(2):
                churn(table)
                optimizer.step()
            optimizer.zero_grad()

    both(twins("cpu"), work)


def test_rows_of_a_frozen_bag_stay_for_the_gradient_of_its_sample_weights():
    def work(table, _):
        weights = torch.ones(4, 6, requires_grad=True)
        loss = loss_of(table.requires_grad_(False)(batch(0).view(4, 6) + 1, None, weights))
        for number in range(30):
            table(batch(number).view(4, 6))
        return torch.autograd.grad(loss, weights)[0]

    both(twins("cpu", kind=tw.nn.HashEmbeddingBag, mode="sum"), work)


def test_lookups_hold_no_rows_once_no_backward_pass_can_come():
    def work(table, optimizer):
        logged = []
        for number in range(30):
            table(batch(number + 50))
            logged.append(loss_of(table(batch(number))))
            optimizer.zero_grad()
            logged[-1].backward()
            optimizer.step()
        return torch.stack(logged).detach()

    both(twins("cpu"), work)


@pytest.mark.parametrize("min_count", [0, 2])
@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing(reentrant, min_count):
    def work(table, optimizer):
        scale = torch.ones((), requires_grad=True)
        for number in range(8):
            optimizer.zero_grad()
            loss = checkpoint(lambda s, keys: loss_of(table(keys) * s), scale, batch(number), use_reentrant=reentrant)
            churn(table)
            loss.backward()
            optimizer.step()
        return scale.grad

    both(twins("cpu", min_count=min_count), work)


@pytest.mark.parametrize("training", [True, False])
def test_a_compiled_lookup_finds_cold_keys(training):
    (table, _), (plain, _) = trained("cpu"), trained()
    compiled = torch.compile(table.train(training), backend="eager")
    for number in range(5):
        assert torch.equal(compiled(batch(number)), plain.train(training)(batch(number)))
    assert_same(table, plain)


def test_torch_export_is_refused():
    with pytest.raises(Exception, match="cannot take a table with hot_keys"):
        torch.export.export(trained("cpu")[0].eval(), (batch(0),))


def test_a_table_that_moves_rows_in_inference_mode_still_trains(place):
    def work(table, optimizer):
        with torch.inference_mode():
            churn(table)
        train(table, optimizer, range(10))

    both(twins(place), work)


def test_frequent_keys_stay_hot_until_they_have_long_been_idle():
    table, frequent = new_table("cpu"), torch.arange(8)
    optimizer = tw.optim.SGD(table.parameters(), lr=0.1)
    table(frequent.repeat(20))
    hot = []
    for step in range(400):
        table(torch.arange(8) + 8 * step + 100)
        optimizer.step()
        hot.append(int(torch.isin(frequent, table.row_keys[table.directory.rows_in_use()]).sum()))
    assert set(hot[:100]) == {8} and hot[-1] == 0


def test_too_many_keys_are_refused_and_nothing_is_lost():
    (table, optimizer), (plain, _) = trained("cpu"), trained()
    keys = plain.keys()
    with pytest.raises(RuntimeError, match=r"other rows must stay .* zero_grad"):
        table(keys[:HOT_KEYS])
    optimizer.zero_grad()
    for too_many in (keys[: HOT_KEYS + 1], torch.arange(HOT_KEYS + 1)):
        with pytest.raises(RuntimeError, match=r"65 distinct keys, .* hot_keys=64"):
            table(too_many.repeat(2))
    assert_same(table, plain)
    assert torch.equal(table(keys[:HOT_KEYS].repeat(2)), plain(keys[:HOT_KEYS].repeat(2)))
    assert not table.eval()(torch.arange(1000)).any()


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"hot_keys": 0}, "hot_keys must be from 1"),
        ({"hot_keys": 1.5}, "hot_keys must be an integer"),
        ({"spill_to": "cpu"}, "needs hot_keys"),
        *(({"hot_keys": 4, "spill_to": each}, "'cpu' or the path of a folder") for each in ("", "cuda:0", 3)),
        ({"hot_keys": 4, "spill_to": __file__}, "cannot keep its rows in .*test_tiered.py"),
    ],
)
def test_bad_options(options, cause):
    with pytest.raises((TypeError, ValueError, OSError), match=cause):
        tw.nn.HashEmbedding(4, **options)


def through_torch_save(table):
    torch.save(table, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize(
    "duplicate", [copy.deepcopy, lambda table: pickle.loads(pickle.dumps(table)), through_torch_save]
)
def test_a_copy_has_rows_of_its_own(place, duplicate):
    (table, _), (plain, _) = trained(place), trained()
    both([duplicate(table), copy.deepcopy(plain)], lambda table, optimizer: train(table, optimizer, range(20, 40)))
    assert_same(table, plain)


def test_casts_reach_cold_rows(place):
    def work(table, optimizer):
        for turn, dtype in enumerate([torch.float32, torch.float64, torch.bfloat16, torch.float32]):
            churn(table.to(dtype))
            train(table, optimizer, range(10 * turn, 10 * turn + 10))

    both(twins(place), work)


@pytest.mark.parametrize("source", [None, "cpu"])
def test_state_dicts_and_checkpoints_load_into_any_tiering(tmp_path, place, source):
    (table, optimizer), (plain, plain_optimizer) = trained(source, min_count=2), trained(min_count=2)
    saved = FlexCheckpoint(tmp_path / "run")
    saved.save(table, optimizer, blocking=False).result()
    saved.load(untiered := new_table(min_count=2), tw.optim.SparseAdam(untiered.parameters()))
    assert_identical(untiered.state(), plain.state())
    (loaded, _) = trained(place, seed=9, min_count=2)
    loaded.load_state_dict(table.state_dict())
    assert_same(loaded, plain)
    with torch.device("meta"):
        loaded = new_table(place, hot_keys=40, min_count=2)
    saved.load(loaded, loaded_optimizer := tw.optim.SparseAdam(loaded.parameters()), device="cpu")
    train(loaded, loaded_optimizer, range(20, 30))
    train(plain, plain_optimizer, range(20, 30))
    assert_same(loaded, plain)


@pytest.mark.parametrize("dtype", [None, torch.int8])
def test_an_export_for_serving_has_both_tiers(tmp_path, place, dtype):
    tables = torch.nn.ModuleList([trained(place)[0], trained()[0]])
    FlexCheckpoint(tmp_path / "export").export_tables(tables, dtype=dtype)
    assert torch.equal(*(tw.nn.MappedEmbedding(tmp_path / "export", name)(tables[1].keys()) for name in "01"))


@pytest.mark.parametrize("source", [None, "cpu"])
def test_averaging(place, source):
    (table, optimizer), averages = trained(source), twins(place)
    for turn in range(3):
        train(table, optimizer, range(20 + 5 * turn, 25 + 5 * turn))
        table.evict(max_keys=150)
        for average in averages:
            tw.optim.update_average(average, table, 0.9)
        churn(averages[0].eval())
    assert_same(*averages)


def _train_shards(rank, folder):
    def work(table, optimizer):
        for step in range(25):
            optimizer.zero_grad()
            # Only the first rank's graph outlives the moves.
            loss = loss_of(table(batch(2 * step + rank)))
            loss = loss if rank == 0 or step % 2 else None
            churn(table) if step % 8 == 0 else None
            loss_of(table(batch(step + rank, 6))).backward()
            if loss is not None:
                loss.backward()
            optimizer.step()
        evicted = table.evict(max_keys=200)
        table.insert(torch.arange(50), torch.ones(50, WIDTH))
        FlexCheckpoint(folder / "run").save(table, optimizer)
        FlexCheckpoint(folder / "run").load(table, optimizer)
        return evicted

    tables = twins(folder / "spill", kind=tw.nn.ShardedHashEmbedding)
    both(tables, work)
    keys = torch.arange(1000)
    keys = keys[tables[0].owns(keys) == (rank == 1)][: HOT_KEYS + 1]
    with pytest.raises(RuntimeError, match=r"On rank 1: A batch has 65 distinct keys"):
        tables[0](keys)
    both(tables, lambda table, optimizer: train(table, optimizer, range(3)))
    with pytest.raises(ValueError, match="hot_keys is given on rank 0, and None on rank 1"):
        new_table(None if rank else "cpu", kind=tw.nn.ShardedHashEmbedding)


def test_each_shard_has_its_own_tiers(tmp_path):
    run_ranks(2, _train_shards, tmp_path)
