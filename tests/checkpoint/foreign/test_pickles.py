import argparse
import collections
import enum
import os
import pickle

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp

from tests.checkpoint.support import assert_identical, module_of, refused, take_steps, tensors
from tilewright.checkpoint import CheckpointError, FlexCheckpoint
from tilewright.checkpoint.converting import Conversion
from tilewright.checkpoint.foreign import Hints, read_foreign
from tilewright.checkpoint.inspection import find_damage

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")


class MakesFolder:
    """Unpickling this freely leaves a folder behind."""

    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


class Node:
    def __init__(self, parent=None):
        self.parent, self.children = parent, {}

    def rate(self):
        return 1


class AttributeDict(dict):
    pass


class Names(list):
    pass


class Mode(enum.Enum):
    FAST = 1


Pair = collections.namedtuple("Pair", "a b")


def oddities(protocol=2):
    config = Node()
    config.children["model"] = Node(config)
    family = AttributeDict()
    family.update(first=AttributeDict(parent=family), second=AttributeDict(parent=family))
    return {
        "config": config,
        "family": family if protocol > 1 else None,  # Older protocols cannot write it.
        "hyper_parameters": AttributeDict(lr=0.1, mode=Mode.FAST, names=Names("ab")),
        "callbacks": {Node: {"best": torch.ones(())}, Mode.FAST: {Mode.FAST}},
        "counts": collections.defaultdict(list, a=[1]),
        "others": [Pair(1, 2), config.rate, np.array([None, 1]), torch.nn.Linear(1, 1), range(3), torch.relu],
    }


@pytest.mark.parametrize("zipped", [True, False])
@pytest.mark.parametrize("protocol", range(pickle.HIGHEST_PROTOCOL + 1))
def test_weights_load_beside_any_object(tmp_path, protocol, zipped):
    weights, target, allowed = tensors(a__w=(2, 3)), tensors(a__w=(2, 3)), set(torch.serialization.get_safe_globals())
    matrix = np.asfortranarray(np.arange(6, dtype=">i4").reshape(2, 3))
    plain = {"best": np.float64(0.9), "bytes": b"\xff\0", "set": {1}, "dtype": torch.int8, "size": torch.Size([2])}
    root = {"state_dict": weights, "args": argparse.Namespace(lr=0.1), "trap": MakesFolder(tmp_path / "ran")}
    root |= plain | oddities(protocol) | {"matrices": [matrix, np.ones((0, 2))]}
    torch.save(root, file := tmp_path / "last.ckpt", pickle_protocol=protocol, _use_new_zipfile_serialization=zipped)
    extra = FlexCheckpoint(file).load(target).extra
    assert_identical(target, weights)
    assert [(extra[key], type(extra[key])) for key in plain] == [(value, type(value)) for value in plain.values()]
    assert [each.tolist() for each in extra["matrices"]] == [matrix.tolist(), []]
    assert extra["args"] == {"class": "argparse.Namespace", "state": {"lr": 0.1}}
    assert find_damage(file, Hints(), weights_only=False) == []
    Conversion(read_foreign(file, Hints()), tmp_path / "ours", [], None, weights_only=False).write()
    assert FlexCheckpoint(tmp_path / "ours").extra()["args"] == extra["args"]
    assert not (tmp_path / "ran").exists()
    assert set(torch.serialization.get_safe_globals()) == allowed


def test_weights_in_a_dict_or_tensor_of_an_unknown_class(tmp_path):
    weights = tensors(a=2, b=3)
    marked = torch.nn.Parameter(weights["b"])
    marked.note = Node()
    torch.save(AttributeDict(model=AttributeDict(a=weights["a"].as_subclass(Tagged), b=marked)), tmp_path / "a.pt")
    FlexCheckpoint(tmp_path / "a.pt").load(target := tensors(a=2, b=3))
    assert_identical(target, weights)


class OldStyle:
    """Pickles as the first releases of torch pickled a tensor."""

    def __reduce__(self):
        return torch.FloatTensor, (), (torch.arange(4.0).storage(), 1, (2,), (2,))


@pytest.mark.filterwarnings("ignore:TypedStorage")
def test_the_oldest_style_of_tensor(tmp_path):
    torch.save({"w": OldStyle()}, tmp_path / "a.pt", _use_new_zipfile_serialization=False)
    assert read_foreign(tmp_path / "a.pt", Hints()).weights["w"].read().tolist() == [1, 3]


class Tagged(torch.Tensor):
    pass


def test_a_pickled_module_is_not_passed_over_for_other_tensors(tmp_path):
    model = torch.nn.Linear(2, 2)
    torch.save({"model": model, "ema": model.state_dict()}, tmp_path / "a.pt")
    assert "Linear' under 'model'" in refused(FlexCheckpoint(tmp_path / "a.pt"), model)


def test_an_inert_object_is_never_given_to_a_live_one(tmp_path):
    model = module_of(tensors(a=2))
    optimizer = take_steps(torch.optim.SGD(model.named_parameters(), lr=np.float64(0.5)))
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 3)
    root = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
    torch.save(root | {"scheduler": scheduler.state_dict() | {"mode": Mode.FAST}}, file := tmp_path / "a.pt")
    assert "state['scheduler']" in refused(FlexCheckpoint(file), model, state={"scheduler": scheduler})
    FlexCheckpoint(file).load(model, fresh := torch.optim.SGD(model.parameters()))
    assert fresh.param_groups[0]["lr"] == 0.5
    root["optimizer"]["param_groups"][0]["mode"] = Mode.FAST
    torch.save(root, file)
    assert "Mode', which is left inert" in refused(FlexCheckpoint(file), model, fresh)


def test_what_the_program_trusts_is_made(tmp_path):
    args = argparse.Namespace(mode=Mode.FAST, scale=torch.ones(()))
    torch.save({"model": tensors(a=2), "args": args, "config": oddities()["config"]}, tmp_path / "a.pt")
    with torch.serialization.safe_globals([argparse.Namespace, Mode, Node]):
        extra = FlexCheckpoint(tmp_path / "a.pt").extra()
    assert extra["args"] == args
    assert extra["config"].children["model"].parent is extra["config"]


def test_nothing_in_a_dcp_folder_is_run(tmp_path):
    weights, trap, folder = tensors(a=2), MakesFolder(tmp_path / "ran"), tmp_path / "dcp"
    dcp.save({"model": weights, "trap": trap}, checkpoint_id=folder)
    metadata = pickle.loads((folder / ".metadata").read_bytes())
    metadata.storage_meta.checkpoint_id = trap
    (folder / ".metadata").write_bytes(pickle.dumps(metadata))
    target = tensors(a=2)
    assert FlexCheckpoint(folder).load(target).extra["trap"]["class"].endswith(".mkdir")
    assert_identical(target, weights)
    metadata.state_dict_metadata["model.a"] = trap
    for spoiled in (metadata, trap):
        (folder / ".metadata").write_bytes(pickle.dumps(spoiled))
        with pytest.raises(CheckpointError, match="mkdir in place of torch's"):
            FlexCheckpoint(folder).load(target)
    assert not (tmp_path / "ran").exists()
