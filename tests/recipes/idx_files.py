"""Writes MNIST-format folders for tests."""

import struct

import numpy as np

from tilewright.recipes.mnist.data import load_dataset

NAMES = ("train-images-idx3-ubyte", "train-labels-idx1-ubyte", "t10k-images-idx3-ubyte", "t10k-labels-idx1-ubyte")
TYPE_CODES = {"uint8": 0x08, "int8": 0x09, "int16": 0x0B, "int32": 0x0C, "float32": 0x0D, "float64": 0x0E}


def idx_bytes(array):
    header = struct.pack(f">HBB{array.ndim}I", 0, TYPE_CODES[array.dtype.name], array.ndim, *array.shape)
    return header + array.astype(array.dtype.newbyteorder(">")).tobytes()


def first_digits(train, test):
    """The four arrays of a data set made of the first of the shipped digits."""
    dataset = load_dataset()
    return [
        array
        for split, count in ((dataset.train, train), (dataset.test, test))
        for array in (split.images[:count, 0].numpy(), split.labels[:count].numpy().astype(np.uint8))
    ]


def write_folder(folder, arrays, names=NAMES, pack=bytes):
    for name, array in zip(names, arrays, strict=True):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(pack(idx_bytes(array)))
    return folder
