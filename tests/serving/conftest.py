import pytest

import tilewright as tw
from tilewright.serving.registry import SMALLEST


@pytest.fixture(autouse=True)
def disabled_afterwards():
    yield
    tw.disable()


@pytest.fixture
def every_size(monkeypatch):
    for kind in SMALLEST:
        monkeypatch.setitem(SMALLEST, kind, 0)
