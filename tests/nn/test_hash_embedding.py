import copy
import io
import random

import pytest
import torch
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import tilewright as tw
from tilewright.nn import HashEmbedding, HashEmbeddingBag


@pytest.fixture(autouse=True)
def on_device(device):
    with device:
        yield


def ids(*values):
    return torch.tensor(values, dtype=torch.int64)


def rows_of(table):
    keys, rows = table.export()
    return dict(zip(keys.tolist(), rows.tolist(), strict=True))


def gradients_of(table, grad=None):
    """The first element of each key's gradient, where that is not zero."""
    grad = table.weight.grad if grad is None else grad
    assert (grad.is_sparse, grad.shape) == (True, table.weight.shape)
    column = grad.to_dense()[:, 0]
    return {int(table.row_keys[row]): float(column[row]) for row in column.nonzero().view(-1)}


def step(table, optimizer, *keys):
    optimizer.zero_grad()
    table(ids(*keys)).sum().backward()
    optimizer.step()


def test_a_new_row_depends_on_seed_and_key_alone():
    keys = ids(0, -1, 2**63 - 1, -(2**63), 1, 2**32)
    first, second = HashEmbedding(4, seed=2**64 - 1), HashEmbedding(4, seed=-1, capacity=0)
    rows = first(keys.view(2, 3)).flatten(0, 1)
    assert torch.equal(torch.stack([second(key) for key in keys.flip(0)]).flip(0), rows)
    assert len(first) == len(rows.unique(dim=0)) == 6
    assert first.keys().tolist() == sorted(keys.tolist())
    assert (HashEmbedding(4, seed=1)(keys) != rows).all()
    assert HashEmbedding(4).seed != HashEmbedding(4).seed


def test_new_rows_are_normal_and_independent():
    rows = HashEmbedding(16, seed=0, init_std=0.25)(torch.arange(4000)).detach() / 0.25
    assert abs(rows.mean()) < 0.02
    assert abs(rows.std() - 1) < 0.02
    assert abs((rows.abs() < 1).float().mean() - 0.683) < 0.01
    neighbours = torch.cat([rows[1:], rows[:-1]], 1)
    assert (neighbours.T.corrcoef() - torch.eye(32)).abs().max() < 0.07


def test_eval_inserts_and_counts_nothing():
    table = HashEmbedding(4, padding_key=0)
    known = table(ids(5, 0))
    assert (known[0] != 0).all()
    out = table.eval()(ids(5, 6, 0))
    assert torch.equal(out, torch.cat([known, torch.zeros(1, 4)]))
    assert (table.keys().tolist(), table.state_dict()["counts"].tolist()) == ([5], [1])
    out.sum().backward()
    assert gradients_of(table) == {5: 1}
    assert table.weight.grad._nnz() == 1


def test_no_keys():
    table = HashEmbedding(4)
    optimizer = tw.optim.SparseAdam(table.parameters())
    step(table, optimizer)
    assert (len(table), bool(table), table.export().rows.shape) == (0, True, (0, 4))


@pytest.mark.parametrize("how", ["backward", "inputs", "grad"])
def test_it_grows_between_the_lookups_of_one_pass(how):
    table, seen = HashEmbedding(4, capacity=2), []
    table.weight.register_hook(lambda grad: seen.append(grad.shape))
    loss = table(ids(1, 2)).sum() + 10 * table(ids(2, 3, 4)).sum() + 100 * table(torch.arange(4, 12)).sum()
    grad = None
    if how == "grad":
        (grad,) = torch.autograd.grad(loss, table.weight)
    else:
        loss.backward(inputs=[table.weight] if how == "inputs" else None)
    assert gradients_of(table, grad) == {1: 1, 2: 11, 3: 10, 4: 110} | dict.fromkeys(range(5, 12), 100)
    assert seen == [table.weight.shape]


@pytest.mark.parametrize("kind", [tw.optim.SparseAdam, tw.optim.SparseAdamAsync, torch.optim.SGD])
def test_growth_between_micro_batches_matches_a_plain_table(kind):
    table, plain = HashEmbedding(4, capacity=1, seed=3), torch.nn.Embedding(300, 4, sparse=True)
    plain.weight.data.copy_(HashEmbedding(4, seed=3)(torch.arange(300) * -7))
    optimizers = [kind(each.parameters(), lr=0.1) for each in (table, plain)]
    losses = []
    for number in range(1, 16):
        batch = torch.randint(20 * number, (10,))
        losses += [table(batch * -7).square().sum(), plain(batch).square().sum()]
        (losses[-2] + losses[-1]).backward()
        for optimizer in optimizers if number % 3 == 0 else ():
            optimizer.step()
            optimizer.zero_grad(set_to_none=number % 2 == 0)
    keys, rows = table.export()
    torch.testing.assert_close(rows, plain.weight.data[keys // -7], rtol=1e-6, atol=1e-6)


@pytest.mark.parametrize(
    "kind", [torch.optim.SparseAdam, torch.optim.Adagrad, tw.optim.AdamW, lambda p: torch.optim.SGD(p, momentum=0.9)]
)
def test_an_optimizer_that_cannot_follow_raises(kind):
    table = HashEmbedding(4)
    with pytest.raises(RuntimeError, match="cannot follow a HashEmbedding"):
        step(table, kind(table.parameters()), 1)


@pytest.mark.parametrize("admission", ["exact", "bloom"])
def test_a_key_trains_in_the_step_that_admits_it(admission):
    table = HashEmbedding(4, min_count=3, admission=admission, seed=0)
    out = table(ids(1, 1, 2, 3, 3, 3))
    out.sum().backward()
    assert out.any(1).tolist() == [False] * 3 + [True] * 3
    assert gradients_of(table) == {3: 3}
    table.zero_grad()
    (out := table(ids(1, 2))).sum().backward()
    assert gradients_of(table) == {1: 1}
    assert torch.equal(out[0], HashEmbedding(4, seed=0)(ids(1))[0])
    assert (table.keys().tolist(), table.state_dict()["counts"].tolist()) == ([1, 3], [3, 3])


def test_a_crowded_bloom_filter_admits_early_and_never_late():
    exact, bloom = (HashEmbedding(4, min_count=4, admission=kind, bloom_size=3000) for kind in ("exact", "bloom"))
    for _ in range(8):
        keys = torch.randint(1500, (400,))
        exact(keys), bloom(keys)
        assert set(exact.keys().tolist()) <= set(bloom.keys().tolist())
    assert 100 < len(exact) < len(bloom) < 1200


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("bag", [False, True])
def test_recomputation_counts_nothing_and_sees_what_the_first_pass_saw(reentrant, bag):
    def run(call):
        table = (HashEmbeddingBag if bag else HashEmbedding)(
            4, min_count=2, capacity=1, seed=0, **({"mode": "sum"} if bag else {})
        )
        x = torch.ones(4, dtype=torch.float64, requires_grad=True)
        table.double()

        def region(x, keys):
            return (table(keys, None, x[:3].expand_as(keys)) if bag else table(keys)[0]).mul(x).sin().sum(0)

        y = x
        for keys in (ids(1, 2, 2), ids(1, 2, 2), ids(3, 4, 4)):
            y = y + call(region, y, keys.view(1, 3))
        y.sum().backward()
        return x.grad.tolist(), gradients_of(table), table.state_dict()["counts"].tolist()

    expected = run(lambda function, *inputs: function(*inputs))
    assert expected[2] == [2, 4, 2]
    torch.testing.assert_close(
        run(lambda *arguments: checkpoint(*arguments, use_reentrant=reentrant)), expected, rtol=1e-12, atol=0
    )


def test_idle_keys_leave_and_their_rows_start_afresh():
    table, fresh = HashEmbedding(4, capacity=2, steps_to_live=2, seed=0), HashEmbedding(4, seed=0)
    optimizer, fresh_optimizer = (tw.optim.SparseAdam(each.parameters(), lr=0.1) for each in (table, fresh))
    for keys, evicted in [((1, 2), []), ((2,), []), ((2,), [1])]:
        step(table, optimizer, *keys)
        step(fresh, fresh_optimizer, 2)
        assert table.evict().tolist() == evicted
    step(table, optimizer, 9)
    step(fresh, fresh_optimizer, 9)
    assert table.capacity == 2
    assert rows_of(table) == rows_of(fresh)


def test_small_and_least_used_keys_leave():
    table = HashEmbedding(4)
    table(ids(1, 1, 1, 1, 2, 3, 3, 4, 4, 4, 5))
    table.insert(ids(1), torch.full((1, 4), 1e-4))
    assert table.evict(min_norm=1e-3, max_keys=3).tolist() == [1, 2]
    assert table.evict(max_keys=1).tolist() == [3, 5]
    with pytest.raises(ValueError, match="needs a limit"):
        table.evict()


def test_eviction_waits_for_pending_gradients():
    table = HashEmbedding(4, max_keys=0)
    table(ids(1)).sum().backward()
    with pytest.raises(RuntimeError, match="gradients are pending"):
        table.evict()
    table.zero_grad(set_to_none=False)
    out = table(ids(2))
    assert table.evict().tolist() == [1, 2]
    with pytest.raises(RuntimeError, match="between a lookup and its backward pass"):
        out.sum().backward()


def test_a_small_table_is_filled_and_emptied_many_times():
    table = HashEmbedding(4, capacity=16, seed=0)
    for turn in range(100):
        keys = torch.arange(16) + 8 * turn
        table(keys.repeat(3))
        assert (table.keys().tolist(), table.capacity) == (keys.tolist(), 16)
        table.evict(max_keys=0)


@pytest.mark.parametrize("seed", range(3))
def test_it_stays_equal_to_a_dict(seed):
    """The dict has each key's row, count and last step. A second has the counts of keys that wait."""
    draw, options = random.Random(seed), {"min_count": seed + 1, "seed": seed}
    pool = [0, -1, 2**63 - 1, -(2**63), *(draw.getrandbits(64) - 2**63 for _ in range(400))]
    first_rows = dict(zip(pool, HashEmbedding(4, seed=seed)(ids(*pool)).tolist(), strict=True))
    table, admitted, waiting, steps = HashEmbedding(4, capacity=1, **options), {}, {}, 0
    for _ in range(80):
        action = draw.choice(["train"] * 4 + ["insert", "evict", "reload", "copy"])
        if action == "train":
            keys, steps = draw.choices(pool, k=draw.randint(0, 150)), steps + 1
            for key in keys:
                if key in admitted:
                    admitted[key][1:] = admitted[key][1] + 1, steps
                else:
                    waiting[key] = (waiting.get(key, (0,))[0] + 1, steps)
                    if waiting[key][0] > seed:
                        admitted[key] = [first_rows[key], *waiting.pop(key)]
            step(table, torch.optim.SGD(table.parameters(), lr=0.5), *keys)
            for key in admitted.keys() & keys:
                admitted[key][0] = [value - 0.5 * keys.count(key) for value in admitted[key][0]]
        elif action == "insert":
            keys, rows = draw.sample(pool, 20), torch.randn(20, 4)
            table.insert(ids(*keys), rows)
            for key, row in zip(keys, rows.tolist(), strict=True):
                admitted[key] = [row, *admitted.get(key, (row, 0, steps))[1:]]
                waiting.pop(key, None)
        elif action == "evict":
            life, limit = draw.randint(1, 9), draw.randint(0, 200)
            kept = sorted((count, last, key) for key, (_, count, last) in admitted.items() if steps - last < life)
            kept = {key for _, _, key in kept[max(len(kept) - limit, 0) :]}
            assert table.evict(steps_to_live=life, max_keys=limit).tolist() == sorted(admitted.keys() - kept)
            admitted = {key: admitted[key] for key in kept}
            waiting = {key: value for key, value in waiting.items() if steps - value[1] < life}
        elif action == "reload":
            state, table = table.state_dict(), HashEmbedding(4, capacity=draw.randint(0, 300), min_count=seed + 1)
            table(ids(77, 77, 77, 78))
            table.load_state_dict(state)
        else:
            table = copy.deepcopy(table)
        state, keys = table.state_dict(), sorted(admitted)
        assert (len(table), state["keys"].tolist()) == (len(keys), keys)
        assert state["counts"].tolist() == [admitted[key][1] for key in keys]
        expected = torch.tensor([admitted[key][0] if key in admitted else [0.0] * 4 for key in pool])
        torch.testing.assert_close(table.eval()(ids(*pool)), expected, rtol=1e-5, atol=1e-5)
        table.train()


@pytest.mark.parametrize("admission", ["exact", "bloom"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_state_dicts_resume_a_run_bit_for_bit(admission, dtype):
    def build(capacity):
        table = HashEmbedding(4, capacity=capacity, min_count=2, admission=admission, bloom_size=999, dtype=dtype)
        return table, tw.optim.SparseAdam(table.parameters(), lr=0.1)

    first, second, file = build(1), build(100), io.BytesIO()
    for keys in [(9, 9, 5), (3, 3, 9, 4)]:
        step(*first, *keys)
    torch.save([each.state_dict() for each in first], file)
    file.seek(0)
    for each, state in zip(second, torch.load(file), strict=True):
        each.load_state_dict(state)
    for run in (first, second):
        step(*run, 5, 9, 3, 8)
    torch.testing.assert_close(second[0].state_dict(), first[0].state_dict(), rtol=0, atol=0)
    assert first[0].keys().tolist() == [3, 5, 9]
    assert first[0].state_dict()["exp_avg"].dtype == torch.float32


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"weight": torch.zeros(2, 5)}, "shape"),
        ({"keys": torch.tensor([4, 4])}, "4 is there twice"),
        ({"keys": torch.tensor([0, 4])}, "padding key"),
        ({"keys": torch.zeros(2)}, "float32"),
        ({"exp_avg": torch.zeros(2, 4)}, "lacks 'exp_avg_sq'"),
    ],
)
def test_a_bad_state_changes_nothing(change, cause):
    table = HashEmbedding(4, padding_key=0)
    table(ids(1, 2))
    before = rows_of(table)
    with pytest.raises(RuntimeError, match=cause):
        table.load_state_dict(table.state_dict() | change)
    assert rows_of(table) == before


def test_copies_casts_and_meta():
    table, file = HashEmbedding(4, capacity=1), io.BytesIO()
    step(table, tw.optim.SparseAdam(table.parameters()), 1, 2)
    torch.save(table, file)
    file.seek(0)
    with torch.device("meta"):
        empty = HashEmbedding(4)
    empty.load_state_dict(table.state_dict(), assign=True)
    for other in (torch.load(file, weights_only=False), copy.deepcopy(table), empty):
        assert rows_of(other) == rows_of(table)
        other.zero_grad()
        (other(ids(1)).sum() + other(torch.arange(3, 9)).sum()).backward()
        assert gradients_of(other) == dict.fromkeys([1, *range(3, 9)], 1)
    assert len(table) == 2
    state = table.bfloat16().state_dict()
    assert (state["weight"].dtype, state["exp_avg"].dtype) == (torch.bfloat16, torch.float32)


def test_training_goes_on_after_inference_mode():
    table = HashEmbedding(4, capacity=1)
    with torch.inference_mode():
        table(ids(1, 2, 3))
    step(table, tw.optim.SparseAdam(table.parameters()), 3, 4, 5, 6, 7)
    assert len(table) == 7


@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
def test_a_bag_leaves_out_padding_and_reads_zeros_for_a_waiting_key(mode):
    table = HashEmbeddingBag(4, mode=mode, padding_key=-1, min_count=2, seed=0)
    keys, offsets = ids(5, -1, 6, 5, 7, 6, -1), ids(0, 3, 3, 6)
    out = table(keys, offsets)
    weight = torch.cat([table.export().rows, torch.zeros(2, 4)]).requires_grad_()
    expected = F.embedding_bag(ids(0, 3, 1, 0, 2, 1, 3), weight, offsets, mode=mode, padding_idx=3)
    torch.testing.assert_close(out, expected)
    (out.square().sum() + expected.square().sum()).backward()
    grad = table.weight.grad.to_dense()
    torch.testing.assert_close(grad[table.directory.rows_by_key()], weight.grad[:2])
    assert not grad[:2].any()


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.users, self.items = HashEmbedding(4, capacity=1, seed=0), HashEmbeddingBag(4, capacity=1, seed=1)

    def forward(self, keys):
        return (self.users(keys[:, 0] + 1).sin() * self.items(keys).cos()).sum()


def test_compiling_breaks_once_a_table_in_training_and_never_in_eval():
    torch.compiler.reset()
    model, twin, graphs = Model(), Model(), []
    compiled = torch.compile(model, backend=lambda graph, _: graphs.append(graph) or graph)
    for turn in range(5):
        keys = torch.randint(10**turn + 1, (6, 3))
        (compiled(keys) + twin(keys)).backward()
    assert len(graphs) <= 3
    assert gradients_of(model.items) == gradients_of(twin.items)

    whole = torch.compile(model.eval(), fullgraph=True)
    with torch.no_grad():
        torch.testing.assert_close(whole(keys), twin.eval()(keys))
    torch.testing.assert_close(loss := whole(keys + 1), twin(keys + 1))
    with pytest.raises(RuntimeError, match="has no gradient"):
        loss.backward()


@pytest.mark.parametrize(
    "options", [{"capacity": -1}, {"init_std": -1.0}, {"padding_key": 2**63}, {"admission": "x"}, {"steps_to_live": 0}]
)
def test_bad_options_are_named(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        HashEmbedding(4, **options)


def test_bad_keys_and_rows_are_refused():
    table = HashEmbedding(4, padding_key=0)
    with pytest.raises(TypeError, match="int64"):
        table(torch.zeros(2))
    for keys, rows, cause in [((1, 1), (2, 4), "twice"), ((0,), (1, 4), "padding"), ((1,), (1, 5), "shape")]:
        with pytest.raises(ValueError, match=cause):
            table.insert(ids(*keys), torch.zeros(rows))
    assert not len(table)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_keys_do_not_age_in_a_step_that_the_scaler_skips(device, dtype):
    table = HashEmbedding(2, steps_to_live=1, dtype=dtype)
    optimizer, scaler = tw.optim.SparseAdam(table.parameters()), torch.amp.GradScaler(device.type, init_scale=2.0)
    for key, factor, steps, evicted in ((1, 1.0, 1, []), (2, torch.inf, 1, []), (2, 1.0, 2, [1])):
        scaler.scale(table(ids(key)).float().sum() * factor).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        assert (table.steps, table.evict().tolist()) == (steps, evicted)


class Recomputed(torch.autograd.Function):
    """A reentrant checkpoint of another library's."""

    @staticmethod
    def forward(ctx, region, x):
        ctx.region, ctx.x = region, x.detach().requires_grad_()
        return region(x)

    @staticmethod
    def backward(ctx, grad):
        with torch.enable_grad():
            ctx.region(ctx.x).backward(grad)
        return None, ctx.x.grad


def reentrant(region, x):
    return checkpoint(region, x, use_reentrant=True)


def hooked(region, x):
    return checkpoint(region, x, use_reentrant=False)


def reentrant_in_hooked(region, x):
    return hooked(lambda x: reentrant(region, x).exp().log(), x)


@pytest.mark.parametrize("order", [(0, 1, 2), (2, 1, 0), (1, 2, 0)], ids=str)
@pytest.mark.parametrize(
    "calls",
    [[Recomputed.apply] * 3, [reentrant, hooked, reentrant], [hooked, reentrant, hooked], [reentrant_in_hooked] * 3],
    ids=["another library's", "mostly reentrant", "mostly hooked", "nested"],
)
def test_each_repeat_of_the_same_keys_finds_its_own_first_pass(calls, order):
    """The three passes see no key admitted, then one, then both."""

    def gradients(calls):
        table = HashEmbedding(4, min_count=3, seed=0)
        inputs = [torch.full((4,), 1.0 + number, requires_grad=True) for number in range(3)]
        losses = [
            call(lambda x: (table(ids(1, 2, 2)) * x).sin(), x).sum() for call, x in zip(calls, inputs, strict=True)
        ]
        for number in order:
            losses[number].backward()
        return [x.grad for x in inputs], gradients_of(table)

    torch.testing.assert_close(gradients(calls), gradients([lambda region, x: region(x)] * 3))


def test_a_lookup_that_is_too_old_to_repeat_raises():
    table, scale = HashEmbedding(2, min_count=2), torch.ones((), requires_grad=True)
    first, *_ = (checkpoint(lambda key: table(ids(key)) * scale, key, use_reentrant=False) for key in range(257))
    table(ids(0))
    with pytest.raises(RuntimeError, match="only its last 256 checkpointed lookups"):
        first.sum().backward()


def test_an_optimizer_whose_moments_another_took_raises():
    table = HashEmbedding(2)
    first, second = (tw.optim.SparseAdam(table.parameters()) for _ in range(2))
    for optimizer in (first, first, second, second):
        step(table, optimizer, 1)
    before = table.state_dict()
    with pytest.raises(RuntimeError, match="Give the table to one optimizer"):
        step(table, first, 1)
    assert torch.equal(table.export().rows, before["weight"])
    table.load_state_dict(before)
    step(table, first, 1)


def test_two_tables_cannot_share_a_weight():
    first, second = HashEmbedding(2), HashEmbedding(2)
    with pytest.raises(RuntimeError, match="cannot be replaced or tied"):
        second.weight = first.weight
    assert second.weight is not first.weight
