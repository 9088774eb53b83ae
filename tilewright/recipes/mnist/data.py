"""Labelled grey images from IDX or CSV files."""

from __future__ import annotations

import os
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from tilewright.recipes.errors import DataError
from tilewright.recipes.mnist.csv_images import CsvImages, read_csv_images
from tilewright.recipes.mnist.data_files import SHIPPED_DIGITS, CsvFiles, find_data_files
from tilewright.recipes.mnist.idx import read_idx
from tilewright.recipes.mnist.settings import LabelColumn
from tilewright.recipes.recipe import TensorSamples

# Two unpadded 3x3 convolutions leave one pixel of this.
MIN_IMAGE_SIDE = 5
MIN_CLASSES = 10
MAX_LABEL = 9999
_HELD_OUT_ONE_IN = 5


@dataclass(frozen=True)
class Split(TensorSamples):
    """`images` are uint8 of shape (count, 1, height, width), and `labels` are int64."""

    images: torch.Tensor
    labels: torch.Tensor

    def batch(self, indices: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Pixels scaled to [0, 1], and their labels."""
        return self.images[indices] / 255, self.labels[indices]


@dataclass(frozen=True)
class Dataset:
    train: Split
    test: Split
    description: str | None = None

    @property
    def image_size(self) -> tuple[int, int]:
        return self.train.images.shape[2], self.train.images.shape[3]

    @property
    def classes(self) -> int:
        return max(MIN_CLASSES, int(self.train.labels.max()) + 1, int(self.test.labels.max()) + 1)


def load_dataset(path: Path | None = None, label_column: LabelColumn | None = None) -> Dataset:
    """The images in a folder or a CSV file, or the shipped digits."""
    files = find_data_files(SHIPPED_DIGITS if path is None else Path(os.path.expanduser(path)))
    if isinstance(files, CsvFiles):
        dataset = _load_csv(files, label_column)
    else:
        pairs = ((files.train_images, files.train_labels), (files.test_images, files.test_labels))
        train, test = (_split_of(read_idx(images), read_idx(labels), images, labels) for images, labels in pairs)
        dataset = Dataset(train, test)
    if dataset.image_size != dataset.test.images.shape[2:]:
        raise DataError(
            f"{files.test_images} holds images of {_sizes(dataset.test.images.shape[2:])}, "
            f"but those in {files.train_images} are {_sizes(dataset.image_size)}"
        )
    return dataset


def _load_csv(files: CsvFiles, label_column: LabelColumn | None) -> Dataset:
    train_path, test_path = files
    table = read_csv_images(train_path, label_column)
    train, remarks = _labelled(table, train_path), [f"{train_path}: {', '.join(table.remarks)}"]
    if test_path:
        table = read_csv_images(test_path, label_column, usual=table.label_column)
        if table.labels is not None:
            remarks.append(f"{test_path}: {', '.join(table.remarks)}")
            return Dataset(train, _labelled(table, test_path), "; ".join(remarks))
        remarks.append(f"{test_path} has no labels, and is not used")
    if len(train) < _HELD_OUT_ONE_IN:
        raise DataError(f"{train_path} has too few images to hold out a fifth for the test: {len(train)}")
    # Whatever --seed is, so that --eval-only never meets an image that was trained on. Rows may be sorted by label.
    order = torch.randperm(len(train), generator=torch.Generator().manual_seed(0))
    test, rest = (Split(train.images[i], train.labels[i]) for i in order.tensor_split([len(train) // _HELD_OUT_ONE_IN]))
    return Dataset(rest, test, "; ".join([*remarks, "a fifth of the images is held out"]))


def _labelled(table: CsvImages, path: Path) -> Split:
    if table.labels is None:
        raise DataError(f"{path} holds images of {_sizes(table.images.shape[1:])} without labels")
    return _split_of(table.images, table.labels, path, path)


def _split_of(images: np.ndarray, labels: np.ndarray, images_path: Path, labels_path: Path) -> Split:
    images, labels = _checked_images(images, images_path), _checked_labels(labels, labels_path)
    if len(images) != len(labels):
        raise DataError(f"{images_path} holds {len(images)} images, but {labels_path} holds {len(labels)} labels")
    return Split(torch.from_numpy(images).unsqueeze(1), torch.from_numpy(labels).long())


def _checked_images(images: np.ndarray, path: Path) -> np.ndarray:
    if images.ndim != 3 or images.dtype != np.uint8:
        raise DataError(f"{path} should hold images (count x height x width, uint8), but holds {_contents(images)}")
    if not len(images):
        raise DataError(f"{path} holds no images")
    if min(images.shape[1:]) < MIN_IMAGE_SIDE:
        smallest = _sizes((MIN_IMAGE_SIDE, MIN_IMAGE_SIDE))
        raise DataError(f"{path} holds images of {_sizes(images.shape[1:])}; the model needs at least {smallest}")
    return images


def _checked_labels(labels: np.ndarray, path: Path) -> np.ndarray:
    if labels.ndim != 1 or not np.issubdtype(labels.dtype, np.integer):
        raise DataError(f"{path} should hold labels (one integer an image), but holds {_contents(labels)}")
    labels = labels.astype(np.int64)
    if (outliers := labels[(labels < 0) | (labels > MAX_LABEL)]).size:
        raise DataError(f"{path} holds the label {outliers[0]}; labels run from 0 to {MAX_LABEL}")
    return labels


def _sizes(shape: tuple[int, ...]) -> str:
    return " x ".join(map(str, shape))


def _contents(array: np.ndarray) -> str:
    return f"{_sizes(array.shape)} values of {array.dtype}"
