"""Reads the x, y and z of one cloud from a file."""

from __future__ import annotations

import io
from pathlib import Path
from typing import NamedTuple

import numpy as np

from tilewright.recipes.errors import DataError
from tilewright.recipes.pointcloud.bin_file import read_bin
from tilewright.recipes.pointcloud.mesh_file import MESH_SUFFIXES, read_vertices

SUFFIXES = (".npy", ".bin", *MESH_SUFFIXES)
# An array that is wider than this, and than it is long, has a point in each column.
_MOST_FIELDS = 16


class Cloud(NamedTuple):
    """`points` is (points, 3) in float64, and `columns` says in words where the file had them.

    Points that are not finite, as depth cameras give for no return, are `left_out`.
    """

    points: np.ndarray
    columns: str
    left_out: int


def read_cloud(path: Path, bin_columns: int | None = None) -> Cloud:
    try:
        points, columns = _read_points(path, bin_columns)
    except OSError as error:
        raise DataError(f"{path} cannot be read: {error.strerror}") from None
    except ValueError as error:
        raise DataError(f"{path} {error}") from None
    finite = points[np.isfinite(points).all(1)].astype(np.float64)
    if not len(finite):
        raise DataError(f"{path} holds no point with finite x, y and z")
    return Cloud(finite, columns, len(points) - len(finite))


def _read_points(path: Path, bin_columns: int | None) -> tuple[np.ndarray, str]:
    """The text of a `ValueError` follows the file's name in the message."""
    if not path.stat().st_size:
        raise ValueError("is empty")
    if path.suffix.lower() in MESH_SUFFIXES:
        return read_vertices(path), "the vertices"
    content = path.read_bytes()
    if path.suffix.lower() == ".npy" or content.startswith(np.lib.format.MAGIC_PREFIX):
        return _from_npy(content)
    try:
        table = read_bin(content, bin_columns)
    except ValueError as error:
        raise ValueError(
            f"{error}; say how many values a point has with --bin-columns, "
            "or write the file again with array.astype('float32').tofile or as .npy"
        ) from None
    return table[:, :3], f"the first 3 of {table.shape[1]} columns"


def _from_npy(content: bytes) -> tuple[np.ndarray, str]:
    if content.startswith(b"PK"):
        raise ValueError("is a zip archive, as numpy.savez and torch.save write; save one array with numpy.save")
    if not content.startswith(np.lib.format.MAGIC_PREFIX):
        raise ValueError("is not in NumPy's format; save it with numpy.save")
    try:
        array = np.lib.format.read_array(io.BytesIO(content), allow_pickle=False)
    # NumPy passes on whatever its parser makes of a damaged header.
    except Exception as error:
        if "allow_pickle" in str(error):
            raise ValueError("holds Python objects, which are never unpickled; save an array of numbers") from None
        raise ValueError(f"is damaged or cut short: {error}") from None
    return (_named_axes(array), "the fields of those names") if array.dtype.names else _coordinates(array)


def _named_axes(records: np.ndarray) -> np.ndarray:
    """Readers of PLY, PCD and LAS files give records."""
    fields = {name.lower(): name for name in records.dtype.names or ()}
    if not all(axis in fields and records.dtype[fields[axis]].kind in "fiu" for axis in "xyz"):
        raise ValueError(f"has the fields {', '.join(fields.values())}, and needs numbers named x, y and z")
    return np.stack([records[fields[axis]].ravel() for axis in "xyz"], 1)


def _coordinates(array: np.ndarray) -> tuple[np.ndarray, str]:
    if array.dtype.kind not in "fiu":
        raise ValueError(f"holds values of {array.dtype}, not real numbers")
    table = array.squeeze() if array.ndim > 2 else array
    is_transposed = table.ndim == 2 and table.shape[1] > _MOST_FIELDS >= len(table)
    table = table.T if is_transposed else table
    if table.ndim != 2 or table.shape[1] < 3:
        raise ValueError(f"holds an array of shape {array.shape}; a cloud has a row of x, y, z, ... for each point")
    return table[:, :3], f"the first 3 of {table.shape[1]} {'rows' if is_transposed else 'columns'}"
