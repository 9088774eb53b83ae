"""Each example runs as a user would run it, and learns."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.hub import download

pytestmark = pytest.mark.slow
ROOT = Path(__file__).parents[1]


def losses(folder, name, *arguments):
    command = [sys.executable, ROOT / "examples" / name, *arguments]
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    finished = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    assert finished.returncode == 0, finished.stderr[-3000:]
    return map(float, re.search(r"loss: (\S+) before, (\S+) after", finished.stdout).groups())


def test_the_sparse_unet(tmp_path):
    before, after = losses(tmp_path, "sparse_unet.py")
    assert after < before / 4


def test_the_image_model(tmp_path):
    pytest.importorskip("timm")
    before, after = losses(tmp_path, "image_model.py")
    assert after < before / 4


def test_the_lora_fine_tune(tmp_path):
    pytest.importorskip("peft")
    model = download("distilbert/distilgpt2", "tokenizer.json")
    before, after = losses(tmp_path, "lora_with_trainer.py", ROOT / "LICENSE", "--model", model, "--steps", "10")
    assert after < before and (tmp_path / "lora-run/checkpoint-10/flex").is_dir()
