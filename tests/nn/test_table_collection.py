import copy
import io
from collections import Counter
from functools import partial

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import tilewright as tw
from tests.tables.many_tables import Looped, assert_same_tables, batch_for, mixed_tables, train_step, twins
from tilewright.checkpoint import FlexCheckpoint
from tilewright.common.errors import LaunchError
from tilewright.runtime.launch import checked_mode, observing

IDS = torch.arange(4)
OPTIMIZERS = {
    "adam": lambda params: tw.optim.SparseAdam(params, lr=0.1),
    "async": lambda params: tw.optim.SparseAdamAsync(params, lr=0.1),
    "rowwise": lambda params: tw.optim.SparseAdagrad(params, lr=0.1, lr_decay=0.1, rowwise=True),
    "ftrl": lambda params: tw.optim.SparseFtrl(params, lr=0.1),
    "sgd": lambda params: tw.optim.SGD(params, lr=0.1),
}


@pytest.mark.parametrize(
    ("optimizer", "dtype"),
    [*((name, torch.float32) for name in OPTIMIZERS), ("adam", torch.bfloat16), ("rowwise", torch.float64)],
)
def test_training_gives_the_bits_of_a_module_dict(device, optimizer, dtype):
    ours, theirs = twins(mixed_tables, device, dtype)
    optimizers = [OPTIMIZERS[optimizer](model.parameters()) for model in (ours, theirs)]
    for step in range(4):
        batch = batch_for(ours, step, device, dtype)
        found, expected = (train_step(*each, batch) for each in zip((ours, theirs), optimizers, strict=True))
        assert list(found) == list(batch)
        torch.testing.assert_close(found, expected, **exactly_on_a_cpu(device))
    assert_same_tables(ours, theirs, **exactly_on_a_cpu(device))
    batch = batch_for(ours, 9, device, dtype)
    torch.testing.assert_close(ours.eval()(batch), theirs.eval()(batch), **exactly_on_a_cpu(device))


def exactly_on_a_cpu(device):
    """A GPU sums a bag in lanes, whose number depends on the widths in the launch."""
    return {"rtol": 0, "atol": 0} if device.type == "cpu" else {}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_one_optimizer_for_all_tables_equals_one_for_each(device, name):
    ours, theirs = twins(mixed_tables, device, torch.float64)
    together, apart = OPTIMIZERS[name](ours.parameters()), [OPTIMIZERS[name]([each]) for each in theirs.parameters()]
    for step in range(3):
        # Tables that miss a step have other step counts.
        batch = dict(list(batch_for(ours, step, device, torch.float64).items())[step:])
        train_step(ours, together, batch)
        train_step(theirs, apart, batch)
    assert_same_tables(ours, theirs, rtol=1e-13, atol=1e-13)


@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_plain_tables_against_torch_in_float64(device, sparse, dtype):
    def tables(nn):
        shared = nn.EmbeddingBag(40, 6, mode="sum", sparse=sparse)
        return {
            "embedding": nn.Embedding(40, 3, padding_idx=-1, sparse=sparse),
            "wide": nn.Embedding(40, 300, sparse=sparse),
            "mean": nn.EmbeddingBag(40, 9, padding_idx=2, sparse=sparse),
            "max": nn.EmbeddingBag(40, 4, mode="max"),
            "weighted": shared,
            "unweighted": shared,
        }

    def results(model, dtype):
        model.load_state_dict(ours.state_dict())
        weights = batch["weighted"][2].detach().to(dtype).requires_grad_()
        found = model(batch | {"weighted": (*batch["weighted"][:2], weights)})
        sum(
            (each * torch.arange(each.shape[-1], device=device).cos().bfloat16()).sum() for each in found.values()
        ).backward()
        return [*found.values(), weights.grad, *(each.grad.double().to_dense() for each in model.parameters())]

    ours = tw.nn.TableCollection(tables(tw.nn)).to(device, dtype)
    batch = batch_for(ours, 0, device, dtype)
    exact = results(Looped(tables(torch.nn)).to(device, torch.float64), torch.float64)
    for found, expected in zip(results(ours, dtype), exact, strict=True):
        assert (found.double() - expected).abs().max() <= 2 * torch.finfo(dtype).eps * expected.abs().max()


@pytest.mark.parametrize("folder", [False, True])
def test_tiered_tables_give_the_bits_of_plain_ones(device, folder, tmp_path):
    ours = tw.nn.TableCollection(mixed_tables(False, hot_keys=45, spill_to=tmp_path if folder else "cpu")).to(device)
    theirs = tw.nn.TableCollection(mixed_tables(False)).to(device)
    optimizers = [tw.optim.SparseAdam(model.parameters(), lr=0.1) for model in (ours, theirs)]
    for step in range(6):
        batch = batch_for(ours, step, device, first_id=25 * (step % 3))
        found, expected = (train_step(*each, batch) for each in zip((ours, theirs), optimizers, strict=True))
        torch.testing.assert_close(found, expected, rtol=0, atol=0)
    assert len(ours["shared"]) > 45
    assert_same_tables(ours, theirs)


def test_a_tiered_table_holds_its_rows_until_its_own_backward_pass():
    tables = tw.nn.TableCollection({name: tw.nn.HashEmbedding(4, hot_keys=6) for name in "ab"})
    found = tables(dict.fromkeys("ab", IDS))
    found["a"].sum().backward()
    with pytest.raises(RuntimeError, match="hot_keys"):
        tables({"b": IDS + 10})


def test_a_second_backward_pass_needs_the_graph_retained():
    tables = tw.nn.TableCollection({name: tw.nn.HashEmbedding(4) for name in "ab"})
    loss = tables(dict.fromkeys("ab", IDS))["a"].sum()
    loss.backward(retain_graph=True)
    loss.backward()
    assert tables["a"].weight.grad.to_dense().unique().tolist() == [0, 2]
    with pytest.raises(RuntimeError, match="a second time"):
        loss.backward()


def test_only_the_gradients_that_are_asked_for_are_made():
    tables = tw.nn.TableCollection({name: tw.nn.HashEmbedding(4) for name in "ab"})
    found = tables(dict.fromkeys("ab", IDS))
    (grad,) = torch.autograd.grad(sum(each.sum() for each in found.values()), tables["a"].weight)
    assert grad.to_dense().sum() == 16
    assert sorted(bool(node.metadata) for node, _ in found["a"].grad_fn.next_functions) == [False, True]


def test_a_table_must_not_change_before_its_weights_get_their_gradient():
    tables = tw.nn.TableCollection({"bag": tw.nn.EmbeddingBag(9, 4, mode="sum")})
    loss = tables({"bag": (IDS, IDS, torch.ones(4, requires_grad=True))})["bag"].sum()
    with torch.no_grad():
        tables["bag"].weight.zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize(
    "use",
    [
        torch.sgn,
        lambda x: (torch.complex(x.detach(), x).conj() * (1 + 2j)).real,
        lambda x: torch.nn.functional.embedding(IDS[:2], x, sparse=True),
        lambda x: x.t().contiguous().cumsum(0),
    ],
    ids=["lazily zero", "lazily negated", "sparse", "transposed"],
)
def test_incoming_gradients_of_any_form(use):
    ours = tw.nn.TableCollection({"a": tw.nn.Embedding(9, 4)})
    use(ours({"a": IDS})["a"]).sum().backward()
    rows = ours["a"].weight[:4].detach().requires_grad_()
    use(rows).sum().backward()
    assert torch.equal(ours["a"].weight.grad[:4], rows.grad.to_dense())


@pytest.mark.parametrize("set_to_none", [False, True])
@pytest.mark.parametrize("kind", [partial(tw.nn.Embedding, 40, sparse=True), partial(tw.nn.HashEmbedding, seed=1)])
def test_accumulating_into_an_empty_gradient_leaves_the_others_alone(kind, set_to_none):
    ours, theirs = twins(lambda: {name: kind(4) for name in "abc"})
    for model in (ours, theirs):
        optimizer = tw.optim.SGD(model.parameters(), 0.1)
        for sizes in ([(0, 3, 4), (4, 0, 2), (1, 1, 1)], [(1, 4, 0), (4, 4, 4)]):
            optimizer.zero_grad(set_to_none)
            for number, counts in enumerate(sizes):
                batch = {
                    name: IDS[:count] + 10 * n + number
                    for n, (name, count) in enumerate(zip("abc", counts, strict=True))
                }
                sum(each.sum() for each in model(batch).values()).backward()
                tw.optim.clip_grad_norm_(model.parameters(), 99.0)
            optimizer.step()
    assert_same_tables(ours, theirs)


def test_a_logged_loss_does_not_hold_the_rows_of_an_unused_result():
    tables, total = tw.nn.TableCollection({name: tw.nn.HashEmbedding(4, hot_keys=12) for name in "ab"}), 0
    for step in range(9):
        tables.zero_grad()
        (loss := tables(dict.fromkeys("ab", IDS + 4 * step))["a"].sum()).backward()
        total = total + loss
    assert len(tables["b"]) == 36


def test_weights_that_cannot_be_read_by_their_address():
    tables = tw.nn.TableCollection({"bag": tw.nn.EmbeddingBag(9, 4, mode="sum")})
    rows, weights = tables["bag"].weight.detach().clone(), torch.ones(4, requires_grad=True)
    result = tables({"bag": (IDS, IDS, weights)})["bag"]
    tables["bag"].weight.data = torch.zeros(1, 4, dtype=torch.float64)
    torch.testing.assert_close(torch.autograd.grad(result.sum(), weights)[0], rows[:4].sum(1))
    tables["bag"].weight = torch.nn.Parameter(torch.complex(rows, rows).conj().imag)
    assert torch.equal(tables({"bag": (IDS, IDS)})["bag"], -rows[:4])
    tables["bag"].weight = torch.nn.Parameter(rows)
    rows.untyped_storage().resize_(0)
    with pytest.raises(LaunchError, match="storage"):
        tables({"bag": (IDS, IDS)})


def test_second_derivatives_and_batched_gradients_are_refused():
    tables = tw.nn.TableCollection({"a": tw.nn.Embedding(9, 4)})
    result, weight = tables({"a": IDS})["a"], tables["a"].weight
    with pytest.raises(NotImplementedError, match="second derivatives"):
        torch.autograd.grad(result.square().sum(), weight, create_graph=True)
    with pytest.raises(NotImplementedError, match="batch of gradients"):
        torch.autograd.grad(result, weight, torch.ones(2, 4, 4), is_grads_batched=True)


def test_a_float16_table_under_bfloat16_autocast():
    ours, theirs = twins(lambda: {"weighted": tw.nn.HashEmbeddingBag(4, mode="sum", seed=1)}, dtype=torch.float16)
    batch = batch_for(ours, 0, dtype=torch.float16)
    with torch.autocast("cpu", torch.bfloat16):
        found = [train_step(each, [], batch, clips=True) for each in (ours, theirs)]
    torch.testing.assert_close(*found, rtol=0, atol=0)


def test_long_bags_and_frequent_ids(device):
    ours, theirs = twins(
        lambda: {mode: tw.nn.HashEmbeddingBag(5, mode=mode, seed=1) for mode in ("sum", "max")}, device
    )
    ids, offsets = torch.randint(4, (3000,), device=device), torch.tensor([0, 0, 1, 1500, 2990], device=device)
    batch = dict.fromkeys(ours, (ids, offsets))
    found, expected = (train_step(each, tw.optim.SGD(each.parameters(), 0.1), batch) for each in (ours, theirs))
    torch.testing.assert_close(found, expected, **exactly_on_a_cpu(device))
    assert_same_tables(ours, theirs, **exactly_on_a_cpu(device))


def work_of(count, **options):
    """Our launches, and torch's sorts and reads from the device, in a step that admits keys."""
    kinds = [
        lambda width: tw.nn.HashEmbedding(width, capacity=4096, **options),
        lambda width: tw.nn.HashEmbeddingBag(width, capacity=4096, padding_key=0, **options),
        lambda width: tw.nn.Embedding(40, width, sparse=True),
    ]
    tables = tw.nn.TableCollection({f"{n}-{k}": kind(3 + n) for n in range(count) for k, kind in enumerate(kinds)})
    optimizer, launches = tw.optim.SparseAdam(tables.parameters()), Counter()
    train_step(tables, optimizer, batch_for(tables, 0))
    batch = batch_for(tables, 1)
    with observing(lambda kernel, *_: launches.update([kernel.__name__])), torch.profiler.profile() as profile:
        train_step(tables, optimizer, batch, clips=True)
    watched = ("sort", "nonzero", "unique", "_local_scalar_dense", "bincount", "index", "cat", "cumsum")
    return launches + Counter(each.name for each in profile.events() if each.name.removeprefix("aten::") in watched)


@pytest.mark.parametrize("options", [{}, {"min_count": 2}, {"min_count": 2, "admission": "bloom", "bloom_size": 999}])
def test_the_work_of_a_step_does_not_grow_with_the_tables(options):
    with checked_mode(False):
        few, many = work_of(2, **options), work_of(9, **options)
    assert few == many and few["enter_kernel"] and few["aten::sort"]


def test_unused_frozen_and_empty_features(device):
    def tables():
        made = {name: tw.nn.HashEmbedding(4, seed=1) for name in ("used", "unused", "frozen", "empty", "absent")}
        made["frozen"].requires_grad_(False)
        return made | {"no bags": tw.nn.HashEmbeddingBag(4, seed=1), "empty bags": tw.nn.HashEmbeddingBag(4, seed=1)}

    ids = torch.arange(5, device=device)
    batch = {"used": ids[1], "unused": ids, "frozen": ids, "empty": ids[:0]}
    batch |= {"no bags": (ids[:0], ids[:0]), "empty bags": (ids[:0], ids * 0)}
    outcomes = []
    for model in twins(tables, device):
        found = model(batch)
        sum(each.sum() for name, each in found.items() if name != "unused").backward()
        grads = {
            name: each.grad if each.grad is None else each.grad.to_dense() for name, each in model.named_parameters()
        }
        outcomes.append((found, {name: each.requires_grad for name, each in found.items()}, grads))
    torch.testing.assert_close(*outcomes, rtol=0, atol=0)
    assert model({}) == {}


def test_results_and_ids_may_be_changed_in_place_and_each_result_has_its_own_backward_pass():
    ours, theirs = twins(lambda: {name: tw.nn.Embedding(9, 4, sparse=True) for name in "ab"})
    for model in (ours, theirs):
        ids = torch.arange(5)
        found = model({"a": ids, "b": ids + 1})
        if model is ours:
            ids.zero_()
        for each in found.values():
            each.relu_().sum().backward()
    for one, other in zip(ours.parameters(), theirs.parameters(), strict=True):
        assert torch.equal(one.grad.to_dense(), other.grad.to_dense())


def test_tables_that_do_more_than_look_up_are_called_as_they_are(tmp_path):
    class Doubled(tw.nn.HashEmbedding):
        def forward(self, keys):
            return 2 * super().forward(keys)

    (source := tw.nn.HashEmbedding(4))(torch.arange(40))
    FlexCheckpoint(tmp_path).export_tables(source)

    def tables():
        hooked = tw.nn.Embedding(40, 4)
        hooked.register_forward_hook(lambda _, __, result: result + 1)
        return {
            "subclass": Doubled(4, seed=1),
            "hooked": hooked,
            "max_norm": tw.nn.Embedding(40, 4, max_norm=0.5),
            "by frequency": tw.nn.Embedding(40, 4, scale_grad_by_freq=True),
            "parametrized": torch.nn.utils.parametrizations.weight_norm(tw.nn.Embedding(40, 4)),
            "torch": torch.nn.EmbeddingBag(40, 4),
            "mapped": tw.nn.MappedEmbedding(tmp_path),
            "usual": tw.nn.Embedding(40, 4),
        }

    ours, theirs = twins(tables)
    batch = batch_for(ours, 0)
    found, expected = (train_step(each, torch.optim.SGD(each.parameters(), 0.1), batch) for each in (ours, theirs))
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
    assert_same_tables(ours, theirs)


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing_counts_once(reentrant):
    ours, theirs = twins(mixed_tables)
    batch, scale = batch_for(ours, 0), torch.ones((), requires_grad=True)

    def loss(model, scale):
        return sum((scale * each).square().sum() for each in model(batch).values())

    checkpoint(loss, ours, scale, use_reentrant=reentrant).backward()
    loss(theirs, scale).backward()
    for model in (ours, theirs):
        tw.optim.SGD(model.parameters(), 0.1).step()
    assert_same_tables(ours, theirs)


def test_checkpoints_and_copies_pass_between_it_and_a_module_dict(tmp_path):
    ours, theirs = twins(mixed_tables)
    optimizers = [tw.optim.SparseAdam(model.parameters()) for model in (ours, theirs)]
    train_step(ours, optimizers[0], batch_for(ours, 0))
    FlexCheckpoint(tmp_path).save(ours, optimizers[0])
    FlexCheckpoint(tmp_path).load(theirs, optimizers[1])
    for model, optimizer in zip((ours, theirs), optimizers, strict=True):
        train_step(model, optimizer, batch_for(ours, 1))
    torch.save(ours, file := io.BytesIO())
    for model in (ours, copy.deepcopy(ours), torch.load(io.BytesIO(file.getvalue()), weights_only=False)):
        assert_same_tables(model, theirs)


def test_compiled_it_breaks_the_graph_once_in_training_and_never_in_eval():
    ours, theirs = twins(lambda: {name: tw.nn.HashEmbedding(4, seed=1) for name in "abc"})
    graphs, batch = [], batch_for(ours, 0)

    def model(tables, batch):
        return torch.cat([each.flatten() for each in tables({name: ids + 1 for name, ids in batch.items()}).values()])

    compiled = torch.compile(model, backend=lambda graph, _: graphs.append(graph) or graph)
    assert torch.equal(compiled(ours, batch), model(theirs, batch)) and len(graphs) == 2
    whole = torch.compile(model, backend="eager", fullgraph=True)
    assert torch.equal(whole(ours.eval(), batch), model(theirs.eval(), batch))


def test_weights_that_a_layer_computed_under_autocast(device):
    ours, theirs = twins(lambda: {"bag": tw.nn.HashEmbeddingBag(4, mode="sum", seed=1)}, device)
    ids, found = torch.arange(6, device=device).view(2, 3), []
    for model in (ours, theirs):
        weights = torch.linspace(0, 1, 6, device=device).view(2, 3).bfloat16().requires_grad_()
        with torch.autocast(device.type, torch.bfloat16):
            result = model({"bag": (ids, None, weights)})["bag"]
        found.append((result, *torch.autograd.grad(result.square().sum(), weights)))
    torch.testing.assert_close(*found)


@pytest.mark.parametrize(
    ("features", "error", "text"),
    [
        ([IDS], TypeError, "takes a dict"),
        ({"other": IDS}, KeyError, "no table 'other'. It has 'plain', 'bag', 'hashed'"),
        ({"plain": (IDS, IDS)}, TypeError, "'plain' takes only ids"),
        ({"bag": (IDS, IDS, IDS, IDS)}, TypeError, "'bag' takes ids, "),
        ({"hashed": IDS, "plain": IDS + 7}, IndexError, "'plain'.*id 9 is out of range"),
        ({"bag": (IDS, IDS.flip(0))}, RuntimeError, r"'bag'.*offsets\[0\] is 3"),
        ({"bag": (IDS - 1, IDS)}, IndexError, "'bag'.*id -1"),
        ({"bag": IDS}, ValueError, "(?s)needs offsets.*feature 'bag'"),
        ({"bag": (IDS, IDS, IDS.float())}, NotImplementedError, "(?s)only supported for mode 'sum'.*feature 'bag'"),
        ({"hashed": IDS.float()}, TypeError, "(?s)Keys must be.*feature 'hashed'"),
        ({"hashed": None}, TypeError, "(?s)Keys must be.*feature 'hashed'"),
    ],
)
def test_an_error_names_its_feature(features, error, text):
    tables = {"plain": tw.nn.Embedding(9, 4), "bag": tw.nn.EmbeddingBag(9, 4), "hashed": tw.nn.HashEmbedding(4)}
    with pytest.raises(error, match=text):
        tw.nn.TableCollection(tables)(features)


def test_a_lookup_from_before_an_eviction_gives_no_gradient():
    tables = tw.nn.TableCollection({name: tw.nn.HashEmbedding(4) for name in "ab"})
    found = tables(dict.fromkeys("ab", IDS))
    tables["b"].evict(max_keys=1)
    with pytest.raises(RuntimeError, match="Keys left"):
        found["b"].sum().backward()
