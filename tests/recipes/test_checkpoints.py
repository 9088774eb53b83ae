import os
import shutil
from dataclasses import dataclass, replace

import pytest
import torch

from tests.recipes.idx_files import first_digits, write_folder
from tilewright.checkpoint import CheckpointError, FlexCheckpoint
from tilewright.recipes.catalogue import RECIPES
from tilewright.recipes.errors import TrainingError
from tilewright.recipes.events import Progress, Resumed
from tilewright.recipes.launch import train
from tilewright.recipes.mnist.settings import MemoryFormat, MnistSettings
from tilewright.recipes.recipe import Recipe
from tilewright.recipes.settings import Engine, Settings


@pytest.fixture
def saving(tmp_path):
    """Three epochs of four steps."""
    data = write_folder(tmp_path / "data", first_digits(train=46, test=25))
    options = {"epochs": 3, "batch_size": 15, "lr": 0.01, "device": "cpu", "engine": Engine.TORCH}
    return MnistSettings(data=data, checkpoint=tmp_path / "runs" / "first", **options)


def unbroken(settings):
    return train(replace(settings, checkpoint=None, checkpoint_every=None))


def interrupt(settings, after):
    def listener(event):
        if isinstance(event, Progress) and event.step >= after:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        train(settings, listener)


def outcome(result):
    return result.weight_digests, result.losses, result.metrics


def files(folder):
    return {
        path: (path.stat().st_mtime_ns, path.is_file() and path.read_bytes()) for path in [folder, *folder.rglob("*")]
    }


@pytest.mark.parametrize("memory_format", MemoryFormat)
@pytest.mark.parametrize("engine", Engine)
def test_a_run_that_is_broken_twice_ends_bit_identical(saving, engine, memory_format):
    settings = replace(saving, engine=engine, memory_format=memory_format)
    interrupt(replace(settings, checkpoint_every=3), after=3)
    interrupt(replace(settings, resume=True), after=10)
    resumed = train(replace(settings, resume=True))
    assert outcome(resumed) == outcome(unbroken(settings))
    assert resumed.loaded_steps == 8
    assert resumed.samples_per_second == pytest.approx(46 / resumed.seconds)


@pytest.mark.parametrize(("every", "expected"), [(None, [4, 8, 12]), (5, [5, 10, 12]), (99, [12])])
def test_saves_come_at_each_interval_and_at_the_end(saving, every, expected):
    store, saved = FlexCheckpoint(saving.checkpoint), set()
    train(replace(saving, checkpoint_every=every), lambda _: store.exists() and saved.add(store.extra()["step"]))
    assert sorted(saved) == expected


def test_a_run_moves_between_engines_formats_and_numbers_of_ranks(saving):
    interrupt(saving, after=4)
    on_two = replace(saving, resume=True, nproc=2, engine=Engine.TILEWRIGHT, memory_format=MemoryFormat.CONTIGUOUS)
    moved = train(on_two)
    assert (moved.loaded_steps, moved.ranks) == (4, 2)
    assert moved.losses == pytest.approx(unbroken(saving).losses, abs=1e-4)
    assert train(replace(saving, eval_only=True)).weight_digests * 2 == moved.weight_digests


def test_resuming_nothing_starts_afresh(saving):
    events = []
    assert outcome(train(replace(saving, resume=True), events.append)) == outcome(unbroken(saving))
    assert events[0] == Resumed(0, 12)


@pytest.mark.parametrize("option", ["resume", "eval_only"])
def test_a_finished_run_is_tested_and_not_written_to(saving, option):
    trained, before = train(saving), files(saving.checkpoint)
    tested = train(replace(saving, **{option: True}))
    assert outcome(tested) == outcome(trained)
    assert (tested.samples_per_second, tested.loaded_steps) == (None, 12)
    assert files(saving.checkpoint) == before


def test_eval_only_takes_an_unfinished_run_with_any_settings(saving):
    interrupt(saving, after=4)
    before = files(saving.checkpoint)
    tested = train(replace(saving, eval_only=True, data=None, lr=1.0, seed=5))
    assert (len(tested.losses), tested.test_samples) == (4, 1000)
    assert files(saving.checkpoint) == before


def test_eval_only_needs_a_checkpoint_and_makes_no_folder(saving):
    with pytest.raises(TrainingError, match=r"there is no checkpoint in .*first to evaluate"):
        train(replace(saving, eval_only=True))
    assert not saving.checkpoint.parent.exists()


def test_a_checkpoint_is_not_overwritten_or_continued_differently(saving, tmp_path):
    interrupt(saving, after=4)
    before = files(saving.checkpoint)
    with pytest.raises(TrainingError, match="already holds a checkpoint, at step 4; add --resume"):
        train(saving)
    arrays = first_digits(train=46, test=25)
    arrays[0][45, 0, 0] += 1
    other = write_folder(tmp_path / "other", arrays)
    with pytest.raises(TrainingError) as refusal:
        train(replace(saving, resume=True, data=other, epochs=4, batch_size=16, lr=0.02, seed=1, momentum=0.5))
    assert str(refusal.value).partition(": ")[2].split("; ") == [
        "--epochs was 3 and is now 4",
        "--batch-size was 15 and is now 16",
        "--lr was 0.01 and is now 0.02",
        "--seed was 0 and is now 1",
        "--momentum was 0.9 and is now 0.5",
        "--data gives other training samples than it did",
    ]
    assert files(saving.checkpoint) == before


def test_data_and_checkpoint_may_move(saving, tmp_path):
    interrupt(saving, after=4)
    data, checkpoint = shutil.copytree(saving.data, tmp_path / "a"), shutil.move(saving.checkpoint, tmp_path / "b")
    assert outcome(train(replace(saving, resume=True, data=data, checkpoint=checkpoint))) == outcome(unbroken(saving))


@pytest.mark.parametrize("extra", [None, {"step": 3}])
def test_someone_elses_checkpoint_is_refused(saving, extra):
    FlexCheckpoint(saving.checkpoint).save({"weight": torch.ones(2)}, extra=extra)
    with pytest.raises(TrainingError, match="holds a checkpoint that `tilewright train` did not write"):
        train(replace(saving, resume=True))


def test_a_damaged_checkpoint_is_not_taken_for_none(saving):
    interrupt(saving, after=4)
    largest = max(saving.checkpoint.rglob("*.safetensors"), key=lambda path: path.stat().st_size)
    largest.write_bytes(largest.read_bytes()[:-4] + b"harm")
    with pytest.raises(CheckpointError, match=largest.name):
        train(replace(saving, resume=True))


@pytest.mark.parametrize("name", ["file", "file/below", "read-only", "taken"])
def test_an_unwritable_folder_fails_before_the_first_step(saving, tmp_path, name):
    if name == "read-only" and os.geteuid() == 0:
        pytest.skip("root may write anywhere")
    (tmp_path / "file").write_text("notes")
    (tmp_path / "read-only").mkdir(mode=0o555)
    (tmp_path / "taken").mkdir()
    (tmp_path / "taken" / "manifest.json").write_text("{}")
    events = []
    with pytest.raises((TrainingError, CheckpointError), match=name):
        train(replace(saving, checkpoint=tmp_path / name, checkpoint_every=99), events.append)
    assert (events, (tmp_path / "file").read_text()) == ([], "notes")


def test_a_loss_that_diverged_is_never_saved(saving):
    with pytest.raises(TrainingError, match="at step 2"):
        train(replace(saving, lr=1e30, checkpoint_every=1))
    assert FlexCheckpoint(saving.checkpoint).extra()["step"] == 1


class Points:
    def __init__(self, count):
        self.x = torch.randn(count, 3, generator=torch.Generator().manual_seed(count))

    def __len__(self):
        return len(self.x)

    def batch(self, indices):
        return self.x[indices], self.x[indices].sum(1, keepdim=True)

    def contents(self):
        return [self.x]


class Regression(Recipe):
    """Has what the MNIST recipe lacks: dropout, running statistics, two optimizers and another metric."""

    train, test = Points(24), Points(7)

    def model(self):
        nn = torch.nn
        return nn.Sequential(nn.Linear(3, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.Linear(8, 1))

    def optimizers(self, model):
        return [torch.optim.AdamW(model[:2].parameters(), lr=0.1), torch.optim.Adagrad(model[3].parameters(), lr=0.2)]

    def loss(self, forward, batch):
        return self.observe(forward, batch).sum()

    def observe(self, forward, batch):
        return (forward(batch[0]) - batch[1]).square()

    def metrics(self, observations):
        return {"worst": observations.max().item(), "rows": len(observations)}


@dataclass(frozen=True, kw_only=True)
class RegressionSettings(Settings):
    recipe_name = "regression"


def test_another_recipe_resumes_exactly_too(saving, monkeypatch):
    monkeypatch.setitem(RECIPES, "regression", lambda *_: Regression())
    settings = RegressionSettings(epochs=3, batch_size=6, device="cpu", checkpoint=saving.checkpoint)
    interrupt(replace(settings, checkpoint_every=5), after=5)
    resumed = train(replace(settings, resume=True))
    assert outcome(resumed) == outcome(unbroken(settings))
    assert resumed.metrics["rows"] == 7

    model = Regression().model()
    FlexCheckpoint(settings.checkpoint).load(model)
    assert model[1].num_batches_tracked == 12, "the warm-up leaves no trace"
    with pytest.raises(TrainingError, match="holds a run of regression, not of mnist"):
        train(replace(saving, resume=True))
