"""A pointwise sparse convolution's weight has one shape here and in spconv, and two orders."""

import copy
import pickle

import pytest
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp
from torch import nn

from tilewright.checkpoint import CheckpointError, FlexCheckpoint
from tilewright.cli import main
from tilewright.nn import sparse

MARK = "weight_is_row_major"
FROM_SPCONV, FROM_US = "a.weight -> a.weight, column_major", f"_ -> **.{MARK}"
WRITERS = {
    "torch": torch.save,
    "safetensors": safetensors.torch.save_file,
    "dcp": lambda state, path: dcp.save(state, checkpoint_id=path, no_dist=True),
}
pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")


def build(name="a", kind=sparse.SubmConv3d):
    return nn.ModuleDict({name: kind(3, 4, 1), "wide": kind(3, 4, 3)})


def unmarked(model):
    return {key: value for key, value in model.state_dict().items() if MARK not in key}


def written(tmp_path, state, writer="torch"):
    WRITERS[writer](dict(state), path := tmp_path / f"weights.{writer}")
    return FlexCheckpoint(path)


def as_spconv_reads(weight):
    return weight.reshape(3, 4).t().reshape(weight.shape)


def convert(*arguments):
    with pytest.raises(SystemExit) as ending:
        main(["ckpt", "convert", *map(str, arguments)])
    assert ending.value.code == 0


@pytest.mark.parametrize("writer", WRITERS)
def test_our_own_weight_loads_from_any_format_and_under_another_name(tmp_path, writer):
    stored = written(tmp_path, (saved := build()).state_dict(), writer)
    stored.load(model := build())
    torch.testing.assert_close(model.state_dict(), saved.state_dict())
    stored.load(renamed := build("b"), rules=["a.weight -> b.weight", "a.bias -> b.bias"])
    assert torch.equal(renamed.b.weight, saved.a.weight)
    with pytest.raises(CheckpointError, match="marked as Tilewright's own"):
        stored.load(model, rules=FROM_SPCONV)


@pytest.mark.parametrize("options", [{}, {"strict": False}, {"only": "**.weight"}, {"rules": "a.* -> a.*"}])
@pytest.mark.parametrize("kind", [sparse.SubmConv3d, sparse.SubmConv2d, sparse.Conv3d, sparse.Conv2d])
def test_an_unmarked_weight_is_refused_with_both_remedies(tmp_path, kind, options):
    stored, model = written(tmp_path, unmarked(build(kind=kind))), build(kind=kind)
    before = copy.deepcopy(model.state_dict())
    for target in (model, model.state_dict()):
        with pytest.raises(CheckpointError, match=f"`{FROM_SPCONV}`.*`_ -> a.{MARK}`") as refusal:
            stored.load(target, **options)
        assert len(refusal.value.problems) == 1
    torch.testing.assert_close(model.state_dict(), before)


@pytest.mark.parametrize("writer", WRITERS)
def test_each_remedy_gives_its_order(tmp_path, writer):
    stored = written(tmp_path, unmarked(saved := build()), writer)
    for rule, expected in ((FROM_SPCONV, as_spconv_reads(saved.a.weight)), (FROM_US, saved.a.weight)):
        with torch.device("meta"):
            model = build()
        stored.load(model, rules=rule, device="cpu")
        assert torch.equal(model.a.weight, expected)


@pytest.mark.parametrize("options", [{"skip": "a.weight"}, {"rules": ["a.* -> _", "_ -> a.*"]}])
def test_a_weight_that_is_not_loaded_is_not_in_doubt(tmp_path, options):
    before = (model := build()).a.weight.clone()
    written(tmp_path, unmarked(build())).load(model, **options)
    assert torch.equal(model.a.weight, before)


@pytest.mark.parametrize("strict", [True, False])
def test_torchs_own_load_refuses_it_too(strict):
    state, model = unmarked(build()), build()
    before = model.a.weight.clone()
    with pytest.raises(RuntimeError, match=f"column_major.*a.{MARK}"):
        model.load_state_dict(state, strict=strict)
    assert torch.equal(model.a.weight, before)
    model.load_state_dict(state | {f"a.{MARK}": torch.tensor(1)})
    assert torch.equal(model.a.weight, state["a.weight"])


def test_layers_whose_weight_has_one_reading_have_no_mark():
    for layer in (sparse.Conv3d(3, 4, 1, stride=2), sparse.SubmConv3d(1, 4, 1), sparse.SubmConv3d(3, 4, (1, 1, 3))):
        assert list(layer.state_dict()) == ["weight", "bias"]


def test_our_own_format_and_a_pickled_layer_need_no_mark(tmp_path):
    (stored := FlexCheckpoint(tmp_path / "run")).save(unmarked(saved := build()))
    stored.load(model := build())
    torch.testing.assert_close(model.state_dict(), saved.state_dict())
    delattr(saved.a, MARK)
    torch.testing.assert_close(pickle.loads(pickle.dumps(saved)).state_dict(), model.state_dict())


def test_converting_to_our_format_does_not_settle_the_doubt_but_a_rule_does(tmp_path):
    source = written(tmp_path, unmarked(saved := build())).path
    convert(source, tmp_path / "once")
    convert(tmp_path / "once", tmp_path / "twice", "--weights-only")
    with pytest.raises(CheckpointError, match="nothing tells in which order"):
        FlexCheckpoint(tmp_path / "twice").load(build())
    (rules := tmp_path / "spconv.rules").write_text(FROM_SPCONV)
    convert(tmp_path / "twice", tmp_path / "settled", "--rules", rules)
    FlexCheckpoint(tmp_path / "settled").load(model := build())
    assert torch.equal(model.a.weight, as_spconv_reads(saved.a.weight))


@pytest.mark.parametrize(("rule", "is_marked"), [(FROM_SPCONV, False), (FROM_US, True)])
def test_an_export_is_marked_only_if_it_is_in_our_order(tmp_path, rule, is_marked):
    original, trained = written(tmp_path, unmarked(build())), build()
    file = FlexCheckpoint(tmp_path / "out.safetensors").export(trained, like=original, rules=rule)
    assert (f"a.{MARK}" in safetensors.torch.load_file(file)) == is_marked
    FlexCheckpoint(file).load(model := build(), rules=None if is_marked else rule)
    torch.testing.assert_close(model.state_dict(), trained.state_dict())
