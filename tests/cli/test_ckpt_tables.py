import json

import pytest
import torch
from safetensors.torch import load_file

from tests.checkpoint.support import assert_identical, flip_byte, saved
from tests.checkpoint.tables.recommenders import fresh, train, trained, without_moments
from tilewright.checkpoint import FlexCheckpoint


@pytest.fixture
def run(tmp_path):
    model, optimizer = trained(min_count=2)
    checkpoint = saved(tmp_path, model, optimizer)
    train(model, optimizer, [3])
    model.table.evict(steps_to_live=3)
    checkpoint.save(model, optimizer, incremental=True)
    return model, optimizer, checkpoint.path


def test_inspect_lists_a_table_as_one_key(tilewright, run):
    assert "hash table; parts: 1, layers: 2" in tilewright("ckpt", "inspect", run[2]).out
    listing = json.loads(tilewright("ckpt", "inspect", run[2], "--json").out)["entries"]
    shape = [len(run[0].table), 4]
    rows = [(row["name"], row["shape"]) for row in listing if row["key"] == "users"]
    assert rows == [("", shape), ("step", None), ("exp_avg", shape), ("exp_avg_sq", shape)]


def test_verify_reads_every_layer_and_checks_foreign_tables(tilewright, run, tmp_path):
    assert "all checksums match" in tilewright("ckpt", "verify", run[2]).out
    for file in run[2].glob("tables*"):
        flip_byte(file)
        assert file.name in tilewright("ckpt", "verify", run[2]).out
    state = run[0].state_dict()
    torch.save(state | {"users.counts": -state["users.counts"]}, tmp_path / "file.pt")
    outcome = tilewright("ckpt", "verify", tmp_path / "file.pt")
    assert outcome.status == 1
    assert "negative count" in outcome.out


def test_diff_goes_by_key(tilewright, run, tmp_path):
    model, optimizer, path = run
    FlexCheckpoint(tmp_path / "full").save(model, optimizer)
    torch.save(model.state_dict(), tmp_path / "file.pt")
    assert "are the same" in tilewright("ckpt", "diff", path, tmp_path / "full").out
    assert "are the same" in tilewright("ckpt", "diff", path, tmp_path / "file.pt", "--weights-only").out
    model.table.insert(torch.tensor([0, 11, 12]), torch.ones(3, 4))
    FlexCheckpoint(tmp_path / "full").save(model, optimizer, incremental=True)
    found = json.loads(tilewright("ckpt", "diff", path, tmp_path / "full", "--json").out)["differences"]
    assert [each["name"] for each in found] == ["", "exp_avg", "exp_avg_sq"]
    assert found[0]["difference"] == "keys only in the second: 2, such as key 11; rows that differ: 1, such as key 0"


def test_convert_renames_and_compacts(tilewright, run, tmp_path):
    model, _, path = run
    (rules := tmp_path / "rules").write_text("users -> people")
    tilewright("ckpt", "convert", path, tmp_path / "new", "--rules", rules)
    assert len(list((tmp_path / "new").glob("tables*"))) == 1
    other, optimizer = fresh(name="people", min_count=2)
    FlexCheckpoint(tmp_path / "new").load(other, optimizer)
    assert_identical(other.table.state(), model.table.state())
    assert optimizer.state[other.table.weight] == {"step": 4}
    tilewright("ckpt", "convert", path, tmp_path / "new.safetensors")
    assert_identical(load_file(tmp_path / "new.safetensors"), without_moments(model.state_dict()))
