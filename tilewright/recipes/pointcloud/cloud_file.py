"""Reads the x, y and z of one cloud from a `.npy` or `.bin` file."""

from __future__ import annotations

import io
from pathlib import Path

import numpy as np

from tilewright.recipes.errors import DataError

SUFFIXES = (".npy", ".bin")
KITTI_COLUMNS = 4
_SCANOBJECTNN_COLUMNS = 11
# Bare points, nuScenes, and points with colours or normals.
_OTHER_COLUMNS = (3, 5, 6)
# An array that is wider than this, and than it is long, has a point in each column.
_MOST_FIELDS = 16
# Far beyond any coordinate, and far below what other bytes soon give when they are read as float32.
_LARGEST_IN_BIN = 1e12


class _Unreadable(Exception):
    """Says what follows the file's name in the message."""


def read_cloud(path: Path, bin_columns: int | None = None) -> np.ndarray:
    """(points, 3) in float64. Points that are not finite, as depth cameras give for no return, are left out."""
    try:
        content = path.read_bytes()
        if not content:
            raise _Unreadable("is empty")
        is_npy = path.suffix.lower() == ".npy" or content.startswith(np.lib.format.MAGIC_PREFIX)
        points = _from_npy(content) if is_npy else _from_bin(content, bin_columns)
    except OSError as error:
        raise DataError(f"{path} cannot be read: {error.strerror}") from None
    except _Unreadable as error:
        raise DataError(f"{path} {error}") from None
    points = points[np.isfinite(points).all(1)].astype(np.float64)
    if not len(points):
        raise DataError(f"{path} holds no point with finite x, y and z")
    return points


def _from_npy(content: bytes) -> np.ndarray:
    if content.startswith(b"PK"):
        raise _Unreadable("is a zip archive, as numpy.savez and torch.save write; save one array with numpy.save")
    if not content.startswith(np.lib.format.MAGIC_PREFIX):
        raise _Unreadable("is not in NumPy's format; save it with numpy.save")
    try:
        array = np.lib.format.read_array(io.BytesIO(content), allow_pickle=False)
    # NumPy passes on whatever its parser makes of a damaged header.
    except Exception as error:
        if "allow_pickle" in str(error):
            raise _Unreadable("holds Python objects, which are never unpickled; save an array of numbers") from None
        raise _Unreadable(f"is damaged or cut short: {error}") from None
    return _coordinates(_named_axes(array) if array.dtype.names else array)


def _named_axes(records: np.ndarray) -> np.ndarray:
    """Readers of PLY, PCD and LAS files give records."""
    fields = {name.lower(): name for name in records.dtype.names or ()}
    if not all(axis in fields and records.dtype[fields[axis]].kind in "fiu" for axis in "xyz"):
        raise _Unreadable(f"has the fields {', '.join(fields.values())}, and needs numbers named x, y and z")
    return np.stack([records[fields[axis]].ravel() for axis in "xyz"], 1)


def _coordinates(array: np.ndarray) -> np.ndarray:
    if array.dtype.kind not in "fiu":
        raise _Unreadable(f"holds values of {array.dtype}, not real numbers")
    table = array.squeeze() if array.ndim > 2 else array
    if table.ndim == 2 and table.shape[1] > max(len(table), _MOST_FIELDS) and len(table) <= _MOST_FIELDS:
        table = table.T
    if table.ndim != 2 or table.shape[1] < 3:
        raise _Unreadable(f"holds an array of shape {array.shape}; a cloud has a row of x, y, z, ... for each point")
    return table[:, :3]


def _from_bin(content: bytes, given_columns: int | None) -> np.ndarray:
    if _starts_with_its_count(content, given_columns or _SCANOBJECTNN_COLUMNS):
        content, given_columns = content[4:], given_columns or _SCANOBJECTNN_COLUMNS
    columns = given_columns or KITTI_COLUMNS
    if len(content) % (4 * columns):
        raise _Unreadable(
            f"has {len(content):,} bytes, which are not whole points of {columns} float32 values; "
            "if it is not cut short, give --bin-columns"
        )
    values = np.frombuffer(content, "<f4")
    table = values.reshape(-1, columns)
    points = table[:, :3]
    if (np.abs(points[np.isfinite(points)]) > _LARGEST_IN_BIN).any():
        raise _Unreadable(
            f"does not hold little-endian float32 points of {columns} values; "
            "write it with array.astype('float32').tofile, or as .npy"
        )
    if given_columns is None and (rivals := _rival_widths(values)):
        raise _Unreadable(
            f"may have {' or '.join(map(str, rivals))} values for each point, not KITTI's {KITTI_COLUMNS}; "
            "say how many with --bin-columns"
        )
    return points


def _starts_with_its_count(content: bytes, columns: int) -> bool:
    """ScanObjectNN's files have their number of points, as a float32, before the points."""
    count, rest = divmod(len(content) - 4, 4 * columns)
    return count > 1 and not rest and content[:4] == np.array(count, "<f4").tobytes()


def _rival_widths(values: np.ndarray) -> list[int]:
    """The file does not state its width, and many lengths suit several."""
    widths = [each for each in _OTHER_COLUMNS if len(values) % each == 0]
    # KITTI's fourth value is a reflectance.
    if (values[KITTI_COLUMNS - 1 :: KITTI_COLUMNS] < 0).any():
        return widths
    values = np.nan_to_num(values, posinf=0, neginf=0).astype(np.float64)

    def spread_of_means(width: int) -> float:
        return values.reshape(-1, width).mean(0).var()

    # Columns differ from each other most when they are cut at the right width.
    chance = values.var() * 25 / len(values)
    return [each for each in widths if spread_of_means(each) > spread_of_means(KITTI_COLUMNS) + chance]
