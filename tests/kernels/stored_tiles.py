"""What the tests of tuning share."""

import json

import torch

import tilewright as tw
from tilewright.kernels.tiling.choice import reload_tuned_tiles
from tilewright.runtime.launch import observing
from tilewright.runtime.targets import device_target

CPU = torch.device("cpu")
# A softmax of this shape has the default tile of 16 rows by 64 columns.
SHAPE = (100, 60)
DEFAULT = (16, 64)
PROBLEM = {"length": 64, "count": 128, "interleaved": False, "is_double": False}


def entry(rows=4, columns=32, **changes):
    identity = {"hardware": device_target(CPU).hardware, "choice": "softmax_tile", "problem": PROBLEM}
    return identity | {"tile": {"rows": rows, "columns": columns}} | changes


def document(*entries):
    return json.dumps({"version": 1, "winners": entries})


def write(path, content):
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    reload_tuned_tiles()


def stored(path):
    return json.loads(path.read_text())["winners"]


def launches_of(call, *, execute=True):
    """The keywords of each launch."""
    seen = []
    with observing(lambda kernel, grid, args, keywords: seen.append(keywords), execute=execute):
        call()
    return seen


def softmax_tile_launched(shape=SHAPE):
    x = torch.randn(shape)
    (keywords,) = launches_of(lambda: torch.testing.assert_close(tw.ops.softmax(x, 1), x.softmax(1)))
    return keywords["BLOCK_ROWS"], keywords["BLOCK_COLUMNS"]


class TileStopwatch:
    """Measures nothing: a call costs what `cost(rows, columns)` says of the tile of its first launch."""

    def __init__(self, cost):
        self.cost = cost
        self.tiles = []

    def __call__(self, call, repeats):
        keywords = launches_of(call, execute=False)[0]
        self.tiles.append((keywords["BLOCK_ROWS"], keywords["BLOCK_COLUMNS"]))
        return self.cost(*self.tiles[-1])


def fewer_rows_are_faster(rows, columns):
    """Down to 4 of them, at 64 columns."""
    return {(16, 64): 1.0, (8, 64): 0.8, (4, 64): 0.5}.get((rows, columns), 1.5)
