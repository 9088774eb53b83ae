import dataclasses
import re

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from tests.recipes.idx_files import first_digits, write_folder
from tilewright.recipes.errors import DeviceError, TrainingError
from tilewright.recipes.launch import train
from tilewright.recipes.mnist.data import load_dataset
from tilewright.recipes.mnist.model import TORCH_MEMORY_FORMATS, MnistCnn
from tilewright.recipes.mnist.recipe import MnistRecipe
from tilewright.recipes.mnist.settings import MemoryFormat, MnistSettings
from tilewright.recipes.settings import Engine
from tilewright.recipes.trainer import Trainer

# Matched against the names of ATen operators.
ARITHMETIC = re.compile(r"mm|matmul|linear|conv(?!ert)|relu|threshold|clamp|softmax|nll_loss|cross_entropy")


@pytest.fixture(autouse=True)
def no_tf32():
    convolution = torch.backends.cudnn.conv
    before, convolution.fp32_precision = convolution.fp32_precision, "ieee"
    yield
    convolution.fp32_precision = before


@pytest.fixture
def small(tmp_path):
    return MnistSettings(data=write_folder(tmp_path, first_digits(train=40, test=10)), epochs=2, batch_size=16, lr=0.01)


def test_the_default_run_passes_92_percent_and_starts_like_torch():
    ours, theirs = train(MnistSettings()), train(MnistSettings(engine=Engine.TORCH))
    assert ours.losses[:20] == pytest.approx(theirs.losses[:20], abs=1e-3)
    assert ours.metrics["accuracy"] > 0.92
    assert theirs.metrics["accuracy"] > 0.93


@pytest.mark.parametrize("memory_format", MemoryFormat)
@pytest.mark.parametrize("engine", Engine)
def test_a_run_equals_a_plain_pytorch_loop(small, engine, memory_format):
    result = train(dataclasses.replace(small, engine=engine, memory_format=memory_format, seed=3))

    dataset = load_dataset(small.data)
    torch.manual_seed(3)
    nn = torch.nn
    model = nn.Sequential(
        nn.Conv2d(1, 16, 3), nn.ReLU(), nn.Conv2d(16, 32, 3), nn.ReLU(), nn.Flatten(), nn.Linear(18432, 10)
    )
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, start_factor=1, end_factor=0, total_iters=6)
    shuffler = torch.Generator().manual_seed(3)
    losses = []
    for batch in [each for _ in range(2) for each in torch.randperm(40, generator=shuffler).split(16)]:
        optimizer.zero_grad()
        loss = F.cross_entropy(model(dataset.train.images[batch] / 255), dataset.train.labels[batch])
        loss.backward()
        optimizer.step()
        schedule.step()
        losses.append(loss.item())
    correct = model(dataset.test.images / 255).argmax(1) == dataset.test.labels

    assert result.losses == pytest.approx(losses, abs=1e-4)
    assert result.metrics["accuracy"] == correct.sum().item() / 10
    assert result.samples_per_second == pytest.approx(80 / result.seconds)


@pytest.mark.parametrize("memory_format", MemoryFormat)
@pytest.mark.parametrize("engine", Engine)
def test_feature_maps_have_the_memory_format_asked_for(device, engine, memory_format):
    model = MnistCnn(engine, memory_format).to(device)
    first = model.conv1(load_dataset().train.batch(torch.arange(2))[0].to(device))
    for features in (first, model.conv2(first)):
        assert features.is_contiguous(memory_format=TORCH_MEMORY_FORMATS[memory_format])


def operators_in_a_step(engine, device, **options):
    recipe = MnistRecipe(MnistSettings(engine=engine), device)
    trainer = Trainer(recipe, recipe.model(), **options)
    batch = recipe.train.batch(torch.arange(64))
    trainer.warm_up([[batch]])
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        trainer.step([batch], batch_size=64)
    return {event.name for event in profile.events()}


def aten_arithmetic(operators):
    return {name for name in operators if name.startswith("aten::") and ARITHMETIC.search(name)}


@pytest.mark.parametrize("compile", [False, True], ids=["eager", "compiled"])
def test_a_step_of_tilewright_does_no_arithmetic_in_aten(device, compile):
    operators = operators_in_a_step(Engine.TILEWRIGHT, device, compiled=compile)
    assert aten_arithmetic(operators) == set()
    assert any(name.startswith("tilewright::") for name in operators)


def test_the_profile_would_show_aten_arithmetic(device):
    found = aten_arithmetic(operators_in_a_step(Engine.TORCH, device))
    assert {"aten::addmm", "aten::mm", "aten::convolution_backward", "aten::relu_", "aten::nll_loss"} <= found


def test_a_compiled_run_of_tilewright_equals_an_eager_one(small):
    torch.compiler.reset()
    torch._dynamo.utils.counters.clear()
    compiled = train(dataclasses.replace(small, compile=True))
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] == 2, "one for each batch size"
    assert compiled.losses == pytest.approx(train(small).losses, abs=1e-4)


@pytest.mark.parametrize("engine", Engine)
def test_the_model_fits_other_image_sizes_and_more_classes(tmp_path, engine):
    labels = np.array([0, 25, 11], np.uint8)
    images = np.zeros((3, 5, 9), np.uint8)
    images[[0, 1, 2], 2, [1, 4, 7]] = 255
    folder = write_folder(tmp_path, [images, labels] * 2)
    assert train(MnistSettings(data=folder, engine=engine, epochs=100, batch_size=10**30)).metrics["accuracy"] == 1


def test_progress_is_reported_up_to_the_last_step(small):
    reports = []
    result = train(dataclasses.replace(small, engine=Engine.TORCH, epochs=4), reports.append)
    assert [(each.step, each.steps, each.epoch) for each in reports] == [(10, 12, 4), (12, 12, 4)]
    assert reports[-1].loss == pytest.approx(sum(result.losses[10:]) / 2)


@pytest.mark.parametrize("engine", Engine)
def test_a_run_that_diverges_says_so(small, engine):
    with pytest.raises(TrainingError, match=r"the loss became (nan|inf) at step 2; try an --lr below 1e\+30"):
        train(dataclasses.replace(small, engine=engine, lr=1e30))


@pytest.mark.parametrize("name", ["tpu", "meta", "cuda:x", "cuda:999", ""])
def test_an_unknown_or_absent_device_is_named(name):
    with pytest.raises(DeviceError, match=repr(name)):
        train(MnistSettings(device=name))
