"""Labelled grey images from an MNIST-format folder."""

from __future__ import annotations

import os
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from tilewright.recipes.errors import DataError
from tilewright.recipes.mnist.data_files import SHIPPED_DIGITS, find_data_files
from tilewright.recipes.mnist.idx import read_idx

# Two unpadded 3x3 convolutions leave one pixel of this.
MIN_IMAGE_SIDE = 5
MIN_CLASSES = 10
MAX_LABEL = 9999


@dataclass(frozen=True)
class Split:
    """`images` are uint8 of shape (count, 1, height, width), and `labels` are int64."""

    images: torch.Tensor
    labels: torch.Tensor

    def __len__(self) -> int:
        return len(self.labels)

    def to(self, device: torch.device) -> Split:
        return Split(self.images.to(device), self.labels.to(device))

    def batch(self, indices: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Pixels scaled to [0, 1], and their labels."""
        return self.images[indices] / 255, self.labels[indices]

    def contents(self) -> tuple[torch.Tensor, torch.Tensor]:
        return self.images, self.labels


@dataclass(frozen=True)
class Dataset:
    train: Split
    test: Split

    @property
    def image_size(self) -> tuple[int, int]:
        return self.train.images.shape[2], self.train.images.shape[3]

    @property
    def classes(self) -> int:
        return max(MIN_CLASSES, int(self.train.labels.max()) + 1, int(self.test.labels.max()) + 1)


def load_dataset(folder: Path | None = None) -> Dataset:
    """The images in `folder`, or the shipped digits."""
    files = find_data_files(SHIPPED_DIGITS if folder is None else Path(os.path.expanduser(folder)))
    train = _load_split(files.train_images, files.train_labels)
    test = _load_split(files.test_images, files.test_labels)
    if train.images.shape[2:] != test.images.shape[2:]:
        raise DataError(
            f"{files.test_images} holds images of {_sizes(test.images.shape[2:])}, "
            f"but those in {files.train_images} are {_sizes(train.images.shape[2:])}"
        )
    return Dataset(train, test)


def _load_split(images_path: Path, labels_path: Path) -> Split:
    images, labels = _read_images(images_path), _read_labels(labels_path)
    if len(images) != len(labels):
        raise DataError(f"{images_path} holds {len(images)} images, but {labels_path} holds {len(labels)} labels")
    return Split(torch.from_numpy(images).unsqueeze(1), torch.from_numpy(labels).long())


def _read_images(path: Path) -> np.ndarray:
    images = read_idx(path)
    if images.ndim != 3 or images.dtype != np.uint8:
        raise DataError(f"{path} should hold images (count x height x width, uint8), but holds {_contents(images)}")
    if not len(images):
        raise DataError(f"{path} holds no images")
    if min(images.shape[1:]) < MIN_IMAGE_SIDE:
        smallest = _sizes((MIN_IMAGE_SIDE, MIN_IMAGE_SIDE))
        raise DataError(f"{path} holds images of {_sizes(images.shape[1:])}; the model needs at least {smallest}")
    return images


def _read_labels(path: Path) -> np.ndarray:
    labels = read_idx(path)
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
