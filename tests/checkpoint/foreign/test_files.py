import pickle
from collections import Counter

import pytest
import torch
from safetensors.torch import save_file

from tilewright.checkpoint.contents import Opaque
from tilewright.checkpoint.errors import CheckpointError
from tilewright.checkpoint.foreign import Hints, read_foreign


@pytest.fixture
def saved(tmp_path):
    def read(root, **hints):
        path = tmp_path / f"{len(list(tmp_path.iterdir()))}.pt"
        torch.save(root, path)
        return read_foreign(path, Hints(**hints))

    return read


def save_legacy(root, path):
    torch.save(root, path, _use_new_zipfile_serialization=False)


@pytest.mark.parametrize("name", ["w.safetensors", "w.pt", "blob"])
@pytest.mark.parametrize("write", [save_file, torch.save, save_legacy])
def test_files_are_known_by_content_and_stay_unchanged(tmp_path, trained, assert_holds, fingerprint, write, name):
    write(trained[0].state_dict(), tmp_path / name)
    before = fingerprint()
    contents = read_foreign(tmp_path / name, Hints())
    assert_holds(contents)
    assert (contents.optimizers(), contents.files, contents.extra) == ([], [tmp_path / name], None)
    assert fingerprint() == before


@pytest.mark.parametrize("write", [save_file, torch.save, save_legacy])
def test_truncated_files(tmp_path, trained, write):
    write(trained[0].state_dict(), tmp_path / "whole")
    data = (tmp_path / "whole").read_bytes()
    for size in (1, 5, 20, len(data) // 2, len(data) - 3):
        (tmp_path / "cut").write_bytes(data[:size])
        with pytest.raises(CheckpointError, match="/cut"):
            read_foreign(tmp_path / "cut", Hints())


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (None, "does not exist"),
        (b"", "is empty"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n", "Git LFS pointer"),
        (b"\n<!DOCTYPE html><html></html>", "HTML"),
        (b'{"error": "denied"}', "no index"),
        (pickle.dumps({"a": 1}), "a pickle"),
    ],
)
def test_what_is_no_checkpoint(tmp_path, data, message):
    if data is not None:
        (tmp_path / "model.safetensors").write_bytes(data)
    with pytest.raises(CheckpointError, match=f"model.safetensors .*{message}"):
        read_foreign(tmp_path / "model.safetensors", Hints())


def test_unusable_torch_files(saved, trained):
    loop = {"w": torch.ones(1)}
    loop["self"] = loop
    for root, message in [
        (trained[0], "Sequential.*state_dict"),
        (torch.ones(2), "holds a Tensor"),
        (trained[1].state_dict(), "no weights"),
        ({"epoch": 3}, "no dict of weights"),
        ({"w": torch.ones(2, device="meta")}, "'w'.*meta"),
        ({"model": {"a.b": torch.ones(1), "a": {"b": torch.ones(1)}}}, "both named 'a.b'"),
        (loop, "contains itself"),
    ]:
        with pytest.raises(CheckpointError, match=message):
            saved(root)


def test_only_equal_views_are_tied(saved):
    x = torch.arange(4.0).view(2, 2)
    weights = saved({"a": x, "b": x.detach(), "t": x.t(), "row": x[1], "copy": x.clone()}).weights
    assert weights["a"] is weights["b"]
    assert len(set(weights.values())) == 4
    assert weights["t"].read().tolist() == [[0, 2], [1, 3]]


@pytest.mark.parametrize("write", [save_file, torch.save])
def test_a_suffix_marks_state_only_beside_its_stem(tmp_path, write):
    weights = ["linear_0.w_0", "fc.weight", "clock.step"]
    state = {
        "linear_0.w_0.moment1_0": ("linear_0.w_0", "exp_avg"),
        "linear_0.w_0_moment2_0": ("linear_0.w_0", "exp_avg_sq"),
        "linear_0.w_0.beta1_pow_acc_0": ("linear_0.w_0", "beta1_pow_acc_0"),
        "fc.weight.w_0": ("fc.weight", "master_weight"),
        "fc.weight.w_0.velocity_0": ("fc.weight", "momentum_buffer"),
        "fc.weight.step": ("fc.weight", "step"),
    }
    tensors = {key: torch.tensor(float(i)) for i, key in enumerate([*weights, *state])}
    write(tensors, tmp_path / "flat")
    contents = read_foreign(tmp_path / "flat", Hints())
    assert set(contents.weights) == set(weights)
    (optimizer,) = contents.optimizers()
    found = {(key, name): x.read() for key, own in optimizer.state.items() for name, x in own.items()}
    assert found == {owner: tensors[key] for key, owner in state.items()}


def test_two_spellings_of_one_state(saved):
    contents = saved({key: torch.ones(1) for key in ("w", "w.moment1_0", "w.exp_avg")})
    with pytest.raises(CheckpointError, match="both the exp_avg of 'w'"):
        contents.optimizers()


def test_flattened_optimizer_among_flat_weights(tmp_path):
    save_file({"a.w": torch.ones(2), "optimizer.state.1.exp_avg": torch.zeros(2)}, tmp_path / "flat")
    contents = read_foreign(tmp_path / "flat", Hints(param_names=["frozen", "a.w"]))
    assert list(contents.weights) == ["a.w"]
    assert contents.optimizers()[0].state["a.w"]["exp_avg"].read().tolist() == [0, 0]


@pytest.mark.parametrize(
    ("nest", "hints"),
    [
        (lambda w, o: {"model": w, "optimizer": o, "model_ema": w, "loss": torch.ones(())}, {}),
        (lambda w, o: {"model_state_dict": w, "optimizer_state_dict": o}, {}),
        (lambda w, o: {"state_dict": w, "optimizer_states": [o], "hparams": {"optimizer": {"lr": 1}}}, {}),
        (lambda w, o: {"state": {"model": w, "optimizers": {"AdamW": o}}}, {}),
        (lambda w, o: {"model": {"state_dict": w, "optimizer": o}}, {}),
        (lambda w, o: {"net": {**w, "inner": {"deep": [o]}}}, {}),
        (lambda w, o: {"model": w, **o}, {}),
        (lambda w, o: {**w, "adam": o}, {}),
        (lambda w, o: {"a": {"b.c": w, "x": o}, "y": o}, {"weights_key": "a.b.c", "optimizer_key": "a.x"}),
        (lambda w, o: (w, o), {"weights_key": "0"}),
    ],
)
def test_nested_layouts(saved, trained, order, assert_holds, nest, hints):
    root = nest(*(part.state_dict() for part in trained))
    assert_holds(saved(root, param_names=order, **hints), with_optimizer=True)


def test_state_extra_and_extra_state(saved):
    scheduler = {"milestones": Counter([3, 3]), "rate": torch.ones(1)}
    model = {"module.w": torch.ones(1), "block": {"w": torch.ones(1), "_extra_state": {"amax": torch.ones(1)}}}
    contents = saved({"model": model, "scheduler": scheduler, "epoch": 3, "betas": (0.9, 0.99)})
    assert list(contents.weights) == ["module.w", "block.w", "block._extra_state"]
    assert isinstance(contents.weights["block._extra_state"], Opaque)
    assert contents.extra.read(True) == {"epoch": 3, "betas": (0.9, 0.99)}
    (state,) = contents.state["scheduler"]
    state.read(True)["rate"].zero_()
    assert state.read(True) == scheduler
    assert type(state.read(True)["milestones"]) is Counter
    flat = saved({"w": torch.ones(1), "_extra_state": "v2", "epoch": 1})
    assert (list(flat.weights), flat.extra.read(True)) == (["w", "_extra_state"], {"epoch": 1})


def test_ambiguity(saved, trained, assert_holds):
    weights, optimizer = (part.state_dict() for part in trained)
    for first, second in [("model", "state_dict"), ("generator", "critic")]:
        with pytest.raises(CheckpointError, match=f"weights_key=.*top-level keys: '{first}', '{second}', 'epoch'"):
            saved({first: weights, second: weights, "epoch": 1})
    assert len(saved({"g": weights, "d": weights, "o": optimizer}, weights_key="").weights) == 8
    contents = saved({"model": weights, "opt_g": optimizer, "opt_d": optimizer})
    assert_holds(contents)
    with pytest.raises(CheckpointError, match=r"optimizer_key=.*'model', 'opt_g', 'opt_d'"):
        contents.optimizers()


def test_ways_to_name_parameters(saved, trained, order, assert_holds):
    weights, optimizer = (part.state_dict() for part in trained)
    for names in ([order], dict(enumerate(order))):
        assert_holds(saved({"model": weights, "optim": optimizer}, param_names=names), with_optimizer=True)
    for names in ([order, order[::-1]], order + order[::-1]):
        both = saved({"model": weights, "optimizers": [optimizer, optimizer]}, param_names=names).optimizers()
        assert [one.groups[0].keys for one in both] == [order[:2], order[:1:-1]]
    named = torch.optim.SGD(trained[0].named_parameters()).state_dict()
    (group,) = saved({"model": weights, "optim": named}).optimizers()[0].groups
    assert group.keys == list(weights)
    assert "param_names" not in group.options.read(True)


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (None, "by integers. Pass param_names="),
        (["0.weight"], "1 names.*4 parameters"),
        (["0.weight", "1.weight", "0.bias", "typo"], "'typo', not among"),
        (["0.weight"] * 4, "more than once"),
        ({0: "0.weight"}, "no name for"),
        ([["0.weight"], ["0.bias"]], "2 lists"),
        ("0.weight", "must be a list"),
    ],
)
def test_bad_names_spoil_only_the_optimizer(saved, trained, assert_holds, names, message):
    contents = saved({"model": trained[0].state_dict(), "optimizer": trained[1].state_dict()}, param_names=names)
    assert_holds(contents)
    with pytest.raises(CheckpointError, match=message):
        contents.optimizers()


def test_hints_that_cannot_apply(tmp_path, saved, trained):
    root = {"model": trained[0].state_dict(), "optimizer": trained[1].state_dict(), "epoch": 1}
    for key, message in [("nope", "is not in"), ("optimizer.state", "selects optimizer"), ("epoch", "not a dict")]:
        with pytest.raises(CheckpointError, match=message):
            saved(root, weights_key=key)
    save_file(root["model"], tmp_path / "w")
    for name, value in [("weights_key", "model"), ("optimizer_key", "optim"), ("param_names", ["0.bias"])]:
        with pytest.raises(CheckpointError, match=f"{name}= cannot apply"):
            read_foreign(tmp_path / "w", Hints(**{name: value}))


def test_state_in_an_unknown_form_is_no_weight(saved, trained, assert_holds):
    weights = trained[0].state_dict()
    for root in [
        {"model": weights, "optimizer": {"exp_avg": torch.ones(3)}},
        {"model": {**weights, "optimizer": {"shards": [torch.ones(3)]}}},
    ]:
        contents = saved(root)
        assert_holds(contents)
        with pytest.raises(CheckpointError, match="optimizer"):
            contents.optimizers()
