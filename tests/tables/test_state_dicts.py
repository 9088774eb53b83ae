"""Tables in torch's distributed checkpoints, and shards in the files of any format."""

import copy

import pytest
import safetensors.torch
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict, set_model_state_dict
from torch.testing import assert_close

import tilewright as tw
from tests.ranks import run_ranks
from tests.tables.support import first_rows, new_table, step
from tilewright.checkpoint import CheckpointError, FlexCheckpoint
from tilewright.tables.sharded.ownership import owner_of

CANDIDATES = torch.arange(100)
# As many on each rank, so that no shape tells the shards apart.
KEYS = torch.cat([CANDIDATES[owner_of(CANDIDATES, 2) == rank][:8] for rank in range(2)])


def new_model(**options):
    torch.manual_seed(0)
    return nn.Sequential(new_table(**options), nn.Linear(4, 1))


def trained(model, keys=KEYS):
    step(model, tw.optim.SparseAdam(model.parameters(), lr=0.1), keys)
    return model


@pytest.mark.parametrize("full", [False, True])
@pytest.mark.parametrize("wrap", [lambda model: model, torch.compile], ids=["plain", "compiled"])
@pytest.mark.parametrize("admission", ["exact", "bloom"])
def test_torch_gets_and_sets_a_models_state_dict(admission, wrap, full):
    source, target = (new_model(min_count=2, admission=admission, bloom_size=99) for _ in range(2))
    options = StateDictOptions(full_state_dict=full)
    state = get_model_state_dict(wrap(trained(source, torch.cat([KEYS, KEYS[:5]]))), options=options)
    assert_close(state, source.state_dict())
    set_model_state_dict(wrap(target), state, options=options)
    assert_close(target.state_dict(), source.state_dict())


def test_a_checkpoint_loads_into_a_compiled_model(tmp_path):
    FlexCheckpoint(tmp_path).save(source := trained(new_model()))
    FlexCheckpoint(tmp_path).load(torch.compile(target := new_model(seed=8)))
    assert_close(target.eval()(KEYS), source(KEYS))


@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_program_has_the_rows(strict):
    table = trained(new_table()).eval()
    assert_close(torch.export.export(table, (KEYS,), strict=strict).module()(KEYS + 1), table(KEYS + 1))


def test_a_shard_that_is_marked_only_in_metadata_is_refused(tmp_path):
    state = trained(new_model()).state_dict()
    state._metadata["0"]["shard"] = (1, 2)
    with pytest.raises(RuntimeError, match="only the keys of rank 1 of 2"):
        new_model().load_state_dict(state)
    for content in (state, {"model": state, "epoch": 3}):
        torch.save(content, tmp_path / "shard.pt")
        with pytest.raises(CheckpointError, match="only the keys of rank 1 of 2"):
            FlexCheckpoint(tmp_path / "shard.pt").load(new_model())
        assert "only the keys of rank 1 of 2" in FlexCheckpoint(tmp_path / "shard.pt").plan(new_model()).problems[0]
    state._metadata["0"]["shard"] = (0, 1)
    torch.save(state, tmp_path / "whole.pt")
    FlexCheckpoint(tmp_path / "whole.pt").load(whole := new_model())
    assert_close(whole[0].export().rows, state["0.weight"])


def test_from_pretrained_names_the_way_to_load_a_table(tmp_path):
    transformers = pytest.importorskip("transformers")

    class Model(transformers.PreTrainedModel):
        config_class = transformers.PretrainedConfig

        def __init__(self, config):
            super().__init__(config)
            self.body = new_model()
            self.post_init()

    trained((source := Model(transformers.PretrainedConfig())).body)
    source.save_pretrained(tmp_path)
    with pytest.raises(RuntimeError, match=r"HashEmbedding on the meta device.*FlexCheckpoint"):
        Model.from_pretrained(tmp_path)
    FlexCheckpoint(tmp_path).load(target := Model(source.config))
    assert_close(target.body.eval()(KEYS), source.body(KEYS))


@pytest.mark.parametrize(
    "make",
    [lambda model: new_model(min_count=2), copy.deepcopy, lambda model: model.double()],
    ids=["built", "copied", "cast"],
)
def test_a_table_that_is_made_in_inference_mode_loads_and_admits(make):
    source = new_model(min_count=2, capacity=64)
    state = trained(copy.deepcopy(source), KEYS[:3].repeat(2)).state_dict()
    with torch.inference_mode():
        table = (model := make(source))[0]
        assert torch.equal(table(KEYS[:1].repeat(2))[0].float(), first_rows(KEYS[:1])[0])
        model.load_state_dict(state)
        assert torch.equal(table(KEYS[:3]).float(), state["0.weight"])


def files_of_one_rank(rank, folder, model):
    state, refusal = model.state_dict(), f"only the keys of rank {rank} of 2"
    torch.save(state, pickled := folder / f"{rank}.pt")
    safetensors.torch.save_file(dict(state), flat := folder / f"{rank}.safetensors")
    for path, read in ((pickled, torch.load), (flat, safetensors.torch.load_file)):
        for strict in (True, False):
            with pytest.raises(RuntimeError, match=refusal):
                new_model().load_state_dict(read(path), strict=strict)
            with pytest.raises(CheckpointError, match=refusal):
                FlexCheckpoint(path, collective=False).load(new_model(), strict=strict)
        for load in (lambda m, p=path, r=read: m.load_state_dict(r(p)), FlexCheckpoint(path, collective=False).load):
            load(target := tw.nn.data_parallel(new_model(seed=8)).module)
            assert_close(target[0].export(), model[0].export())
    dist.barrier()
    with pytest.raises(RuntimeError, match=f"only the keys of rank {1 - rank} of 2"):
        model.load_state_dict(safetensors.torch.load_file(folder / f"{1 - rank}.safetensors"))


def torchs_checkpoint_keeps_every_shard(folder, replica, whole):
    dcp.save(get_model_state_dict(replica), checkpoint_id=folder / "dcp")
    target = trained(tw.nn.data_parallel(new_model(seed=8)))
    dcp.load(state := get_model_state_dict(target), checkpoint_id=folder / "dcp")
    set_model_state_dict(target, state)
    assert_close(target.state_dict(), replica.state_dict())
    with pytest.raises(dcp.CheckpointException, match="Missing key"):
        dcp.load(trained(new_model(), KEYS[:8]).state_dict(), checkpoint_id=folder / "dcp")
    FlexCheckpoint(folder / "dcp").load(joined := new_model(seed=8))
    assert_close(joined[0].export(), whole[0].export())
    set_model_state_dict(target := tw.nn.data_parallel(new_model(seed=8)), get_model_state_dict(whole))
    assert_close(target.module[0].export(), replica.module[0].export())


def run_rank(rank, folder):
    replica = trained(tw.nn.data_parallel(new_model()))
    files_of_one_rank(rank, folder, replica.module)
    torchs_checkpoint_keeps_every_shard(folder, replica, trained(new_model()))


@pytest.mark.slow
def test_a_shard_never_loads_as_a_whole_table(tmp_path):
    run_ranks(2, run_rank, tmp_path)
