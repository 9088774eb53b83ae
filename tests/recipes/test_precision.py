from dataclasses import replace

import pytest
import torch

from tests.recipes.idx_files import first_digits, write_folder
from tests.recipes.test_checkpoints import interrupt, outcome
from tilewright.recipes.launch import train
from tilewright.recipes.mnist.settings import MnistSettings
from tilewright.recipes.recsys.settings import RecsysSettings
from tilewright.recipes.settings import Dtype, Engine


@pytest.fixture
def small(tmp_path):
    data = write_folder(tmp_path, first_digits(train=34, test=10))
    return MnistSettings(data=data, epochs=2, batch_size=16, lr=0.01, device="cpu")


@pytest.mark.parametrize("nproc", [1, 2])
def test_accumulating_changes_only_the_rounding(small, nproc):
    assert train(replace(small, accumulate=4, nproc=nproc)).losses == pytest.approx(train(small).losses, rel=1e-5)


@pytest.mark.parametrize("engine", Engine)
@pytest.mark.parametrize("dtype", [Dtype.BFLOAT16, Dtype.FLOAT16])
def test_a_16_bit_run_follows_the_float32_one(small, dtype, engine):
    narrow, wide = train(replace(small, dtype=dtype, engine=engine, accumulate=2)).losses, train(small).losses
    assert narrow == pytest.approx(wide, rel=2 * torch.finfo(getattr(torch, dtype)).eps)
    assert narrow != pytest.approx(wide, rel=1e-6)


def test_a_float16_run_resumes_with_its_loss_scale(small, tmp_path):
    # The last batch of an epoch has one sample, whose gradient overflows at the first scale.
    settings = replace(small, dtype=Dtype.FLOAT16, batch_size=11)
    saving = replace(settings, checkpoint=tmp_path / "run", resume=True)
    interrupt(saving, 4)
    assert outcome(train(saving)) == outcome(train(settings))


@pytest.mark.parametrize(("dtype", "nproc"), [(Dtype.BFLOAT16, 1), (Dtype.FLOAT16, 2)])
def test_the_recommender_takes_both_flags(dtype, nproc):
    settings = RecsysSettings(epochs=1, batch_size=8192, device="cpu")
    narrow, wide = train(replace(settings, dtype=dtype, accumulate=3, nproc=nproc)), train(settings)
    assert narrow.losses == pytest.approx(wide.losses, rel=1e-3)
    assert narrow.weight_digests[0] != wide.weight_digests[0]


def test_more_parts_than_samples_are_refused(small):
    with pytest.raises(ValueError, match="--accumulate must be from 1 to --batch-size"):
        replace(small, accumulate=17)
