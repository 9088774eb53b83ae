"""The vertices in an OFF or a PLY file, read by trimesh."""

from __future__ import annotations

import io
import re
from pathlib import Path

import numpy as np

from tilewright.recipes.errors import DataError
from tilewright.recipes.text import read_lines

MESH_SUFFIXES = (".off", ".ply")
# trimesh does not compare what it finds in a text file with the header, and would take a face for a lost vertex.
_OFF_COUNTS = re.compile(r"OFF\s*(\d+)\s+(\d+)")
_PLY_COUNT = rb"element\s+%b\s+(\d+)"


def read_vertices(path: Path) -> np.ndarray:
    """The text of a `ValueError` follows the file's name in a message."""
    try:
        from trimesh.exchange.off import load_off
        from trimesh.exchange.ply import load_ply
    except ImportError:
        raise ValueError("needs trimesh to be read; run: pip install 'tilewright[meshes]'") from None
    try:
        if path.suffix.lower() == ".off":
            text = re.sub("#.*", "", "".join(read_lines(path)))
            if not (counts := _OFF_COUNTS.search(text)):
                raise DataError("it does not start with OFF and the numbers of vertices and faces")
            mesh, promised = load_off(io.StringIO(text)), counts.groups()
        else:
            content = path.read_bytes()
            header = content.partition(b"end_header")[0]
            mesh = load_ply(io.BytesIO(content), fix_texture=False, skip_materials=True)
            promised = tuple((re.findall(_PLY_COUNT % name, header) or [0])[0] for name in (b"vertex", b"face"))
    # trimesh passes on whatever NumPy makes of a damaged file.
    except Exception as error:
        raise ValueError(f"is damaged, cut short or not in the {path.suffix[1:].upper()} format: {error}") from None
    for name, count in zip(("vertices", "faces"), map(int, promised), strict=True):
        if (found := 0 if mesh.get(name) is None else len(mesh[name])) < count:
            raise ValueError(f"is cut short: its header promises {count:,} {name}, and it has {found:,}")
    return np.asarray(mesh.get("vertices", ()), np.float64).reshape(-1, 3)
