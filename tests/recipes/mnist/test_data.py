import gzip

import numpy as np
import pytest
import torch

from tests.recipes.idx_files import NAMES, first_digits, write_folder
from tilewright.recipes.errors import DataError
from tilewright.recipes.mnist.data import load_dataset


@pytest.fixture(scope="module")
def arrays():
    return first_digits(train=12, test=5)


def contents(dataset):
    splits = (dataset.train, dataset.test)
    return [tensor.tolist() for split in splits for tensor in (split.images[:, 0], split.labels)]


def test_the_shipped_digits_are_balanced_shuffled_and_distinct():
    dataset = load_dataset()
    assert dataset.train.labels.bincount().tolist() == [400] * 10
    assert dataset.test.labels.bincount().tolist() == [100] * 10
    assert (dataset.image_size, dataset.classes) == ((28, 28), 10)
    assert dataset.train.labels.diff().unique().tolist() == list(range(-9, 10))
    images = torch.cat([dataset.train.images, dataset.test.images])
    assert len({image.tobytes() for image in images.numpy()}) == 5000


def test_a_batch_has_pixels_over_255():
    train = load_dataset().train
    images, labels = train.batch(torch.tensor([7, 3]))
    assert (images.shape, images.dtype, labels.dtype) == ((2, 1, 28, 28), torch.float32, torch.int64)
    assert torch.equal((images * 255).round().byte(), train.images[[7, 3]])
    assert torch.equal(labels, train.labels[[7, 3]])


SPELLINGS = {
    "usual": lambda name: name,
    "gz": lambda name: name + ".gz",
    "dotted": lambda name: name.replace("-idx", ".idx"),
    "underscores": lambda name: name.replace("-", "_"),
    "capitals": str.upper,
    "short": lambda name: name.split("-idx")[0],
    "emnist": lambda name: "emnist-digits-" + name.replace("t10k", "test") + ".gz",
    "kaggle": lambda name: f"{name}/{name}",
    "torchvision": lambda name: f"MNIST/raw/{name}",
    "folder for each split": lambda name: f"{'train' if 'train' in name else 'test'}/{name}",
}


@pytest.mark.parametrize("pack", [bytes, gzip.compress], ids=["raw", "gzip"])
@pytest.mark.parametrize("spelling", SPELLINGS)
def test_the_usual_spellings_are_found(tmp_path, arrays, spelling, pack):
    folder = write_folder(tmp_path / "data [v1]*", arrays, map(SPELLINGS[spelling], NAMES), pack)
    assert contents(load_dataset(folder)) == [array.tolist() for array in arrays]


def test_second_copies_and_macos_litter_do_no_harm(tmp_path, arrays):
    write_folder(tmp_path, arrays)
    write_folder(tmp_path, arrays, [name + ".gz" for name in NAMES], gzip.compress)
    for name in NAMES:
        (tmp_path / f"._{name}").write_bytes(b"\x00\x05\x16\x07")
    assert contents(load_dataset(tmp_path)) == [array.tolist() for array in arrays]


@pytest.mark.parametrize("prefixes", [("MNIST/raw/", "FashionMNIST/raw/"), ("emnist-digits-", "emnist-letters-")])
def test_two_data_sets_are_never_mixed(tmp_path, arrays, prefixes):
    for prefix in prefixes:
        write_folder(tmp_path, arrays, [prefix + name for name in NAMES])
    with pytest.raises(DataError, match="more than one data set") as caught:
        load_dataset(tmp_path)
    assert all(prefix in str(caught.value) for prefix in prefixes)


def test_what_is_missing_is_named(tmp_path, arrays):
    write_folder(tmp_path, arrays[:3], NAMES[:3])
    with pytest.raises(DataError, match=r"lacks t10k-labels-idx1-ubyte \("):
        load_dataset(tmp_path)
    with pytest.raises(DataError, match="nowhere does not exist"):
        load_dataset(tmp_path / "nowhere")
    with pytest.raises(DataError, match=f"{NAMES[0]} is not a folder"):
        load_dataset(tmp_path / NAMES[0])


@pytest.mark.parametrize(
    ("position", "replacement", "message"),
    [
        (0, np.zeros(12, np.uint8), "should hold images"),
        (0, np.zeros((12, 28, 28), np.float32), "should hold images.*float32"),
        (0, np.zeros((0, 28, 28), np.uint8), "holds no images"),
        (0, np.zeros((12, 4, 28), np.uint8), "needs at least 5 x 5"),
        (1, np.zeros((12, 28, 28), np.uint8), "should hold labels"),
        (1, np.zeros(11, np.uint8), "holds 11 labels"),
        (1, np.full(12, -100, np.int8), "holds the label -100"),
        (1, np.full(12, 2**30, np.int32), "holds the label 1073741824"),
        (2, np.zeros((5, 14, 14), np.uint8), "holds images of 14 x 14"),
    ],
)
def test_a_file_with_the_wrong_contents_is_named(tmp_path, arrays, position, replacement, message):
    write_folder(tmp_path, [*arrays[:position], replacement, *arrays[position + 1 :]])
    with pytest.raises(DataError, match=f"{NAMES[position]} .*{message}"):
        load_dataset(tmp_path)
