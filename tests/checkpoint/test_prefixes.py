"""Files that were saved through DDP, DataParallel or torch.compile."""

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import tilewright as tw
from tests.checkpoint.support import assert_identical, module_of, refused, take_steps, tensors
from tilewright.checkpoint import CheckpointError, FlexCheckpoint


def torch_file(tmp_path, contents):
    torch.save(contents, tmp_path / "weights.pt")
    return FlexCheckpoint(tmp_path / "weights.pt")


def bare(module):
    return module


def network(outer=bare, inner=bare):
    """It has a real child named `module`, with the same keys as itself."""
    model = nn.Linear(2, 2)
    model.module, model.block = inner(nn.Linear(2, 2)), inner(nn.Sequential(inner(nn.BatchNorm1d(2))))
    return outer(model)


def both(module):
    return torch.compile(nn.DataParallel(module))


WRAPPINGS = [(bare, bare), (nn.DataParallel, bare), (torch.compile, bare), (bare, nn.DataParallel), (both, both)]


@pytest.mark.parametrize("saving", WRAPPINGS)
@pytest.mark.parametrize("loading", [WRAPPINGS[0], WRAPPINGS[-1], (tw.nn.MixedPrecision, torch.compile)])
def test_any_wrapping_loads_into_any_other(tmp_path, saving, loading):
    source, model = network(*saving), network(*loading)
    torch_file(tmp_path, source.state_dict()).load(model)
    assert_identical(list(model.state_dict().values()), list(source.state_dict().values()))


def test_a_partial_file_of_a_child_named_module_goes_to_that_child(tmp_path):
    source, model = network(), network()
    weight = model.weight.clone()
    torch_file(tmp_path, source.module.state_dict(prefix="module.")).load(model, strict=False)
    assert_identical([model.module.weight, model.weight], [source.module.weight, weight])


@pytest.mark.parametrize(
    "rules",
    [
        ["module.** -> **", "qk -> q, k, axis=0"],
        ["module.qk -> q, k, axis=0"],
        ["qk -> q, k, axis=0"],
    ],
)
def test_rules_may_name_the_prefix_or_not(tmp_path, rules):
    stored, model = tensors(module__qk=4, module__v=2), module_of(tensors(q=1, k=3, v=2))
    torch_file(tmp_path, stored).load(model, rules=rules)
    assert_identical(torch.cat(list(model.parameters())).data, torch.cat(list(stored.values())))


def test_a_misfit_is_named_as_such_even_in_a_lax_load(tmp_path):
    checkpoint = torch_file(tmp_path, nn.DataParallel(nn.Linear(2, 3)).state_dict())
    assert "wrong shape: 'weight'" in refused(checkpoint, nn.Linear(2, 2), strict=False)


def test_skip_may_name_a_stored_key(tmp_path):
    stored, model = tensors(module__a=2, module__old=2), tensors(a=2)
    torch_file(tmp_path, stored).load(model, skip="module.old")
    assert_identical(model["a"], stored["module.a"])


def test_optimizer_state_follows_and_an_export_has_the_prefix_again(tmp_path):
    source, model = both(nn.Linear(2, 2)), nn.Linear(2, 2)
    trained, optimizer = take_steps(torch.optim.Adam(source.named_parameters())), torch.optim.Adam(model.parameters())
    checkpoint = torch_file(tmp_path, {"model": source.state_dict(), "optimizer": trained.state_dict()})
    checkpoint.load(model, optimizer)
    assert_identical(optimizer.state_dict()["state"], trained.state_dict()["state"])
    take_steps(optimizer)
    file = FlexCheckpoint(tmp_path / "out.safetensors").export(model, like=checkpoint)
    assert_identical(load_file(file), model.state_dict(prefix="_orig_mod.module."))


def test_an_export_does_not_mix_keys_with_and_without_the_prefix(tmp_path):
    like, model = torch_file(tmp_path, tensors(a=2, b___orig_mod__body=2)), tensors(a=2, b__body=2, b__head=2)
    with pytest.raises(CheckpointError, match=r"only the model has 'b\.head'"):
        FlexCheckpoint(tmp_path / "out.safetensors").export(model, like=like, rules="_ -> b.head")


@pytest.mark.parametrize("around", [bare, nn.Sequential])
def test_a_wrapped_table_loads(tmp_path, around):
    source, table = tw.nn.HashEmbedding(2), tw.nn.HashEmbedding(2)
    source(torch.tensor([5, 7]))
    torch_file(tmp_path, around(both(source)).state_dict()).load(around(table))
    assert_identical(table.state_dict(), source.state_dict())


@pytest.mark.parametrize("wrapped_side", ["weights", "optimizer"])
def test_an_optimizers_names_may_differ_from_the_weights_by_a_wrapper(tmp_path, wrapped_side):
    source, model = (nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2)) for _ in range(2))
    saving, named = (nn.DataParallel(source), source)[:: 1 if wrapped_side == "weights" else -1]
    take_steps(trained := torch.optim.Adam(named.named_parameters()))
    torch.save({"model": saving.state_dict(), "optimizer": trained.state_dict()}, tmp_path / "run.pt")
    FlexCheckpoint(tmp_path / "run.pt").load(model, optimizer := torch.optim.Adam(model.parameters()))
    assert_identical(optimizer.state_dict()["state"], trained.state_dict()["state"])
