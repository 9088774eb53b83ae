import random
from pathlib import Path

import pytest
import torch

import tilewright as tw
from tests.checkpoint.storage.samples import strays
from tests.checkpoint.support import assert_identical, flip_byte, refused, saved
from tests.checkpoint.tables.recommenders import fresh, train, trained
from tilewright.checkpoint import CheckpointError, FlexCheckpoint
from tilewright.checkpoint.storage.reading import verify_files
from tilewright.checkpoint.storage.transaction import Transaction

FIXTURE = Path(__file__).parents[1] / "fixtures" / "version-1-table"


def added_bytes(checkpoint, *arguments):
    before = set(checkpoint.path.glob("*tables*"))
    checkpoint.save(*arguments, incremental=True)
    return sum(file.stat().st_size for file in set(checkpoint.path.glob("*tables*")) - before)


def assert_holds(checkpoint, model, optimizer, **options):
    assert verify_files(checkpoint.path) == strays(checkpoint.path) == []
    loaded = fresh(9, **options)
    checkpoint.load(*loaded)
    assert_identical([each.state_dict() for each in loaded], [model.state_dict(), optimizer.state_dict()])


@pytest.mark.parametrize("admission", ["exact", "bloom"])
def test_an_increment_costs_what_changed(tmp_path, admission):
    options = {"dim": 64, "min_count": 2, "admission": admission, "bloom_size": 2**18}
    model, optimizer = trained(**options)
    model(torch.cat([torch.arange(5000), torch.arange(20_000)]))
    checkpoint = FlexCheckpoint(tmp_path)
    full = added_bytes(checkpoint, model, optimizer)
    assert full > 3 * 5000 * 64 * 4
    assert added_bytes(checkpoint, model, optimizer) == 0
    train(model, optimizer, [3])
    assert 0 < added_bytes(checkpoint, model, optimizer) < full / 100
    model(torch.arange(5000))
    assert 5000 * 24 < added_bytes(checkpoint, model, optimizer) < 5000 * 25
    model.table.evict(max_keys=len(model.table) - 100)
    assert 0 < added_bytes(checkpoint, model, optimizer) < 100 * 4 * 8 + 2000
    assert len(list(tmp_path.glob("weights*"))) == len(list(tmp_path.glob("optimizer-0*"))) == 1
    assert_holds(checkpoint, model, optimizer, **options)
    checkpoint.save(model, optimizer)
    assert len(list(tmp_path.glob("*tables*"))) == 2
    assert_holds(checkpoint, model, optimizer, **options)


def test_layers_that_later_ones_replace_are_dropped(tmp_path):
    model, optimizer = trained()
    checkpoint = saved(tmp_path, model, optimizer)
    for _ in range(5):
        train(model, optimizer, [0])
        checkpoint.save(model, optimizer, incremental=True)
    assert len(list(checkpoint.path.glob("tables*"))) == 2
    assert_holds(checkpoint, model, optimizer)


def test_rows_are_compared_bit_by_bit(tmp_path):
    model, optimizer = trained()
    checkpoint, loaded = saved(tmp_path, model, optimizer), fresh()[0]
    for value in (0.0, -0.0, torch.nan):
        model.table.insert(torch.tensor([0]), torch.full((1, 4), value))
        assert added_bytes(checkpoint, model, optimizer) > 0
        assert added_bytes(checkpoint, model, optimizer) == 0
        checkpoint.load(loaded)
        assert torch.equal(*(each.table.export().rows.view(torch.int32) for each in (loaded, model)))


@pytest.mark.parametrize("theirs", [{}, {"dim": 8}, {"name": "items"}, {"min_count": 2}, {"dtype": torch.float16}])
def test_someone_else_replaced_the_checkpoint(tmp_path, theirs):
    model, optimizer = trained(seed=1)
    checkpoint = saved(tmp_path, model, optimizer)
    other, other_optimizer = trained(seed=1, **theirs)
    train(other, other_optimizer, [7])
    saved(tmp_path, other, other_optimizer)
    checkpoint.save(model, optimizer, incremental=True)
    assert_holds(checkpoint, model, optimizer)


def test_a_background_increment_holds_the_moment_of_its_call(tmp_path):
    (model, optimizer), (twin, twin_optimizer) = trained(), trained()
    checkpoint = saved(tmp_path, model, optimizer)
    train(model, optimizer, [3])
    train(twin, twin_optimizer, [3])
    other_save = Transaction(checkpoint.path)
    other_save.begin(1)
    future = checkpoint.save(model, optimizer, incremental=True, blocking=False)
    try:
        train(model, optimizer, [4])
        model.table.evict(max_keys=3)
    finally:
        other_save.close()
    future.result()
    assert_holds(checkpoint, twin, twin_optimizer)


@pytest.mark.parametrize("harm", [flip_byte, Path.unlink])
@pytest.mark.parametrize("number", range(4))
def test_damage_in_any_generation_is_caught_and_never_built_on(tmp_path, harm, number):
    model, optimizer = trained()
    checkpoint = saved(tmp_path, model, optimizer)
    train(model, optimizer, [3])
    checkpoint.save(model, optimizer, incremental=True)
    harm(file := sorted(checkpoint.path.glob("*tables*"))[number])
    assert file.name in refused(checkpoint, *trained(1))
    assert file.name in verify_files(checkpoint.path)[0]
    checkpoint.save(model, optimizer, incremental=True)
    assert_holds(checkpoint, model, optimizer)


def test_an_increment_that_fails_leaves_the_old_checkpoint(tmp_path, monkeypatch):
    def fail(_):
        raise OSError(28, "No space left on device")

    model, optimizer = trained()
    checkpoint = saved(tmp_path, model, optimizer)
    train(model, optimizer, [3])
    monkeypatch.setattr(Transaction, "commit", fail)
    with pytest.raises(CheckpointError, match="No space"):
        checkpoint.save(model, optimizer, incremental=True)
    assert_holds(checkpoint, *trained())


def test_the_fixture_with_an_increment_still_opens():
    """Its first save had the keys -5, 1, 2 and 3. The second removed 1, changed 2 and added 4."""
    model = torch.nn.ModuleDict({"users": tw.nn.HashEmbedding(2, min_count=3)})
    optimizer = tw.optim.SparseAdam(model.parameters())
    FlexCheckpoint(FIXTURE).load(model, optimizer)
    state = {name: tensor.tolist() for name, tensor in model.users.state().items()}
    rows = [[-5, 0.5], [20, 20], [3, 0.5], [4, 0.5]]
    assert state == {
        "keys": [-5, 2, 3, 4],
        "weight": rows,
        "counts": [0, 0, 2, 0],
        "last_used": [0, 0, 1, 7],
        "exp_avg": [[1, 1]] * 3 + [[0, 0]],
        "exp_avg_sq": [[2, 2]] * 3 + [[0, 0]],
        "seed": 2**62 + 1,
        "steps": 7,
        "waiting_keys": [9],
        "waiting_counts": [1],
        "waiting_last_used": [1],
    }
    assert optimizer.state[model.users.weight] == {"step": 7}


class Reference:
    """A table and its optimizer, as plain dicts. A row is its weight, both moments, its count and its last use."""

    def __init__(self, seed):
        self.rows, self.waiting, self.steps, self.seed = {}, {}, 0, seed

    def copy(self):
        twin = Reference(self.seed)
        twin.rows, twin.waiting, twin.steps = dict(self.rows), dict(self.waiting), self.steps
        return twin

    def look_up(self, keys):
        first_rows = tw.nn.HashEmbedding(3, seed=self.seed, dtype=torch.float64)
        for key in keys:
            if key in self.rows:
                self.rows[key] = (*self.rows[key][:3], self.rows[key][3] + 1, self.steps + 1)
            elif self.waiting.pop(key, None) is not None:
                self.rows[key] = (first_rows(torch.tensor(key)).detach(), ZERO, ZERO, 2, self.steps + 1)
            else:
                self.waiting[key] = self.steps + 1

    def step(self, keys):
        self.steps += 1
        size = 0.1 * (1 - 0.999**self.steps) ** 0.5 / (1 - 0.9**self.steps)
        for key in self.rows.keys() & keys:
            weight, mean, square, *usage = self.rows[key]
            mean, square = 0.9 * mean + 0.1 * keys.count(key), 0.999 * square + 0.001 * keys.count(key) ** 2
            self.rows[key] = (weight - size * mean / (square.sqrt() + 1e-8), mean, square, *usage)

    def insert(self, keys, rows):
        for key, row in zip(keys, rows, strict=True):
            self.rows[key] = (row, *self.rows.get(key, (None, ZERO, ZERO, 0, self.steps))[1:])
            self.waiting.pop(key, None)

    def evict(self, idle):
        self.rows = {key: row for key, row in self.rows.items() if row[4] > self.steps - idle}
        self.waiting = {key: last for key, last in self.waiting.items() if last > self.steps - idle}

    def check(self, table):
        state = table.state()
        assert (state["keys"].tolist(), table.seed, table.steps) == (sorted(self.rows), self.seed, self.steps)
        assert dict(zip(state["waiting_keys"].tolist(), state["waiting_last_used"].tolist(), strict=True)) == (
            self.waiting
        )
        for column, name in enumerate(["weight", "exp_avg", "exp_avg_sq", "counts", "last_used"] if self.rows else []):
            expected = torch.stack([torch.as_tensor(self.rows[key][column]) for key in sorted(self.rows)])
            torch.testing.assert_close(state.get(name, torch.zeros_like(expected)), expected, rtol=1e-10, atol=1e-10)


ZERO = torch.zeros(3, dtype=torch.float64)


@pytest.mark.parametrize("seed", range(4))
def test_a_table_stays_equal_to_a_dict(tmp_path, seed):
    def made(seed):
        table = tw.nn.HashEmbedding(3, seed=seed, min_count=2, capacity=rng.choice([0, 1, 16, 500]), dtype=ZERO.dtype)
        return table, tw.optim.SparseAdam(table.parameters(), lr=0.1)

    rng = random.Random(seed)
    torch.manual_seed(seed)
    universe = [-(2**63), 2**63 - 1, 0, -1, *(rng.randrange(-(2**63), 2**63) for _ in range(80))]
    (table, optimizer), reference, stored = made(seed), Reference(seed), {}
    actions = ["look up", "step", "insert", "evict", "full", "increment", "load", "restart"]
    for action in rng.choices(actions, [2, 6, 2, 2, 1, 6, 1, 2], k=200):
        keys, checkpoint = rng.choices(universe, k=rng.randint(1, 20)), FlexCheckpoint(tmp_path / rng.choice("aab"))
        if action in ("look up", "step"):
            total = table(torch.tensor(keys)).sum()
            reference.look_up(keys)
            if action == "step":
                total.backward()
                optimizer.step()
                optimizer.zero_grad()
                reference.step(keys)
        elif action == "insert":
            keys = sorted(set(keys))
            table.insert(torch.tensor(keys), rows := torch.randn(len(keys), 3, dtype=ZERO.dtype))
            reference.insert(keys, rows)
        elif action == "evict":
            table.evict(steps_to_live=(idle := rng.randint(1, 8)))
            reference.evict(idle)
        elif action in ("full", "increment"):
            checkpoint.save(table, optimizer, incremental=action == "increment", blocking=rng.random() < 0.7)
            stored[checkpoint.path] = reference.copy()
            checkpoint.load(*(loaded := made(99)))
            assert_identical(loaded[0].state(), table.state())
            assert strays(checkpoint.path) == []
        elif checkpoint.exists():
            table, optimizer = made(99) if action == "restart" else (table, optimizer)
            checkpoint.load(table, optimizer)
            reference = stored[checkpoint.path].copy()
        reference.check(table)


@pytest.mark.parametrize("changed", [3, 150])
def test_a_long_chain_compacts_itself(tmp_path, changed):
    model, optimizer = trained()
    model(torch.arange(400))
    checkpoint = saved(tmp_path, model, optimizer)
    full = sum(file.stat().st_size for file in checkpoint.path.glob("tables*"))
    for turn in range(24):
        model.table.insert(torch.randperm(400)[:changed], torch.randn(changed, model.table.embedding_dim))
        model.table.evict(max_keys=len(model.table) - 1)
        checkpoint.save(model, optimizer, incremental=True)
        files = list(checkpoint.path.glob("tables*"))
        assert len(files) <= 16 and sum(file.stat().st_size for file in files) < 4 * full
        if turn % 5 == 3:
            assert_holds(checkpoint, model, optimizer)


def test_a_quiet_table_does_not_keep_the_old_rows_of_a_busy_one(tmp_path):
    tables, loaded = (torch.nn.ModuleList([tw.nn.HashEmbedding(32) for _ in range(8)]) for _ in range(2))
    checkpoint, sizes = FlexCheckpoint(tmp_path), []
    for quiet in tables[1:]:
        tables[0].insert(torch.arange(1000), torch.randn(1000, 32))
        quiet.insert(torch.arange(1), torch.randn(1, 32))
        checkpoint.save(tables, incremental=True)
        sizes.append(sum(file.stat().st_size for file in tmp_path.glob("tables*")))
    assert max(sizes) < 3 * sizes[0]
    checkpoint.load(loaded)
    assert_identical(loaded.state_dict(), tables.state_dict())
