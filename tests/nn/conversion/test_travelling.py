"""A converted model is copied, saved, exported and sent to other processes."""

import copy
import io
import pickle

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

import tilewright as tw
from tests.nn.conversion.support import assert_same_function, converted_copy
from tests.operators import operators_of
from tests.runtime.support import run_python


@pytest.fixture
def model():
    return nn.Sequential(nn.Linear(4, 4), nn.GELU(), nn.LayerNorm(4))


def through_torch_save(model):
    torch.save(model, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model)), through_torch_save])
def test_a_copy_is_still_converted_and_fused(model, clone):
    ours, x = converted_copy(model), torch.randn(3, 4)
    ours(x).sum().backward()
    assert operators_of(clone(ours), x) == operators_of(ours, x)
    assert_same_function(clone(ours), model, x)


def exported(model):
    with torch.no_grad():
        shapes = ({0: torch.export.Dim("batch")},)
        return torch.export.export(converted_copy(model), (torch.randn(3, 4),), dynamic_shapes=shapes)


def test_a_program_exported_without_gradients_trains_on_another_batch_size(model):
    assert_same_function(exported(model).module(), model, torch.randn(5, 4))


def test_an_activation_in_place_trains_after_an_export_without_gradients():
    model = nn.Sequential(nn.Linear(4, 4), nn.LayerNorm(4), nn.SiLU(inplace=True), nn.Linear(4, 4))
    program = exported(model)
    assert "tilewright" not in str(program.graph)
    assert_same_function(program.module(), model, torch.randn(5, 4))


LOAD_AND_RUN = """
import tilewright
import sys, torch
program = torch.export.load(sys.argv[1] + "/model.pt2")
assert "tilewright.gemm" in str(program.graph)
x, expected = torch.load(sys.argv[1] + "/sample.pt")
torch.testing.assert_close(program.module()(x), expected)
"""


@pytest.mark.slow
def test_a_saved_program_runs_after_a_bare_import(model, tmp_path):
    fused = tw.nn.Linear(4, 4, activation="gelu")
    fused.load_state_dict(model[0].state_dict())
    torch.export.save(exported(nn.Sequential(fused, model[2])), tmp_path / "model.pt2")
    torch.save((x := torch.randn(5, 4), model(x).detach()), tmp_path / "sample.pt")
    run_python("-c", LOAD_AND_RUN, tmp_path)


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("start", ["fork", pytest.param("spawn", marks=pytest.mark.slow)])
def test_dataloader_workers_run_it(model, start):
    ours, batches = converted_copy(model).requires_grad_(False), list(torch.randn(2, 3, 4))
    ours(batches[0])
    loader = DataLoader(batches, None, num_workers=1, collate_fn=ours, multiprocessing_context=start, timeout=300)
    torch.testing.assert_close(list(loader), [model(batch) for batch in batches])
