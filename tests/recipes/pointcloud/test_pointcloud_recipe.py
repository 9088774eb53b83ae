import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from tilewright.cli import main
from tilewright.recipes.events import Progress
from tilewright.recipes.launch import train
from tilewright.recipes.pointcloud.data import Split, load_clouds
from tilewright.recipes.pointcloud.model import SparseResNet
from tilewright.recipes.pointcloud.settings import PointCloudSettings
from tilewright.recipes.settings import Engine

CPU = torch.device("cpu")
SIDES = {"rod": (1, 0.05, 0.05), "plate": (1, 1, 0.05), "box": (1, 0.6, 0.6)}


@pytest.fixture
def shapes(tmp_path):
    """21 clouds to train on, so an epoch's last batch has one and rank 1 gets none."""
    generator = np.random.default_rng(0)
    for name, sides in SIDES.items():
        (tmp_path / "clouds" / name).mkdir(parents=True)
        for number in range(8):
            points = generator.random((generator.integers(40, 90), 3)) * sides
            np.save(tmp_path / "clouds" / name / f"{number}.npy", points)
    return PointCloudSettings(data=tmp_path / "clouds", epochs=1, batch_size=10, device="cpu")


def test_a_batch_has_each_clouds_own_sites_whatever_its_units_and_offset():
    corners = np.array([[0, 0, 0], [8, 1, 3], [8, 1.2, 3]])
    clouds = [corners, np.ones((2, 3)), corners / 1000 + [4e5, 5e6, -90]]
    split = Split(clouds, torch.tensor([5, 6, 7]), 5, CPU)
    voxels, labels = split.batch(torch.tensor([2, 1, 0]))
    assert (voxels.clouds, labels.tolist()) == (3, [7, 6, 5])
    expected = [[0, 1, 2, 0], [0, 3, 2, 4], [1, 2, 2, 2], [2, 1, 2, 0], [2, 3, 2, 4]]
    assert sorted(voxels.coords.tolist()) == expected
    far = voxels.features[voxels.coords[:, 3] == 4]
    assert_close(far, torch.tensor([[1, 0.125, 0.375, 1]] * 2), atol=1e-3, rtol=0)
    assert split.batch(torch.zeros(0, dtype=torch.long))[0].coords.shape == (0, 4)


@pytest.mark.slow
def test_the_engines_have_the_same_weights_logits_and_gradients(shapes):
    voxels, labels = load_clouds(replace(shapes, resolution=12), CPU).train.batch(torch.arange(0, 21, 4))
    results, gradients = [], []
    for engine in Engine:
        torch.manual_seed(0)
        model = SparseResNet(engine, 12, 3)
        # The scales that start at zero would hide their blocks.
        for scale in (each for each in model.parameters() if not each.any()):
            torch.nn.init.normal_(scale)
        torch.nn.functional.cross_entropy(logits := model(voxels), labels).backward()
        results.append([logits, model.state_dict()])
        gradients.append([each.grad for each in model.parameters()])
    assert_close(*results, atol=1e-4, rtol=1e-4)
    for ours, theirs in zip(*gradients, strict=True):
        # Rounding may flip a ReLU, which is one of a few thousand terms.
        assert (ours - theirs).norm() < 0.05 * theirs.norm()


@pytest.mark.slow
@pytest.mark.parametrize("engine", Engine)
def test_two_ranks_match_one(shapes, engine):
    alone, pair = train(shapes), train(replace(shapes, engine=engine, nproc=2))
    assert pair.losses == pytest.approx(alone.losses, abs=5e-3)
    assert pair.weight_digests[0] == pair.weight_digests[1]


@pytest.mark.slow
def test_a_resumed_run_ends_as_an_unbroken_one(shapes, tmp_path):
    def stop(event):
        if isinstance(event, Progress):
            raise KeyboardInterrupt

    saving = replace(shapes, checkpoint=tmp_path / "run", checkpoint_every=2)
    with pytest.raises(KeyboardInterrupt):
        train(saving, stop)
    unbroken, resumed = train(shapes), train(replace(saving, resume=True))
    assert resumed.loaded_steps == 2
    assert (resumed.losses, resumed.weight_digests) == (unbroken.losses, unbroken.weight_digests)


def test_the_command_names_a_bad_file(shapes, capfd):
    (shapes.data / "rod" / "3.npy").write_text("x,y,z")
    with pytest.raises(SystemExit) as ending:
        main(["train", "pointcloud", "--data", str(shapes.data)])
    assert ending.value.code == 1 and "3.npy" in capfd.readouterr().err


@pytest.mark.slow
def test_one_epoch_on_the_digits_passes_90_percent(capfd):
    with pytest.raises(SystemExit) as ending:
        main(["train", "pointcloud", "--epochs", "1", "--json"])
    assert not ending.value.code
    result = json.loads(capfd.readouterr().out)
    assert (result["train_samples"], result["test_samples"]) == (4000, 1000)
    assert result["accuracy"] > 0.9
