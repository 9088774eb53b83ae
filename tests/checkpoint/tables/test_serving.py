"""Exports of hash tables, and the modules that serve them."""

import copy
import pickle
import shutil
from pathlib import Path

import pytest
import torch

import tilewright as tw
from tests.checkpoint.support import flip_byte
from tests.ranks import run_ranks
from tilewright.checkpoint import CheckpointError, FlexCheckpoint
from tilewright.checkpoint.tables import serving

FIXTURE = Path(__file__).parents[1] / "fixtures" / "version-1-export"
QUERIES = torch.tensor([[3, 3, -1, 2**62], [99, 0, 100, 7]])


def filled(kind=tw.nn.HashEmbedding, dim=13, count=100, **options):
    table = kind(dim, seed=1, **options)
    table.insert(keys := torch.arange(count), torch.randn(count, dim) * (1 + keys[:, None]))
    return table.eval()


def exported(folder, model, **options):
    FlexCheckpoint(folder).export_tables(model, **options)
    return folder


def size_of(files):
    return sum(file.stat().st_size for file in files)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_an_export_has_only_keys_and_rows_and_serves_what_the_table_would(tmp_path, dtype):
    table = filled(min_count=2, admission="bloom", dtype=dtype)
    served = tw.nn.MappedEmbedding(exported(tmp_path, table))
    assert size_of(tmp_path.iterdir()) < 100 * (8 + 13 * 4) + 3000
    assert len(served) == 100 and torch.equal(served.keys(), table.keys()) and not served.state_dict()
    for keys in (QUERIES, QUERIES.T, QUERIES[1].int(), QUERIES[:0], QUERIES[0, 0], table.keys(), table.keys().flip(0)):
        torch.testing.assert_close(served(keys), table(keys), rtol=0, atol=0)
    for twin in (copy.deepcopy(served), pickle.loads(pickle.dumps(served)), torch.compile(served, backend="eager")):
        assert torch.equal(twin(QUERIES), table(QUERIES))
    torch.testing.assert_close(served.half()(QUERIES), table(QUERIES).half(), rtol=0, atol=0)


@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
@pytest.mark.parametrize("padding_key", [None, -1])
def test_a_bag_keeps_its_options(tmp_path, mode, padding_key):
    table = filled(tw.nn.HashEmbeddingBag, mode=mode, padding_key=padding_key, include_last_offset=True)
    served = tw.nn.MappedEmbeddingBag(exported(tmp_path, table))
    flat = QUERIES.flatten(), torch.tensor([0, 0, 3, 8]), torch.randn(8) if mode == "sum" else None
    for arguments in ((QUERIES,), flat):
        assert torch.equal(served(*arguments), table(*arguments))


def test_narrow_rows_are_off_by_their_rounding_alone(tmp_path):
    table = filled()
    table.insert(torch.tensor([5]), torch.full((1, 13), 0.3))
    keys, rows = table.export()
    halves = tw.nn.MappedEmbedding(exported(tmp_path / "half", table, dtype=torch.float16))
    assert torch.equal(halves(keys), rows.half().float())
    codes = tw.nn.MappedEmbedding(exported(tmp_path / "int8", table, dtype=torch.int8))
    steps = (rows.amax(1, keepdim=True) - rows.amin(1, keepdim=True)) / 255
    assert ((codes(keys) - rows).abs() <= 0.501 * steps).all() and codes.embedding_dim == 13
    assert not codes(torch.tensor([-4])).any() and torch.equal(codes(keys[7:8]), codes(keys)[7:8])
    assert size_of((tmp_path / "int8").glob("tables*")) < 100 * (8 + 13 + 8) + 500


@pytest.mark.parametrize(("dtype", "value"), [(torch.float16, 1e5), (torch.int8, torch.nan), (torch.int8, torch.inf)])
def test_a_row_that_does_not_fit_is_named_and_the_last_export_stays(tmp_path, dtype, value):
    exported(tmp_path, table := filled())
    before = table(QUERIES)
    table.insert(torch.tensor([7]), torch.tensor([[value] + [1.0] * 12]))
    with pytest.raises(CheckpointError, match="key 7 is not finite"):
        exported(tmp_path, table, dtype=dtype)
    assert torch.equal(tw.nn.MappedEmbedding(tmp_path)(QUERIES), before)


@pytest.mark.parametrize("dtype", [None, torch.int8], ids=str)
def test_a_server_follows_the_changes(tmp_path, dtype):
    table, source, keys = filled(count=2000), tmp_path / "source", torch.arange(-20, 2000)
    served = tw.nn.MappedEmbedding(shutil.copytree(exported(source, table, dtype=dtype), tmp_path / "server"))
    for turn in range(1, 13):
        before, old_files = served(keys), set(source.iterdir())
        table.insert(torch.tensor([-turn, 3 * turn]), torch.randn(2, 13))
        table.insert(torch.tensor([1000 + turn]), torch.zeros(1, 13))
        table.evict(min_norm=1e-6)
        exported(source, table, dtype=dtype, incremental=True)
        new_files = set(source.iterdir()) - old_files
        assert size_of(new_files) < 2000
        for file in (*new_files, source / serving.MANIFEST):
            shutil.copy(file, served.path)
        assert torch.equal(served(keys), before)
        served.refresh()
        whole = tw.nn.MappedEmbedding(exported(tmp_path / "whole", table, dtype=dtype))
        assert torch.equal(served(keys), whole(keys)) and torch.equal(served.keys(), table.keys())


def test_a_server_outlives_a_damaged_or_deleted_export(tmp_path):
    served = tw.nn.MappedEmbedding(exported(tmp_path, table := filled()))
    flip_byte(*exported(tmp_path, filled()).glob("tables*"))
    with pytest.raises(CheckpointError, match="damaged"):
        served.refresh()
    exported(tmp_path, filled(dim=4))
    with pytest.raises(ValueError, match="width 4, not 13"):
        served.refresh()
    assert torch.equal(served(QUERIES), table(QUERIES))


def test_an_export_that_is_replaced_while_it_is_opened(tmp_path, monkeypatch):
    def replace_after_reading(*arguments):
        monkeypatch.undo()
        contents = serving.read_checkpoint(*arguments)
        exported(tmp_path, filled(count=5))
        return contents

    exported(tmp_path, filled())
    monkeypatch.setattr(serving, "read_checkpoint", replace_after_reading)
    assert len(tw.nn.MappedEmbedding(tmp_path)) == 5


def test_several_tables_are_served_by_name(tmp_path):
    users = filled()
    model = torch.nn.ModuleDict(
        {"users": users, "owners": users, "new": filled(count=0), "head": torch.nn.Linear(2, 2)}
    )
    exported(tmp_path, model, dtype=torch.int8)
    assert len(tw.nn.MappedEmbedding(tmp_path, "owners")) == 100
    assert torch.equal(tw.nn.MappedEmbedding(tmp_path, "new")(QUERIES), torch.zeros(2, 4, 13))
    for name in (None, "head"):
        with pytest.raises(CheckpointError, match="'users', 'owners', 'new'"):
            tw.nn.MappedEmbedding(tmp_path, name)
    with pytest.raises(CheckpointError, match="would lose its table 'owners'"):
        exported(tmp_path, model, only="users", incremental=True)
    assert tw.nn.MappedEmbedding(exported(tmp_path, model, only="users")).name == "users"


def test_exports_and_checkpoints_are_not_taken_for_each_other(tmp_path):
    model = torch.nn.ModuleDict({"users": filled()})
    FlexCheckpoint(tmp_path / "run").save(model)
    with pytest.raises(CheckpointError, match="would replace"):
        exported(tmp_path / "run", model)
    with pytest.raises(CheckpointError, match="no export for serving"):
        tw.nn.MappedEmbedding(tmp_path / "run")
    with pytest.raises(CheckpointError, match="MappedEmbedding"):
        FlexCheckpoint(exported(tmp_path / "export", model)).load(model)
    with pytest.raises(CheckpointError, match="no hash table"):
        exported(tmp_path / "none", torch.nn.Linear(2, 2))


@pytest.mark.parametrize("options", [{}, {"incremental": True}, {"blocking": False}])
def test_a_save_does_not_replace_an_export(tmp_path, options):
    exported(tmp_path, filled())
    with pytest.raises(CheckpointError, match="holds an export for serving"):
        FlexCheckpoint(tmp_path).save(filled(count=5), **options)
    assert len(tw.nn.MappedEmbedding(tmp_path)) == 100


@pytest.mark.parametrize("harm", [flip_byte, Path.unlink, lambda file: file.write_bytes(b"")])
def test_without_its_manifest_an_export_is_replaced_and_a_checkpoint_is_not(tmp_path, harm):
    harm(exported(tmp_path / "export", filled()) / "manifest.json")
    assert len(tw.nn.MappedEmbedding(exported(tmp_path / "export", filled(count=5), incremental=True))) == 5
    FlexCheckpoint(tmp_path / "run").save(filled())
    harm(tmp_path / "run" / "manifest.json")
    files = set((tmp_path / "run").iterdir())
    with pytest.raises(CheckpointError, match=r"may hold a checkpoint.* Delete the folder"):
        exported(tmp_path / "run", filled())
    assert set((tmp_path / "run").iterdir()) == files


def _export_shards(rank, folder):
    table, keys = tw.nn.ShardedHashEmbedding(4, seed=3), torch.arange(60)
    for count in (50, 60):
        rows = table(keys[:count]).detach()
        exported(folder, table, incremental=True)
        assert torch.equal(tw.nn.MappedEmbedding(folder)(keys[:count]), rows)
    with pytest.raises(CheckpointError, match="all its ranks"):
        FlexCheckpoint(folder, collective=False).export_tables(table)


def test_a_sharded_table_is_served_whole(tmp_path):
    run_ranks(2, _export_shards, tmp_path)


def test_the_fixture_still_opens():
    """As int8, its first export had the keys -5, 1 and 2. The second removed 1 and added 4."""
    served = tw.nn.MappedEmbeddingBag(FIXTURE, "users")
    assert served.keys().tolist() == [-5, 2, 4]
    assert served(torch.tensor([[-5, 1, 0], [2, 4, 4]])).tolist() == [[0, 255, 7], [9, -501, 9]]
