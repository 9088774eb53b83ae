import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.checkpoint.support import assert_identical, saved, tensors
from tilewright.checkpoint import CheckpointError, FlexCheckpoint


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
        "grown": model["grown"][:2],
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
