import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import save_file

import tilewright as tw
from tests.checkpoint.support import assert_identical, module_of, refused, saved, take_steps, tensors
from tilewright.checkpoint import CheckpointError, FlexCheckpoint
from tilewright.checkpoint.converting import Conversion
from tilewright.checkpoint.foreign import Hints, read_foreign


class OwnNames(torch.optim.Optimizer):
    """Keeps state under a name, or of a shape, that torch's optimizers do not use."""

    def __init__(self, params, name="velocity", rows=None):
        super().__init__(params, {})
        self.name, self.rows = name, rows

    def step(self):
        for param in self.param_groups[0]["params"]:
            self.state[param][self.name] = param.grad[: self.rows].clone()


def numbered(path, kind, **shapes):
    model = module_of(tensors(**shapes))
    optimizer = take_steps(kind(model.parameters()))
    torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, path / "run.pt")
    return FlexCheckpoint(path / "run.pt"), model, optimizer


@pytest.mark.parametrize("other", [(4, 3), (1,)])
@pytest.mark.parametrize(
    "kind",
    [
        *(getattr(torch.optim, name) for name in "AdamW Adagrad Adadelta Adafactor ASGD RMSprop Rprop".split()),
        lambda params: torch.optim.SGD(params, momentum=0.9),
        tw.optim.AdamW,
        OwnNames,
    ],
)
def test_names_in_the_wrong_order_are_refused(tmp_path, kind, other):
    checkpoint, model, optimizer = numbered(tmp_path, kind, a=(3, 4), b=other)
    fresh = kind(model.parameters())
    assert "does not fit 'a'" in refused(checkpoint, model, fresh, param_names=["b", "a"])
    conversion = Conversion(
        read_foreign(checkpoint.path, Hints(param_names=["b", "a"])), tmp_path / "o", [], None, False
    )
    with pytest.raises(CheckpointError, match="does not fit"):
        conversion.write()
    checkpoint.load(model, fresh, param_names=["a", "b"])
    assert_identical(fresh.state_dict(), optimizer.state_dict())


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("shape", [(), (4,), (12,), (4, 3)])
def test_a_misfit_is_refused_in_every_format(tmp_path, shape):
    model = module_of(tensors(a=(3, 4)))
    optimizer = take_steps(torch.optim.AdamW(model.named_parameters()))
    optimizer.state[model.a]["exp_avg_sq"] = torch.ones(shape)
    save_file(model.state_dict() | {f"a.{name}": x for name, x in optimizer.state[model.a].items()}, tmp_path / "flat")
    dcp.save({"model": model, "optimizer": optimizer}, checkpoint_id=tmp_path / "dcp")
    for path in (tmp_path / "flat", tmp_path / "dcp", saved(tmp_path, model, optimizer)):
        checkpoint, fresh = FlexCheckpoint(path), torch.optim.AdamW(model.parameters())
        assert f"'exp_avg_sq' of shape {list(shape)} does not fit" in refused(checkpoint, model, fresh)
        assert checkpoint.plan(model, fresh).problems
        assert checkpoint.load(model, fresh, reset_state="a").fresh == ["a"]


@pytest.mark.parametrize("name", ["adafactor", "adafactorbv", "novograd", "lion", "lamb", "madgrad"])
def test_the_state_of_timms_optimizers_fits(tmp_path, name):
    create = pytest.importorskip("timm.optim").create_optimizer_v2

    def kind(params):
        return create(list(params), name, lr=0.1)

    checkpoint, model, optimizer = numbered(tmp_path, kind, a=(40, 33), b=(33, 40, 3, 3), c=3)
    checkpoint.load(model, fresh := kind(model.parameters()), param_names=["a", "b", "c"])
    assert_identical(fresh.state_dict(), optimizer.state_dict())


def test_another_librarys_low_rank_moment(tmp_path):
    def kind(params):
        return OwnNames(params, "exp_avg", rows=2)

    checkpoint, model, optimizer = numbered(tmp_path, kind, a=(5, 4))
    saved(tmp_path, model, optimizer).load(model, fresh := kind(model.parameters()))
    assert_identical(fresh.state_dict(), optimizer.state_dict())
    checkpoint.load(model, stepped := take_steps(kind(model.parameters())), param_names=["a"])
    assert_identical(stepped.state_dict(), optimizer.state_dict())
