"""Pretrained models, for tests that are skipped when the Hugging Face Hub is out of reach."""

from pathlib import Path

import pytest


def download(repository, *extras):
    hub = pytest.importorskip("huggingface_hub")
    try:
        files = [hub.hf_hub_download(repository, name) for name in ("config.json", "model.safetensors", *extras)]
    except (OSError, hub.errors.EntryNotFoundError) as error:
        pytest.skip(f"{repository} is out of reach on the Hugging Face Hub: {error}")
    return Path(files[0]).parent
