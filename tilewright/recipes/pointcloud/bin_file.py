"""Points in a `.bin` file: bare float32 values, which do not say how many belong to each point."""

from __future__ import annotations

import math
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from tilewright.recipes.errors import DataError

KITTI_COLUMNS = 4
_SCANOBJECTNN_COLUMNS = 11
# Points alone or with colours, normals and times; nuScenes has 5.
_OTHER_COLUMNS = (3, 5, 6, 7, 9, 10, 11)
_MULTIPLES_OF_KITTI = (8, 12, 16)
# Far beyond any coordinate, and far below what other bytes soon give when they are read as float32.
_LARGEST_COORDINATE = 1e12
# Fewer points than this show nothing of their columns.
FEWEST_TELLING_POINTS = 16
# Fewer sizes than this may all hold an even number of points by chance.
_FEWEST_TELLING_SIZES = 8


def read_bin(content: bytes, given_columns: int | None) -> np.ndarray:
    """A row for each point. The text of a `ValueError` follows the file's name in a message."""
    if _starts_with_its_count(content, given_columns or _SCANOBJECTNN_COLUMNS):
        content, given_columns = content[4:], given_columns or _SCANOBJECTNN_COLUMNS
    columns = given_columns or KITTI_COLUMNS
    if len(content) % (4 * columns):
        raise ValueError(f"has {len(content):,} bytes, which are not whole points of {columns} float32 values")
    table = np.frombuffer(content, "<f4").reshape(-1, columns)
    points = table[:, :3]
    if (np.abs(points[np.isfinite(points)]) > _LARGEST_COORDINATE).any():
        raise ValueError(f"does not hold little-endian float32 points of {columns} values")
    if given_columns is None and (rivals := _rival_widths(table)):
        raise ValueError(f"may have {' or '.join(map(str, rivals))} values for each point, not KITTI's {columns}")
    return table


def shared_width(paths: Iterable[Path]) -> int | None:
    """KITTI's, if it is the only width that suits the sizes of all the `.bin` files."""
    sizes = {path.stat().st_size for path in paths if path.suffix.lower() == ".bin" and path.is_file()}
    width, rest = divmod(math.gcd(*sizes), 4)
    if len(sizes) >= _FEWEST_TELLING_SIZES and width in _MULTIPLES_OF_KITTI and not rest:
        raise DataError(
            f"the sizes of the .bin files suit {width} values for each point better than KITTI's {KITTI_COLUMNS}; "
            "say how many a point has with --bin-columns"
        )
    return KITTI_COLUMNS if (width, rest) == (KITTI_COLUMNS, 0) else None


def _starts_with_its_count(content: bytes, columns: int) -> bool:
    """ScanObjectNN's files have their number of points, as a float32, before the points."""
    count, rest = divmod(len(content) - 4, 4 * columns)
    return count > 1 and not rest and content[:4] == np.array(count, "<f4").tobytes()


def _rival_widths(table: np.ndarray) -> list[int]:
    """The other widths that suit the size of `table`, which is cut into fours, and that its values do not rule out."""
    others = [each for each in _OTHER_COLUMNS if table.size % each == 0]
    # Cut into fours, points of 8, 12 or 16 values have their x, y and z in every second, third or fourth row only.
    for step in (each // KITTI_COLUMNS for each in _MULTIPLES_OF_KITTI):
        # Every file of a folder must pass, so chance is given less room here.
        is_telling = len(table) >= 2 * step * FEWEST_TELLING_POINTS
        if is_telling and len(table) % step == 0 and any(map(_differ, table[::step].T, table[1::step].T)):
            return sorted([*others, KITTI_COLUMNS * step])
    # And points of any other width put the same mix of their columns in the second place as in the fourth.
    return [] if _differ(table[:, 1], table[:, 3]) else others


def _differ(first: np.ndarray, second: np.ndarray) -> bool:
    """Whether much of one lies outside the range of the other."""
    first, second = first[np.isfinite(first)], second[np.isfinite(second)]
    if min(len(first), len(second)) < FEWEST_TELLING_POINTS:
        return False
    return any(((a < b.min()) | (a > b.max())).mean() > 0.45 for a, b in ((first, second), (second, first)))
