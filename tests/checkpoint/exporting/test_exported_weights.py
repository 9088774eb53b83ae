import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.checkpoint.support import assert_identical, module_of, saved, tensors
from tilewright.checkpoint import CheckpointError, FlexCheckpoint
from tilewright.nn import HashEmbedding


def original(tmp_path, stored):
    (folder := tmp_path / "original").mkdir()
    save_file(stored, folder / "model.safetensors")
    (folder / "config.json").write_text("{}")
    return folder


def test_what_the_model_lacks_comes_from_the_original(tmp_path):
    stored = tensors(qk=(4, 3), mask=2, shrunk=(4, 2), grown=(2, 2)) | {"narrow": torch.randn(2).half()}
    model = tensors(q=(3, 1), shrunk=(3, 2), grown=(5, 2), narrow=2, new=1)
    rules = ["qk^T -> q, k, axis=1, sizes=[1,3]", "k, mask -> _", "_ -> new"]
    rules += [f"{key} -> {key}, resize=0" for key in ("shrunk", "grown")]
    file = FlexCheckpoint(tmp_path / "out").export(model, rules=rules, like=original(tmp_path, stored))
    expected = {
        "qk": torch.cat([model["q"].T, stored["qk"][1:]]),
        "mask": stored["mask"],
        "shrunk": torch.cat([model["shrunk"], stored["shrunk"][3:]]),
        "grown": model["grown"],
        "new": model["new"],
        "narrow": model["narrow"].half(),
    }
    assert_identical(load_file(file), expected)
    assert sorted(each.name for each in (tmp_path / "out").iterdir()) == ["config.json", "model.safetensors"]


def test_copies_that_have_drifted_apart_need_a_choice(tmp_path):
    like, model = original(tmp_path, tensors(wte=2)), tensors(wte=2, head=2)
    target, rules = FlexCheckpoint(tmp_path / "out.safetensors"), "wte -> wte, head, copy"
    with pytest.raises(CheckpointError, match=r"'wte' was copied.*skip="):
        target.export(model, rules=rules, like=like)
    assert not target.exists()
    assert_identical(load_file(target.export(model, rules=rules, like=like, skip=["wte"])), {"wte": model["head"]})
    model["head"].copy_(model["wte"])
    assert_identical(load_file(target.export(model, rules=rules, like=like)), {"wte": model["wte"]})


def test_each_key_of_a_tie_in_the_original_is_written(tmp_path):
    weight, model = torch.randn(3), tensors(embed=3)
    torch.save({"embed": weight, "head": weight}, tmp_path / "tied.pt")
    file = FlexCheckpoint(tmp_path / "out").export(model, rules="head -> _", like=tmp_path / "tied.pt")
    assert_identical(load_file(file), {"embed": model["embed"], "head": model["embed"]})


def test_other_peoples_files_are_never_written_to(tmp_path):
    stored = tensors(a=2)
    like = original(tmp_path, stored)
    for path in (like, like / "model.safetensors", like / "config.json", saved(tmp_path, stored).path):
        with pytest.raises(CheckpointError):
            FlexCheckpoint(path).export(tensors(a=2), like=like)
    for path in (like, like / "model.safetensors"):
        with pytest.raises(CheckpointError):
            FlexCheckpoint(path).save(tensors(a=2))
    assert_identical(load_file(like / "model.safetensors"), stored)
    assert sorted(each.name for each in like.iterdir()) == ["config.json", "model.safetensors"]


def test_rules_that_do_not_load_do_not_export(tmp_path):
    with pytest.raises(CheckpointError, match=r"missing.*'b'"):
        FlexCheckpoint(tmp_path / "out").export(tensors(b=2), like=original(tmp_path, tensors(a=2)))
    with pytest.raises(CheckpointError, match="no key of"):
        FlexCheckpoint(tmp_path / "out").export(tensors(b=2), like=tmp_path / "original", strict=False)


def test_what_the_model_lacks_is_not_rounded_by_a_cast(tmp_path):
    stored = tensors(qk=(4, 3), wte=(4, 2), wide=2) | {"narrow": torch.randn(2).half()}
    model = {key: each.bfloat16() for key, each in tensors(q=(1, 3), wte=(3, 2), both=3).items()}
    rules = ["qk -> q, k, axis=0, sizes=[1,3], dtype=bfloat16", "k -> _", "wte -> wte, resize=0, dtype=bfloat16"]
    rules += ["narrow, wide -> both, axis=0, dtype=bfloat16", "both -> both, resize=0"]
    file = FlexCheckpoint(tmp_path / "out").export(model, rules=rules, like=original(tmp_path, stored))
    expected = {
        "qk": torch.cat([model["q"], stored["qk"][1:]]),
        "wte": torch.cat([model["wte"], stored["wte"][3:]]),
        "narrow": model["both"][:2].half(),
        "wide": torch.cat([model["both"][2:], stored["wide"][1:]]),
    }
    assert_identical(load_file(file), expected)


def test_added_rows_go_back_through_a_transpose(tmp_path):
    stored, model = tensors(w=(3, 2), u=(2, 2)), tensors(w=(5, 3), u=(3, 4))
    rules = ["w^T -> w, resize=0", "u -> u, resize=0", "u -> u, resize=1"]
    file = FlexCheckpoint(tmp_path / "out").export(model, rules=rules, like=original(tmp_path, stored))
    assert_identical(load_file(file), {"w": model["w"].T, "u": model["u"]})


@pytest.mark.parametrize(
    ("rules", "shapes"),
    [
        (["a, b -> c, axis=0", "c -> c, resize=0"], {"c": 6}),
        (["a -> c, d, axis=0, sizes=[1,1]", "c -> c, resize=0"], {"c": 2, "d": 1, "b": 2}),
        (["a -> a, reshape=[1,2]", "a -> a, resize=0"], {"a": (2, 2), "b": 2}),
        (["a -> a, reshape=[1,2]", "a -> a, resize=1, sizes=[3]", "a -> a.*, stack=0"], {"a__0": 3, "b": 2}),
    ],
)
def test_added_rows_without_a_place_are_refused(tmp_path, rules, shapes):
    with pytest.raises(CheckpointError, match="no place for them"):
        FlexCheckpoint(tmp_path / "out").export(
            tensors(**shapes), rules=rules, like=original(tmp_path, tensors(a=2, b=2))
        )
    assert not (tmp_path / "out").exists()


def test_weights_that_only_the_model_has_are_written_unless_skipped(tmp_path):
    like, model = original(tmp_path, tensors(body=2, head=2)), tensors(body=2, head=5, gate=1)
    target = FlexCheckpoint(tmp_path / "out.safetensors")
    assert_identical(load_file(target.export(model, rules="head -> _", like=like, strict=False)), model)
    assert load_file(target.export(model, rules=["head -> _", "_ -> head"], like=like, skip="gate")).keys() == {
        "body",
        "head",
    }
    with pytest.raises(CheckpointError, match="only the model has 'body', and 'gate' goes back under that name"):
        target.export(tensors(body=3, gate=2), rules=["body -> gate", "head -> _", "_ -> body"], like=like)


def test_a_tie_of_either_side_leaves_no_stale_twin(tmp_path):
    weight, target = torch.randn(3), FlexCheckpoint(tmp_path / "out.safetensors")
    torch.save({"embed": weight, "head": weight}, tmp_path / "tied.pt")
    untied = tensors(embed=3, head=3)
    assert_identical(load_file(target.export(untied, like=tmp_path / "tied.pt")), untied)
    tied = {"embed": weight, "head": weight}
    assert_identical(load_file(target.export(tied, rules="head -> _", like=original(tmp_path, untied))), tied)


def test_dtype_keeps_a_fine_tune_unrounded(tmp_path):
    stored = {key: each.bfloat16() for key, each in tensors(qk=4, rest=2).items()} | {"ids": torch.arange(3)}
    like, model = original(tmp_path, stored), tensors(q=1) | {"ids": torch.arange(3)}
    rules, target = ["qk -> q, k, axis=0, sizes=[1,3]", "k, rest -> _"], FlexCheckpoint(tmp_path / "out")
    expected = {"qk": torch.cat([model["q"], stored["qk"][1:]]), "rest": stored["rest"].float(), "ids": stored["ids"]}
    assert_identical(load_file(target.export(model, rules=rules, like=like, dtype=torch.float32)), expected)
    with pytest.raises(CheckpointError, match="dtype= must be one of"):
        target.export(model, rules=rules, like=like, dtype=torch.int8)


def test_dtype_keeps_a_table_unrounded(tmp_path):
    narrow, wide = (torch.nn.Sequential(HashEmbedding(4, dtype=each)) for each in (torch.bfloat16, torch.float32))
    wide(torch.arange(3))
    file = FlexCheckpoint(tmp_path / "out").export(wide, like=saved(tmp_path, narrow), dtype=torch.float32)
    FlexCheckpoint(file).load(back := torch.nn.Sequential(HashEmbedding(4)))
    assert torch.equal(back[0].export().rows, wide[0].export().rows)


def test_a_weight_is_never_rounded_to_infinity(tmp_path):
    like = original(tmp_path, {"w": torch.zeros(2).half()})
    with pytest.raises(CheckpointError, match=r"'w' has values beyond the range of float16; give dtype="):
        FlexCheckpoint(tmp_path / "out").export({"w": torch.tensor([1.0, 7e4])}, like=like)


def test_extra_state_is_the_models_own(tmp_path):
    class Counting(torch.nn.Module):
        def get_extra_state(self):
            return torch.arange(3)

    like = original(tmp_path, {"_extra_state": torch.arange(1)})
    file = FlexCheckpoint(tmp_path / "out").export(Counting(), like=like)
    assert_identical(load_file(file), {"_extra_state": torch.arange(3)})


@pytest.mark.parametrize("name", ["out.pt", "out.PTH", "pytorch_model.bin", "out.tar.gz", "out.onnx"])
def test_the_name_of_another_kind_of_file_makes_no_folder(tmp_path, name):
    like = original(tmp_path, tensors(a=2))
    with pytest.raises(CheckpointError, match=r"end the name in \.safetensors"):
        FlexCheckpoint(tmp_path / name).export(tensors(a=2), like=like)
    assert not (tmp_path / name).exists()
    (tmp_path / name).mkdir()
    for folder in (name, "llama-3.1", "run.best"):
        assert FlexCheckpoint(tmp_path / folder).export(tensors(a=2), like=like).parent == tmp_path / folder


def test_new_weights_take_the_prefix_that_all_others_have(tmp_path):
    like = original(tmp_path, tensors(module__body=2, module__head=2))
    model, target = module_of(tensors(body=2, head=5, gate=1)), FlexCheckpoint(tmp_path / "out.safetensors")
    file = target.export(model, rules="module.head -> _", like=like, strict=False)
    assert_identical(load_file(file), {f"module.{key}": value for key, value in model.state_dict().items()})
