import json

import pytest
import torch
from safetensors.torch import save_file

from tilewright.checkpoint import FlexCheckpoint
from tilewright.checkpoint.errors import CheckpointError
from tilewright.checkpoint.foreign import Hints, hub_files, read_foreign
from tilewright.checkpoint.inspection import find_damage

SHARDS = ["model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"]
INDEX = "model.safetensors.index.json"


@pytest.fixture
def write(tmp_path, trained):
    def write(names, index=None, encoding="utf-8", **changes):
        weights = trained[0].state_dict()
        weight_map = {key: names[i % len(names)] for i, key in enumerate(weights)}
        for name in names:
            shard = {key: x for key, x in weights.items() if weight_map[key] == name}
            (save_file if name.endswith("safetensors") else torch.save)(shard, tmp_path / name)
        if index:
            (tmp_path / index).write_text(json.dumps({"weight_map": weight_map | changes}), encoding=encoding)

    return write


@pytest.mark.parametrize(
    ("names", "index"),
    [
        (["model.safetensors"], None),
        (["model.safetensors"], INDEX),
        (["pytorch_model.bin"], None),
        (["adapter_model.safetensors"], None),
        (["diffusion_pytorch_model.fp16.safetensors"], None),
        (["consolidated.00.pth"], None),
        (SHARDS, None),
        (SHARDS, INDEX),
        (["a.safetensors", "b.safetensors"], INDEX),
        ([name.replace("model", "model.fp16") for name in SHARDS], "model.safetensors.index.fp16.json"),
        (["pytorch_model-00001-of-00002.bin", "pytorch_model-00002-of-00002.bin"], "pytorch_model.bin.index.json"),
    ],
)
def test_layouts(tmp_path, write, assert_holds, fingerprint, names, index):
    write(names, index)
    for other in ("config.json", "training_args.bin", "._model.safetensors"):
        (tmp_path / other).write_text("{}")
    before = fingerprint()
    for path in {tmp_path, tmp_path / (index or "")}:
        contents = read_foreign(path, Hints())
        assert_holds(contents)
        assert {file.name for file in contents.files} == {*names, index} - {None}
    assert fingerprint() == before


def test_plain_safetensors_are_preferred(tmp_path, write):
    for name in ("pytorch_model.bin", "model.fp16.safetensors", "consolidated.safetensors", "model.safetensors"):
        write([name])
    assert read_foreign(tmp_path, Hints()).files == [tmp_path / "model.safetensors"]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_cache_of_links_and_an_index_with_a_bom(tmp_path, write, assert_holds, encoding):
    write(SHARDS, INDEX, encoding)
    (snapshot := tmp_path / "snapshot").mkdir()
    for i, name in enumerate([*SHARDS, INDEX]):
        (tmp_path / name).rename(tmp_path / f"blob{i}")
        (snapshot / name).symlink_to(f"../blob{i}")
    assert_holds(read_foreign(snapshot, Hints()))
    assert_holds(read_foreign(snapshot / INDEX, Hints()))


@pytest.mark.parametrize("index", [None, INDEX])
def test_a_missing_shard(tmp_path, write, index):
    write(SHARDS, index)
    (tmp_path / SHARDS[1]).unlink()
    with pytest.raises(CheckpointError, match=SHARDS[1]):
        read_foreign(tmp_path, Hints())


@pytest.mark.parametrize(
    ("file", "message"),
    [("../x.safetensors", "outside"), ("/x.safetensors", "outside"), (SHARDS[0], "'w' is not in"), (3, "weight_map")],
)
def test_a_bad_index(tmp_path, write, file, message):
    write(SHARDS, INDEX, w=file)
    with pytest.raises(CheckpointError, match=message):
        read_foreign(tmp_path, Hints())


def test_an_oversized_index(tmp_path):
    with (tmp_path / INDEX).open("wb") as file:
        file.truncate(hub_files.LARGEST_INDEX + 1)
    with pytest.raises(CheckpointError, match="64 MiB"):
        read_foreign(tmp_path, Hints())


def test_a_key_in_two_shards(tmp_path, write):
    for name in SHARDS:
        write([name])
    with pytest.raises(CheckpointError, match="is in both"):
        read_foreign(tmp_path, Hints())


@pytest.mark.parametrize("other", ["adapter_model.safetensors", SHARDS[0]])
def test_an_ambiguous_folder(tmp_path, write, other):
    write(["model.safetensors"])
    write([other])
    with pytest.raises(CheckpointError, match="ambiguous") as caught:
        read_foreign(tmp_path, Hints())
    assert all(repr(name) in str(caught.value) for name in ("model.safetensors", other))


def test_a_folder_without_weights(tmp_path):
    (tmp_path / "checkpoint-500").mkdir()
    with pytest.raises(CheckpointError, match=r"no checkpoint.*checkpoint-500"):
        read_foreign(tmp_path, Hints())


def test_a_trainers_optimizer_is_opened_only_on_demand(tmp_path, write, trained, order, assert_holds):
    write(["model.safetensors"])
    (tmp_path / "optimizer.pt").touch()
    torch.save({"last_epoch": 2}, tmp_path / "scheduler.pt")
    contents = read_foreign(tmp_path, Hints(param_names=order))
    with pytest.raises(CheckpointError, match=r"optimizer\.pt is empty"):
        contents.optimizers()
    torch.save(trained[1].state_dict(), tmp_path / "optimizer.pt")
    assert_holds(contents, with_optimizer=True)
    assert contents.state["scheduler"][0].read(True) == {"last_epoch": 2}


@pytest.mark.parametrize("text", ['// note\n{"weight_map": {}}', '{"weight_map": {"w": "a", "w": "b"}}', '{"weight_m'])
def test_an_index_that_is_not_json(tmp_path, text):
    (tmp_path / INDEX).write_text(text)
    for path in (tmp_path, tmp_path / INDEX):
        with pytest.raises(CheckpointError, match=f"{INDEX} is not valid JSON"):
            read_foreign(path, Hints())


def test_the_total_size_of_an_index(tmp_path, write, trained):
    write(SHARDS, INDEX)
    index, size = json.loads((tmp_path / INDEX).read_text()), sum(x.nbytes for x in trained[0].parameters())
    for right in (size, float(size), 0, sum((tmp_path / name).stat().st_size for name in SHARDS)):
        (tmp_path / INDEX).write_text(json.dumps(index | {"metadata": {"total_size": right}}))
        assert not FlexCheckpoint(tmp_path).load(trained[0]).missing
    (tmp_path / INDEX).write_text(json.dumps(index | {"metadata": {"total_size": size + 4}}))
    checkpoint, model = FlexCheckpoint(tmp_path), trained[0]
    with pytest.raises(CheckpointError, match=f"total_size of {size + 4}"):
        checkpoint.load(model)
    assert "total_size" in find_damage(tmp_path, Hints(), weights_only=True)[0]
    # What has no way to skip the check is not stopped by it.
    assert not checkpoint.plan(model).problems
    FlexCheckpoint(tmp_path / "out").export(model, like=checkpoint)
    assert not checkpoint.load(model, verify=False).missing
