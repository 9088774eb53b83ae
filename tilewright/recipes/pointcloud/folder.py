"""Finds the clouds in a folder, with the class and the split of each."""

from __future__ import annotations

import hashlib
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from tilewright.recipes.errors import DataError
from tilewright.recipes.pointcloud.cloud_file import SUFFIXES
from tilewright.recipes.pointcloud.mesh_file import MESH_SUFFIXES

_SPLITS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("test", "testing"), "test"),
    **dict.fromkeys(("val", "valid", "validation", "eval"), "validation"),
}
_HELD_OUT_ONE_IN = 5


class CloudFile(NamedTuple):
    path: Path
    label: int


class Listing(NamedTuple):
    """`remarks` tell how the files were divided, and what was left out."""

    classes: list[str]
    train: list[CloudFile]
    test: list[CloudFile]
    remarks: list[str]


def list_clouds(folder: Path) -> Listing:
    """The layout is CLASS/, SPLIT/CLASS/ or CLASS/SPLIT/, with files at any depth below."""
    try:
        if not folder.is_dir():
            raise DataError(f"{folder} is not a folder" if folder.exists() else f"{folder} does not exist")
        files = list(_visible_files(folder, frozenset()))
    except OSError as error:
        raise DataError(f"{error.filename or folder} cannot be read: {error.strerror}") from None
    places = _places(folder, _clouds_among(files))
    classes = sorted({name for name, _ in places.values()})
    if len(classes) < 2:
        kinds = ", ".join(SUFFIXES)
        raise DataError(f"{folder} needs a subfolder of clouds ({kinds}) for each class, and at least two classes")
    labels = {name: label for label, name in enumerate(classes)}
    splits: dict[str, list[CloudFile]] = {name: [] for name in _SPLITS.values()}
    for path, (name, split) in places.items():
        splits[split].append(CloudFile(path, labels[name]))
    train, test, remarks = splits["train"], splits["test"] or splits["validation"], []
    if untrained := set(range(len(classes))) - {each.label for each in train}:
        raise DataError(f"{folder} has no training clouds of the class {classes[min(untrained)]!r}")
    if not test:
        train, test = _hold_out(folder, train, len(classes))
        remarks.append("a fifth of each is held out")
    if unused := len(files) - len(train) - len(test):
        remarks.append(f"{unused:,} other file{' is' if unused == 1 else 's are'} not used")
    return Listing(classes, train, test, remarks)


def _visible_files(folder: Path, above: frozenset[Path]) -> Iterator[Path]:
    """Links are followed, unless they lead back up."""
    if (real := folder.resolve()) in above:
        return
    for path in sorted(folder.iterdir()):
        if not path.name.startswith(".") and path.name != "__MACOSX":
            yield from _visible_files(path, above | {real}) if path.is_dir() else [path]


def _clouds_among(files: list[Path]) -> list[Path]:
    """A mesh is left out where a copy of it was converted, or it could be both trained and tested on."""
    clouds = [each for each in files if each.suffix.lower() in SUFFIXES]
    suffixes = defaultdict(list)
    for each in clouds:
        suffixes[each.parent.name, each.stem].append(each.suffix.lower())
    return [
        each
        for each in clouds
        if each.suffix.lower() not in MESH_SUFFIXES
        or each.suffix.lower() == min(suffixes[each.parent.name, each.stem], key=SUFFIXES.index)
    ]


def _places(folder: Path, clouds: list[Path]) -> dict[Path, tuple[str, str]]:
    """The class and split of each cloud that has a class."""
    folders = {path: path.relative_to(folder).parts[:-1] for path in clouds}
    inside: dict[tuple[str, ...], set[str]] = defaultdict(set)
    for parts in folders.values():
        for depth, part in enumerate(parts):
            inside[parts[:depth]].add(part.lower())
    names, splits = {}, {}
    for path, parts in folders.items():
        meanings = [_split_named(part.lower(), inside[parts[:depth]]) for depth, part in enumerate(parts)]
        names[path] = [part for part, split in zip(parts, meanings, strict=True) if not split]
        splits[path] = next(filter(None, meanings), "train")
    # A folder around all the classes, as unpacking an archive leaves, is no class.
    while len({each[0] for each in names.values() if each}) == 1:
        names = {path: each[1:] for path, each in names.items()}
    return {path: (each[0], splits[path]) for path, each in names.items() if each}


def _split_named(name: str, siblings: set[str]) -> str | None:
    """Among classes, with no other split beside it, `train` is the vehicle. `siblings` includes the name."""
    is_vehicle = name == "train" and len(siblings) > 1 and len(siblings & _SPLITS.keys()) == 1
    return None if is_vehicle else _SPLITS.get(name)


def _hold_out(folder: Path, files: list[CloudFile], classes: int) -> tuple[list[CloudFile], list[CloudFile]]:
    """By a hash of the names, so that any seed, and a copy of the folder, tests on the same clouds."""
    by_class: list[list[CloudFile]] = [[] for _ in range(classes)]
    for file in sorted(files, key=lambda each: hashlib.sha256(bytes(Path(each.path.stem))).digest()):
        by_class[file.label].append(file)
    train, test = [], []
    for members in by_class:
        count = max(len(members) // _HELD_OUT_ONE_IN, 1) if len(members) > 1 else 0
        test += members[:count]
        train += members[count:]
    if not test:
        raise DataError(f"{folder} has one cloud of each class, which leaves none to test on")
    return train, test
