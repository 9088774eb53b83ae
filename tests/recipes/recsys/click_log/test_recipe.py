import gzip
import math
from dataclasses import replace

import pytest
import torch

from tests.recipes.recsys.click_log.logs import AVAZU_NAMES, avazu_rows, joined, shop_log
from tests.recipes.recsys.test_recipe import stopped_after_ten_steps
from tilewright.checkpoint import FlexCheckpoint
from tilewright.recipes.errors import TrainingError
from tilewright.recipes.launch import train
from tilewright.recipes.recsys.click_log.recipe import ClickLogRecipe
from tilewright.recipes.recsys.click_log.settings import ClickLogSettings, TableOptimizer
from tilewright.recipes.settings import Dtype, Engine

TINY = {"dim": 8, "bottom_mlp": "8", "top_mlp": "16", "device": "cpu", "lr": 0.02, "table_lr": 0.1}


@pytest.fixture
def small(tmp_path):
    """721 rows to train on, in five windows. An epoch's last batch has one row, so rank 1 gets none."""
    (tmp_path / "shop.csv").write_text(shop_log(801))
    return ClickLogSettings(data=tmp_path / "shop.csv", batch_size=40, shuffle_buffer=150, **TINY)


@pytest.mark.parametrize("optimizer", TableOptimizer)
def test_the_engines_agree_and_learn_a_pair_of_ids(small, optimizer):
    settings = replace(small, optimizer=optimizer)
    ours, theirs = train(settings), train(replace(settings, engine=Engine.TORCH))
    assert (ours.train_samples, ours.test_samples) == (721, 80)
    assert ours.losses == pytest.approx(theirs.losses, abs=1e-4)
    assert ours.metrics == pytest.approx(theirs.metrics, abs=1e-3)
    assert ours.metrics["auc"] > 0.85 and ours.metrics["log_loss"] < 0.5


def test_l1_makes_elements_zero_on_both_engines(small, tmp_path):
    settings = replace(small, optimizer=TableOptimizer.FTRL, l1=1e-3)
    ours = train(replace(settings, checkpoint=tmp_path / "run"))
    assert ours.losses == pytest.approx(train(replace(settings, engine=Engine.TORCH)).losses, abs=1e-4)
    model = ClickLogRecipe(settings, torch.device("cpu")).model()
    FlexCheckpoint(tmp_path / "run").load(model)
    _, rows = model.tables["visitor"].export()
    assert (rows == 0).float().mean() > 0.5


def test_the_model_is_a_dlrm_and_its_tables_are_named_after_their_columns(small):
    recipe = ClickLogRecipe(small, torch.device("cpu"))
    model, (amounts, keys, _) = recipe.model(), recipe.train.batch(torch.arange(5))
    assert list(model.tables) == ["column_1", "colour", "visitor"]
    vectors = [model.bottom(amounts), *(table(keys[:, n]) for n, table in enumerate(model.tables.values()))]
    products = [(vectors[i] * vectors[j]).sum(1, keepdim=True) for i in range(4) for j in range(i)]
    torch.testing.assert_close(model(amounts, keys), model.top(torch.cat([vectors[0], *products], 1))[:, 0])
    metrics = recipe.metrics(torch.tensor([[0.0, 0], [math.log(3), 1]]))
    assert metrics == pytest.approx({"auc": 1, "log_loss": (math.log(2) + math.log(4 / 3)) / 2})


def test_a_log_without_dense_columns_trains(tmp_path):
    (tmp_path / "train.gz").write_bytes(gzip.compress(joined([AVAZU_NAMES, *avazu_rows(800)]).encode()))
    assert train(ClickLogSettings(data=tmp_path / "train.gz", batch_size=40, **TINY)).metrics["auc"] > 0.8


@pytest.mark.parametrize(
    ("engine", "optimizer"),
    [(Engine.TILEWRIGHT, TableOptimizer.ROWWISE_ADAGRAD), *((Engine.TORCH, each) for each in TableOptimizer)],
)
def test_a_resumed_run_ends_as_an_unbroken_one(small, tmp_path, engine, optimizer):
    settings = replace(small, epochs=2, engine=engine, optimizer=optimizer)
    unbroken = train(settings)
    resumed = train(stopped_after_ten_steps(replace(settings, checkpoint=tmp_path / "run", checkpoint_every=5)))
    assert resumed.loaded_steps == 10
    assert (resumed.losses, resumed.weight_digests) == (unbroken.losses, unbroken.weight_digests)


def test_a_run_resumes_only_on_the_same_rows_in_the_same_order(small, tmp_path):
    resuming = stopped_after_ten_steps(replace(small, checkpoint=tmp_path / "run", checkpoint_every=5))
    with pytest.raises(TrainingError, match="--shuffle-buffer was 150 and is now 400"):
        train(replace(resuming, shuffle_buffer=400))
    small.data.write_text(small.data.read_text().replace("kind 3", "kind 4", 1))
    with pytest.raises(TrainingError, match="--data gives other training samples"):
        train(resuming)


@pytest.mark.parametrize("engine", Engine)
def test_two_ranks_match_one_and_continue_its_checkpoint(small, engine, tmp_path):
    settings = replace(small, engine=engine)
    alone = train(settings)
    resumed = stopped_after_ten_steps(replace(settings, checkpoint=tmp_path / "run", checkpoint_every=2))
    pair = train(replace(resumed, nproc=2))
    assert pair.loaded_steps == 10 and pair.losses == pytest.approx(alone.losses, abs=1e-4)
    assert pair.metrics == pytest.approx(alone.metrics, abs=1e-3)
    tested = train(replace(settings, checkpoint=tmp_path / "run", eval_only=True))
    assert tested.weight_digests * 2 == pair.weight_digests


@pytest.mark.parametrize("engine", Engine)
def test_it_trains_in_16_bits_and_in_parts(small, engine):
    assert train(replace(small, engine=engine, dtype=Dtype.BFLOAT16, accumulate=2)).metrics["auc"] > 0.85


@pytest.mark.slow
def test_a_compiled_run_equals_an_eager_one(small):
    assert train(replace(small, compile=True)).losses == pytest.approx(train(small).losses, abs=1e-4)
