import os
from collections.abc import Iterator
from pathlib import Path

import pytest

from tilewright.kernels.tiling.choice import reload_tuned_tiles

# Tests, and the processes that they start, must neither use nor change the tiles that the user has tuned.
os.environ["TILEWRIGHT_TILES"] = "off"
# We test our operators among Inductor's, and not its vector code, whose probes and headers double its compile time.
os.environ.setdefault("TORCHINDUCTOR_VEC_ISA_OK", "0")


@pytest.fixture
def tiles_file(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> Iterator[Path]:
    """Where tuned tiles are stored during the test. It does not exist yet."""
    path = tmp_path / "tuned" / "tiles.json"
    monkeypatch.setenv("TILEWRIGHT_TILES", str(path))
    reload_tuned_tiles()
    yield path
    reload_tuned_tiles()
