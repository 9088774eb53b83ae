import argparse
import pickle
import shutil

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.filesystem import SerializationFormat
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict

from tests.ranks import run_ranks
from tilewright.checkpoint.boxes import Box
from tilewright.checkpoint.errors import CheckpointError
from tilewright.checkpoint.foreign import Hints, read_foreign
from tilewright.checkpoint.inspection import find_damage, has_checksums

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")
WHOLE = {"rows": torch.arange(15.0).view(5, 3), "columns": torch.arange(6.0).view(2, 3), "one": torch.ones(1, 4)}


@pytest.mark.parametrize("flatten", [False, True])
@pytest.mark.parametrize("nest", [lambda w, o: {"app": {"model": w, "optim": o}}, lambda w, o: {**w, "optimizer": o}])
def test_get_state_dict(tmp_path, trained, assert_holds, fingerprint, nest, flatten):
    parts = get_state_dict(*trained, options=StateDictOptions(flatten_optimizer_state_dict=flatten))
    dcp.save(nest(*parts) | {"epoch": 3}, checkpoint_id=tmp_path)
    before = fingerprint()
    contents = read_foreign(tmp_path, Hints())
    assert_holds(contents, with_optimizer=True)
    assert (contents.extra.read(True), contents.state) == ({"epoch": 3}, {})
    assert set(contents.files) == set(before)
    assert fingerprint() == before


def test_numbered_state_and_a_scheduler(tmp_path, trained, order, assert_holds):
    scheduler = torch.optim.lr_scheduler.MultiStepLR(trained[1], [3, 7])
    root = {"model": trained[0], "optimizer": trained[1], "scheduler": scheduler, "args": argparse.Namespace()}
    dcp.save(root, checkpoint_id=tmp_path)
    contents = read_foreign(tmp_path, Hints(param_names=order))
    assert_holds(contents, with_optimizer=True)
    assert contents.state["scheduler"][0].read(True) == scheduler.state_dict()
    assert contents.extra.read(True) == {"args": {"class": "argparse.Namespace"}}
    with pytest.raises(CheckpointError, match="param_names="):
        read_foreign(tmp_path, Hints()).optimizers()


def save_shards(rank, folder):
    from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh

    mesh = init_device_mesh("cpu", (2,))
    model = {key: distribute_tensor(x, mesh, [Shard(int(key == "columns"))]) for key, x in WHOLE.items()}
    dcp.save({"model": model}, checkpoint_id=f"{folder}/together")
    dcp.save({"model": model}, checkpoint_id=f"{folder}/apart", use_collectives=False)
    variant = dcp.FileSystemWriter(f"{folder}/variant", serialization_format=SerializationFormat.SAFETENSORS)
    dcp.save({"model": model}, storage_writer=variant)
    for name, joins in [("hub", False), ("joined", True)]:
        writer = dcp.HuggingFaceStorageWriter(f"{folder}/{name}", save_distributed=True, enable_consolidation=joins)
        dcp.save(model, storage_writer=writer)


@pytest.fixture(scope="module")
def saves(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    run_ranks(2, save_shards, folder)
    return folder


@pytest.fixture
def sharded(saves, tmp_path):
    return shutil.copytree(saves / "together", tmp_path / "copy")


@pytest.mark.parametrize("name", ["together", "apart", "variant", "hub", "joined", "joined/sharded"])
def test_uneven_shards(saves, name):
    weights = read_foreign(saves / name, Hints()).weights
    torch.testing.assert_close({key: values.read() for key, values in weights.items()}, WHOLE, rtol=0, atol=0)
    assert torch.equal(weights["rows"].read(Box((2, 1), (2, 2)), verify=False), WHOLE["rows"][2:4, 1:])


@pytest.mark.parametrize("damage", ["missing", "truncated", "zeroed", "altered"])
def test_checks_find_a_bad_chunk_and_the_others_still_read(sharded, damage):
    file = sharded / "__1_0.distcp"
    data = file.read_bytes()
    file.unlink()
    if damage != "missing":
        altered = data.replace(WHOLE["rows"][3:].numpy().tobytes(), bytes(24))
        file.write_bytes({"truncated": data[:100], "zeroed": bytes(len(data)), "altered": altered}[damage])
    rows = read_foreign(sharded, Hints()).weights["rows"]
    assert torch.equal(rows.read(Box((0, 0), (3, 3))), WHOLE["rows"][:3])
    (piece,) = rows.pieces(Box((3, 0), (2, 3)))
    with pytest.raises(CheckpointError, match=file.name):
        piece.checks[0]()


def test_bad_metadata(sharded):
    file = sharded / ".metadata"
    data = file.read_bytes()
    lacking, escaping = pickle.loads(data), pickle.loads(data)
    lacking.state_dict_metadata["model.rows"].chunks.pop()
    next(iter(escaping.storage_data.values())).relative_path = "../other"
    cases = [(pickle.dumps(lacking), "are missing"), (pickle.dumps(escaping), "outside"), (data[:99], "truncated")]
    # One entry is filed inside another, which is a tensor.
    tangled = pickle.loads(data)
    tangled.planner_data["model.one"] = ("model", "rows", "one")
    cases.append((pickle.dumps(tangled), "damaged"))
    for changed, message in cases:
        file.write_bytes(changed)
        with pytest.raises(CheckpointError, match=message):
            read_foreign(sharded, Hints())
    file.unlink()
    with pytest.raises(CheckpointError, match=r"no \.metadata"):
        read_foreign(sharded, Hints())


def test_verify_false_skips_the_checksums_and_verifying_finds_them(sharded):
    file = sharded / "__1_0.distcp"
    assert find_damage(sharded, Hints(), weights_only=False) == []
    assert has_checksums(sharded, Hints())
    file.write_bytes(file.read_bytes().replace(WHOLE["rows"][3:].numpy().tobytes(), bytes(24)))
    assert "checksum" in find_damage(sharded, Hints(), weights_only=False)[0]
    assert not read_foreign(sharded, Hints(), verify=False).weights["rows"].read()[3:].any()


def test_the_safetensors_variant_beside_other_items(tmp_path, trained, assert_holds):
    writer = dcp.FileSystemWriter(tmp_path, serialization_format=SerializationFormat.SAFETENSORS)
    dcp.save(dict(zip(["model", "optim"], get_state_dict(*trained), strict=True)) | {"epoch": 3}, storage_writer=writer)
    contents = read_foreign(tmp_path, Hints())
    assert_holds(contents, with_optimizer=True)
    assert contents.extra.read(True) == {"epoch": 3}
    assert not has_checksums(tmp_path, Hints())
    file = tmp_path / "__0_0.distcp"
    file.write_bytes(file.read_bytes()[:-1])
    assert "truncated" in find_damage(tmp_path, Hints(), weights_only=False)[0]


def test_one_ranks_safetensors_never_pass_for_the_whole(saves, tmp_path):
    first, second = sorted(shutil.copytree(saves / "hub", tmp_path / "copy").iterdir())
    for path in (first, shutil.copy(second, tmp_path / "model.safetensors")):
        with pytest.raises(CheckpointError, match="one rank's part"):
            read_foreign(path, Hints())
    first.unlink()
    with pytest.raises(CheckpointError, match="are missing"):
        read_foreign(first.parent, Hints())
