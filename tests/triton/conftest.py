import pytest

import tilewright as tw


@pytest.fixture
def enabled():
    with tw.triton.enable():
        yield
