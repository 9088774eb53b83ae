import copy

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

import tilewright as tw
from tests.checkpoint.storage.samples import edit_manifest
from tests.checkpoint.support import assert_identical, flip_byte, refused, saved
from tests.checkpoint.tables.recommenders import fresh, train, trained, without_moments
from tilewright.checkpoint import CheckpointError, FlexCheckpoint
from tilewright.tables.table import KeyedTable

BLOOM = {"min_count": 3, "admission": "bloom", "bloom_size": 512}


@pytest.mark.parametrize("options", [{}, {"min_count": 3}, BLOOM, {"dtype": torch.bfloat16}], ids=str)
@pytest.mark.parametrize("incremental", [False, True])
def test_a_resumed_run_is_bit_identical(tmp_path, options, incremental):
    def run(model, optimizer, steps):
        for step in steps:
            train(model, optimizer, [step])
            model.table.evict(steps_to_live=3)
            FlexCheckpoint(tmp_path).save(model, optimizer, rng=True, incremental=incremental)

    unbroken = fresh(**options)
    run(*unbroken, range(10))
    run(*fresh(**options), range(5))
    resumed = fresh(1, capacity=300, **options)
    FlexCheckpoint(tmp_path).load(*resumed)
    run(*resumed, range(5, 10))
    assert_identical([each.state_dict() for each in resumed], [each.state_dict() for each in unbroken])


def test_moments_are_optimizer_state_and_follow_a_rename(tmp_path):
    model, optimizer = trained()
    checkpoint = saved(tmp_path, model, optimizer)
    other, other_optimizer = trained(1, name="people")
    plan = checkpoint.plan(other, other_optimizer, rules=["users -> people"])
    assert plan.state["people"] == ["step", "exp_avg", "exp_avg_sq"]
    assert [row.key for row in plan.rows] == ["head.weight", "head.bias", "people"]
    checkpoint.load(other, other_optimizer, rules=["users -> people"])
    assert_identical(other.table.state(), model.table.state())
    assert other_optimizer.state[other.table.weight] == {"step": 3}

    report = checkpoint.load(other, other_optimizer, rules=["users -> people"], reset_state=["people"])
    assert (report.fresh, other.table.store.moments) == (["people"], {})
    assert other.table.weight not in other_optimizer.state

    for file in checkpoint.path.glob("optimizer*"):
        file.unlink()
    other, _ = trained(1)
    checkpoint.load(other)
    assert_identical(other.state_dict(), without_moments(model.state_dict()))


@pytest.mark.parametrize("with_optimizer", [False, True])
def test_moments_are_not_saved_without_their_optimizer(tmp_path, with_optimizer):
    model, _ = trained()
    checkpoint = saved(tmp_path, model, torch.optim.SGD(model.head.parameters()) if with_optimizer else None)
    assert not list(checkpoint.path.glob("optimizer*"))
    other, _ = trained(1)
    assert "no state for the SparseAdam" in refused(checkpoint, other, tw.optim.SparseAdam(other.table.parameters()))


def test_a_table_that_is_left_out_is_left_alone(tmp_path):
    checkpoint = saved(tmp_path, *trained())
    model, optimizer = trained(1)
    before = model.table.state()
    checkpoint.load(model, optimizer, skip=["users"])
    checkpoint.load(model, only=["head.*"])
    assert_identical(model.table.state(), before)
    assert checkpoint.load(model, optimizer, rules=["users -> _", "_ -> users"]).fresh == ["users"]
    assert_identical(model.table.state(), without_moments(before))
    report = checkpoint.load(fresh(name="people")[0], strict=False)
    assert (report.missing, report.unexpected) == (["people"], ["users"])
    checkpoint.save(model, optimizer, skip=["users"])
    assert not list(checkpoint.path.glob("*tables*"))


@pytest.mark.parametrize(
    ("options", "rules", "message"),
    [
        ({"dim": 5}, [], "wrong width: the table 'users' has rows of 5"),
        ({"dtype": torch.float64}, [], "wrong dtype: 'users' is float64"),
        ({}, ["users.weight -> _"], "matches no key"),
        ({}, ["users^T -> users"], "can only be renamed, copied or dropped"),
        ({}, ["users -> _", "head.weight -> head.weight, users, copy"], "'users' is a hash table in the model"),
        ({}, ["head.bias -> _", "users -> users, head.bias, copy"], "'head.bias' in the model is none"),
    ],
)
def test_misfits_are_found_from_the_manifest(tmp_path, options, rules, message):
    checkpoint = saved(tmp_path, *trained())
    for file in checkpoint.path.glob("*tables*"):
        file.unlink()
    model, optimizer = trained(1, **options)
    assert any(message in problem for problem in checkpoint.plan(model, rules=rules).problems)
    assert message in refused(checkpoint, model, optimizer, rules=rules)


def test_a_cast_leaves_the_moments_alone(tmp_path):
    model, optimizer = trained()
    other, other_optimizer = fresh(dtype=torch.bfloat16)
    saved(tmp_path, model, optimizer).load(other, other_optimizer, cast=True)
    expected = model.table.state()
    assert_identical(other.table.state(), expected | {"weight": expected["weight"].bfloat16()})


def test_what_only_the_values_show_is_refused_before_any_write(tmp_path):
    checkpoint = saved(tmp_path, *trained())
    assert "-1 is the padding key" in refused(checkpoint, *trained(1, padding_key=-1))
    flip_byte(file := next(checkpoint.path.glob("optimizer-tables*")))
    assert file.name in refused(checkpoint, *trained(1))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda table: table["parts"].append(None), "a part of the table 'users' is missing"),
        (lambda table: table["parts"].append(table["parts"][0]), "is there twice"),
        (lambda table: table["parts"][0]["sheets"].pop("usage"), "of different keys"),
        (lambda table: table.update(width=2), "do not fit together"),
        (lambda table: table["table"].update(steps=-1), "lacks a valid seed, step count"),
    ],
)
def test_a_malformed_record_is_refused(tmp_path, change, message):
    checkpoint = saved(tmp_path, *trained())
    edit_manifest(checkpoint.path, lambda manifest: change(manifest["weights"]["users"]))
    assert message in refused(checkpoint, *trained(1))


def test_a_table_may_be_the_model_or_be_wrapped_or_be_empty(tmp_path):
    table = trained()[0].table
    optimizer, other = tw.optim.SparseAdam(table.parameters()), tw.nn.HashEmbedding(4)
    checkpoint = saved(tmp_path, table, optimizer)
    checkpoint.load(other, tw.optim.SparseAdam(other.parameters()), only=["**"])
    assert_identical(other.state(), table.state())
    model = nn.ModuleDict({"inner": checkpoint_wrapper(tw.nn.HashEmbedding(4))})
    checkpoint.load(model, rules=['"" -> inner'])
    checkpoint.save(model)
    checkpoint.load(other, rules=['inner -> ""'])
    assert_identical(other.state(), without_moments(table.state()))
    empty = tw.nn.HashEmbedding(4, min_count=2)
    saved(tmp_path, empty).load(other)
    assert (len(other), other.seed, other.steps) == (0, empty.seed, 0)


def test_one_table_under_two_names_is_stored_once(tmp_path):
    table, other = trained()[0].table, tw.nn.HashEmbedding(4)
    checkpoint = saved(tmp_path, nn.ModuleDict({"a": table, "b": table}))
    assert all(name.startswith("weights/a/") for name in load_file(next(checkpoint.path.glob("tables*"))))
    tied = nn.ModuleDict({"a": other, "b": other})
    checkpoint.load(tied, rules=["a -> _"])
    assert_identical(other.export(), table.export())
    checkpoint.save(nn.ModuleDict({"a": table, "b": copy.deepcopy(table)}))
    checkpoint.load(tied)
    checkpoint.save(nn.ModuleDict({"a": table, "b": trained(1)[0].table}))
    assert "two sources for the tied 'a' and 'b'" in refused(checkpoint, tied)


def test_a_table_leaves_meta_and_still_grows_between_lookups(tmp_path):
    original = trained(min_count=2)
    checkpoint = saved(tmp_path, *original)
    with torch.device("meta"):
        loaded = fresh(1, min_count=2)
    with pytest.raises(CheckpointError, match="'users' is on the meta device"):
        checkpoint.load(loaded[0], only=["users"])
    with pytest.raises(CheckpointError, match="would stay on the meta device"):
        checkpoint.load(loaded[0], skip=["users"], device="cpu")
    checkpoint.load(*loaded, device="cpu")
    for model, optimizer in (original, loaded):
        optimizer.zero_grad()
        sum(model(torch.arange(count).repeat(2)).sum() for count in (2, 500)).backward()
        assert model.table.weight.grad.shape == model.table.weight.shape
        optimizer.step()
    assert_identical(loaded[0].state_dict(), original[0].state_dict())


class Counter(nn.Module):
    count = 0

    def get_extra_state(self):
        return self.count

    def set_extra_state(self, state):
        self.count = state


def test_rows_move_in_slabs_and_never_through_a_state_dict(tmp_path, monkeypatch):
    model, other = (nn.ModuleList([tw.nn.HashEmbedding(256), Counter()]) for _ in range(2))
    model[0](torch.randperm(20_000))
    model[1].count = 5
    monkeypatch.setattr(KeyedTable, "state", None)
    saved(tmp_path, model).load(other)
    with torch.profiler.profile(profile_memory=True) as profile:
        saved(tmp_path, model).load(other)
    largest = max(event.self_cpu_memory_usage for event in profile.events())
    assert 1 << 20 < largest < 20_000 * 256 * 4 / 2
    assert_identical(other[0].export(), model[0].export())
    assert other[1].count == 5


@pytest.mark.parametrize("options", [{"min_count": 3}, BLOOM], ids=str)
@pytest.mark.parametrize("write", [torch.save, save_file, lambda state, path: FlexCheckpoint(path).save(state)])
def test_a_flat_state_dict_loads_as_one_key(tmp_path, write, options):
    model, _ = trained(**options)
    write(model.state_dict(), tmp_path / "file")
    checkpoint, (other, optimizer) = FlexCheckpoint(tmp_path / "file"), trained(1, name="people", **options)
    checkpoint.load(other, optimizer, rules=["users -> people"])
    assert_identical(other.table.state(), model.table.state())
    assert optimizer.state[other.table.weight]["step"] == 3
    checkpoint.load(other, rules=["users -> people"])
    assert_identical(other.table.state(), without_moments(model.table.state()))
    tensors = {key: torch.zeros_like(value) for key, value in model.state_dict().items()}
    checkpoint.load(tensors)
    assert_identical(tensors, dict(model.state_dict()))


def test_a_nested_file_gives_the_table_and_its_optimizer(tmp_path):
    original, loaded, file = trained(), fresh(1), tmp_path / "file.pt"
    torch.save({"model": original[0].state_dict(), "optimizer": original[1].state_dict()}, file)
    FlexCheckpoint(file).load(*loaded, param_names=[name for name, _ in original[0].named_parameters()])
    assert_identical([each.state_dict() for each in loaded], [each.state_dict() for each in original])
    torch.save({"model": original[0].table.state_dict()}, file)
    FlexCheckpoint(file).load(table := tw.nn.HashEmbedding(4))
    assert_identical(table.export(), original[0].table.export())


def test_foreign_keys_may_be_in_any_order_but_not_repeated(tmp_path):
    table, other, file = trained()[0].table, tw.nn.HashEmbedding(4), tmp_path / "file.pt"
    state = {name: tensor.flip(0) if tensor.ndim else tensor for name, tensor in table.state().items()}
    torch.save(state, file)
    FlexCheckpoint(file).load(other)
    assert_identical(other.state(), without_moments(table.state()))
    torch.save(state | {"keys": state["keys"].clamp(max=0)}, file)
    assert "the key 0 is there twice" in refused(FlexCheckpoint(file), other)
    torch.save(state | {"counts": state["counts"][1:]}, file)
    assert "'counts' has the shape" in refused(FlexCheckpoint(file), other)


def test_export_writes_the_tensors_of_a_state_dict(tmp_path):
    original = saved(tmp_path, *trained(min_count=2))
    model, _ = trained(1, name="people", min_count=2, dtype=torch.float64)
    file = FlexCheckpoint(tmp_path / "out.safetensors").export(model, like=original, rules=["users -> people"])
    other, _ = fresh(min_count=2)
    other.load_state_dict(tensors := load_file(file))
    assert tensors["users.weight"].dtype == torch.float32
    assert_identical(other.table.state(), without_moments(model.float().table.state()))
