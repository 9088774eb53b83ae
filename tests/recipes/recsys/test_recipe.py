import json
import random
from dataclasses import replace

import pytest
import torch

from tilewright.cli import main
from tilewright.recipes.errors import DataError, TrainingError
from tilewright.recipes.events import Progress
from tilewright.recipes.launch import train
from tilewright.recipes.recsys.data import load_split
from tilewright.recipes.recsys.recipe import auc
from tilewright.recipes.recsys.settings import RecsysSettings
from tilewright.recipes.settings import Engine

CPU = torch.device("cpu")


@pytest.fixture
def small(tmp_path):
    """241 samples to train on, so an epoch's last batch has one and rank 1 gets none. Some test users are new."""
    choose = random.Random(0)
    pairs = [(choose.randrange(90), choose.randrange(12)) for _ in range(301)]
    path = tmp_path / "ratings.csv"
    path.write_text("".join(f"u{user},i{item},{min(5, item // 3 + choose.randint(1, 3))}\n" for user, item in pairs))
    return RecsysSettings(data=path, epochs=3, batch_size=40, dim=4, device="cpu")


def stopped_after_ten_steps(settings):
    def stop(event):
        if isinstance(event, Progress) and event.step >= 10:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        train(settings, stop)
    return replace(settings, resume=True)


def test_auc_counts_pairs_and_halves_ties():
    scores, labels = torch.randint(6, (200,)).float(), torch.rand(200) < 0.3
    margins = scores[labels, None] - scores[~labels]
    assert auc(scores, labels) == pytest.approx(float(((margins > 0) + (margins == 0) / 2).double().mean()))
    assert auc(torch.zeros(200), labels) == 0.5


def test_the_engines_start_from_the_same_rows_and_agree(small):
    ours, theirs = train(small), train(replace(small, engine=Engine.TORCH))
    assert (ours.train_samples, ours.test_samples) == (241, 60)
    assert ours.losses == pytest.approx(theirs.losses, abs=1e-5)
    assert ours.metrics["auc"] == pytest.approx(theirs.metrics["auc"], abs=0.005) and ours.metrics["auc"] > 0.75


@pytest.mark.parametrize("engine", Engine)
def test_two_ranks_match_one_and_continue_its_checkpoint(small, engine, tmp_path):
    settings = replace(small, engine=engine)
    alone = train(settings)
    resumed = stopped_after_ten_steps(replace(settings, checkpoint=tmp_path / "run", checkpoint_every=2))
    pair = train(replace(resumed, nproc=2))
    assert pair.loaded_steps == 10 and pair.losses == pytest.approx(alone.losses, abs=1e-5)
    assert pair.metrics == pytest.approx(alone.metrics, abs=0.005)
    tested = train(replace(settings, checkpoint=tmp_path / "run", eval_only=True))
    assert tested.metrics == pair.metrics and tested.weight_digests * 2 == pair.weight_digests


def test_a_resumed_run_ends_as_an_unbroken_one(small, tmp_path):
    unbroken = train(small)
    resumed = train(stopped_after_ten_steps(replace(small, checkpoint=tmp_path / "run", checkpoint_every=5)))
    assert (resumed.losses, resumed.weight_digests) == (unbroken.losses, unbroken.weight_digests)
    with pytest.raises(TrainingError, match=r"cannot test.*--seed was 0 and is now 1"):
        train(replace(small, checkpoint=tmp_path / "run", eval_only=True, seed=1))


def test_labels_come_from_clicks_or_a_threshold(small):
    def positives(**changes):
        return sum(int(part.labels.sum()) for part in load_split(replace(small, **changes), CPU)[:2])

    ratings = [int(line[-1]) for line in small.data.read_text().split()]
    assert [positives(), positives(threshold=2.5)] == [sum(each >= least for each in ratings) for least in (4, 3)]
    with pytest.raises(DataError, match=r"no sample is rated at least 6.*from 1 to 5.*--threshold"):
        positives(threshold=6)
    small.data.write_text("".join(f"{each},{each},{int(each < 30)}\n" for each in range(70)))
    assert positives() == 30
    small.data.write_text("a,b,1\nc,d,0\n")
    with pytest.raises(DataError, match="AUC needs a positive and a negative"):
        positives()


def test_the_command_labels_generated_data(capfd):
    outputs = []
    for flags in ([], ["--json"]):
        with pytest.raises(SystemExit) as ending:
            main(["train", "recsys", "--epochs", "2", "--batch-size", "8192", "--dim", "4", *flags])
        assert not ending.value.code
        outputs.append(capfd.readouterr().out)
    result = json.loads(outputs[1])
    assert "generated" in outputs[0] and "generated" in result["data_description"]
    assert f"{result['auc']:.4f}" in outputs[0] and result["auc"] > 0.6
