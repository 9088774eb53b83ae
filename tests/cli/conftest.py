from typing import NamedTuple

import pytest

from tilewright.cli import main


class Outcome(NamedTuple):
    status: int
    out: str
    err: str


@pytest.fixture
def tilewright(capfd):
    """Runs the command in this process."""

    def run(*arguments):
        with pytest.raises(SystemExit) as ending:
            main([str(each) for each in arguments])
        return Outcome(ending.value.code, *capfd.readouterr())

    return run
