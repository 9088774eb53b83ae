import pytest

from tilewright.runtime.launch import checked_mode


@pytest.fixture(autouse=True)
def checked():
    with checked_mode():
        yield
