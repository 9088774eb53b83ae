import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = {str(page.relative_to(ROOT)): page for page in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]}


@pytest.mark.parametrize("page", ["README.md", "docs/operators.md", "docs/embeddings.md", "docs/converting.md"])
def test_the_example_computes_gradients(page):
    names = {}
    exec(re.search(r"```python\n(.*?)```", PAGES[page].read_text(), re.DOTALL)[1], names)
    trained = names["model"][-1].weight if "model" in names else names["x"]
    assert trained.grad.abs().sum() > 0


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    prose = re.sub(r"`[^`]*`", "", PAGES[page].read_text())
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", prose)
    assert [target for target in targets if not (PAGES[page].parent / target).exists()] == []


def test_the_mixed_precision_example_runs():
    names = {}
    exec(re.search(r"```python\n(.*?)```", PAGES["docs/mixed-precision.md"].read_text(), re.DOTALL)[1], names)
    assert names["model"].weight.grad.dtype == names["torch"].float32


def test_the_checkpoint_examples_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec("".join(re.findall(r"```python\n(.*?)```", PAGES["docs/checkpoints.md"].read_text(), re.DOTALL)), {})
    assert (tmp_path / "exported" / "model.safetensors").exists()
