"""Finds the four IDX files of an MNIST-format folder, or its CSV files, however they were spelled and unpacked."""

from __future__ import annotations

import re
from pathlib import Path
from typing import NamedTuple

from tilewright.recipes.errors import DataError

SHIPPED_DIGITS = Path(__file__).parents[1] / "digits"
# Kaggle's copy puts each file in a folder of its own, and torchvision uses MNIST/raw.
MAX_DEPTH = 2
FILE_NAME = re.compile(
    r"(?P<prefix>[^.].*[-_.])?(?P<split>train|t10k|test)[-_.](?P<content>images|labels)"
    r"([-_.]idx\d?)?([-_.]ubyte)?(\.gz|\.gzip)*",
    re.IGNORECASE,
)
CSV_NAME = re.compile(r"[^.].*\.(csv|tsv)(\.(gz|bz2|xz|zst))?", re.IGNORECASE)
USUAL_NAMES = {
    ("train", "images"): "train-images-idx3-ubyte",
    ("train", "labels"): "train-labels-idx1-ubyte",
    ("test", "images"): "t10k-images-idx3-ubyte",
    ("test", "labels"): "t10k-labels-idx1-ubyte",
}


class DataFiles(NamedTuple):
    train_images: Path
    train_labels: Path
    test_images: Path
    test_labels: Path


class CsvFiles(NamedTuple):
    train_images: Path
    test_images: Path | None


class _Candidate(NamedTuple):
    path: Path
    role: tuple[str, str]
    # The folder and name prefix, which tell one data set from another.
    source: tuple[Path, str]


def find_data_files(folder: Path) -> DataFiles | CsvFiles:
    """`folder` may also be one CSV file."""
    try:
        if not folder.exists():
            raise DataError(f"{folder} does not exist")
        if not folder.is_dir():
            if FILE_NAME.fullmatch(folder.name):
                raise DataError(f"{folder} is not a folder; name the one that holds all four IDX files")
            return CsvFiles(folder, None)
        candidates = _nearest_candidates(folder)
    except OSError as error:
        raise DataError(f"{folder} cannot be read: {error.strerror}") from None
    by_role = {role: [each for each in candidates if each.role == role] for role in USUAL_NAMES}
    if missing := [USUAL_NAMES[role] for role, found in by_role.items() if not found]:
        if not candidates and (tables := _nearest_tables(folder)):
            return _csv_files(folder, tables)
        raise DataError(f"{folder} lacks {', '.join(missing)} (gzipped or not){'' if candidates else ', or CSV files'}")
    _require_one_source(folder, candidates)
    return DataFiles(*(min((each.path for each in found), key=_preference) for found in by_role.values()))


def _nearest_candidates(folder: Path) -> list[_Candidate]:
    """Goes a level deeper only while a file is missing."""
    candidates: list[_Candidate] = []
    for depth in range(MAX_DEPTH + 1):
        found = {each.role for each in candidates}
        level = map(_as_candidate, sorted(folder.glob("*/" * depth + "*")))
        candidates += [each for each in level if each and each.role not in found]
        if {each.role for each in candidates} == USUAL_NAMES.keys():
            break
    return candidates


def _nearest_tables(folder: Path) -> list[Path]:
    for depth in range(MAX_DEPTH + 1):
        level = sorted(folder.glob("*/" * depth + "*"))
        if tables := [each for each in level if CSV_NAME.fullmatch(each.name) and not each.is_dir()]:
            return [each for each in tables if each.with_suffix("") not in tables]
    return []


def _csv_files(folder: Path, tables: list[Path]) -> CsvFiles:
    names = {each: str(each.relative_to(folder)) for each in tables}
    train, test = ([each for each in tables if re.search(word, names[each], re.I)] for word in ("train", "test|t10k"))
    if len(tables) == 1:
        return CsvFiles(tables[0], None)
    if len(train) != 1 or len(test) > 1 or train == test:
        raise DataError(
            f"{folder} holds {', '.join(names.values())}; give --data one CSV file, "
            "or a folder that has one with `train` in its name and one with `test`"
        )
    return CsvFiles(train[0], test[0] if test else None)


def _as_candidate(path: Path) -> _Candidate | None:
    match = FILE_NAME.fullmatch(path.name)
    if not match or path.is_dir():
        return None
    split = "train" if match["split"].lower() == "train" else "test"
    is_wrapped = FILE_NAME.fullmatch(path.parent.name) or path.parent.name.lower() in ("train", "test")
    home = path.parent.parent if is_wrapped else path.parent
    return _Candidate(path, (split, match["content"].lower()), (home, (match["prefix"] or "").lower()))


def _require_one_source(folder: Path, candidates: list[_Candidate]) -> None:
    first = candidates[0]
    for other in candidates:
        if other.source != first.source:
            names = " and ".join(str(each.path.relative_to(folder)) for each in (first, other))
            raise DataError(f"{folder} holds more than one data set ({names}); name a folder that holds one")


def _preference(path: Path) -> tuple[bool, str]:
    """Of two copies of a file, the unpacked one reads faster."""
    return path.suffix.lower() in (".gz", ".gzip"), path.name
