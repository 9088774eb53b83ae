import gzip

import numpy as np
import pytest

from tests.recipes.idx_files import first_digits
from tilewright.recipes.errors import DataError
from tilewright.recipes.mnist.data import load_dataset
from tilewright.recipes.mnist.settings import LabelColumn

ARRAYS = TRAIN_IMAGES, TRAIN_LABELS, TEST_IMAGES, TEST_LABELS = first_digits(train=20, test=1)
PIXELS = [f"pixel{index}" for index in range(784)]
BY_NAME = np.argsort(PIXELS)


def table(*columns, header=None, delimiter=",", spec=""):
    rows = np.column_stack([each.reshape(len(each), -1) for each in columns]).tolist()
    lines = [header] * bool(header) + [[format(value, spec) for value in row] for row in rows]
    return "".join(delimiter.join(line) + "\n" for line in lines).encode()


FORMS = {
    "label first": lambda x, y: table(y, x),
    "label last": lambda x, y: table(x, y),
    "header": lambda x, y: table(y, x, header=["label", *PIXELS]),
    "unknown header": lambda x, y: table(x, y, header=[*PIXELS, "Ziffer"]),
    "sorted by name": lambda x, y: table(y, x.reshape(-1, 784)[:, BY_NAME], header=["label", *sorted(PIXELS)]),
    "pandas": lambda x, y: table(np.arange(len(y)), y, x, header=["", *map(str, range(785))]),
    "savetxt": lambda x, y: table(y, x, delimiter=" ", spec=".18e"),
    "spreadsheet": lambda x, y: ("Digits\n\n" + table(y, x, delimiter=";").decode() + ";;\n").encode("utf-16"),
    "gzip": lambda x, y: gzip.compress(table(y, x)),
}


def contents(*splits):
    return [tensor.tolist() for split in splits for tensor in (split.images[:, 0], split.labels)]


@pytest.mark.parametrize("form", FORMS)
def test_a_folder_of_tables_reads_like_the_idx_files(tmp_path, form):
    (tmp_path / "mnist_train.csv").write_bytes(FORMS[form](TRAIN_IMAGES, TRAIN_LABELS))
    (tmp_path / "MNIST_TEST.CSV.gz").write_bytes(FORMS[form](TEST_IMAGES, TEST_LABELS))
    dataset = load_dataset(tmp_path)
    assert contents(dataset.train, dataset.test) == [each.tolist() for each in ARRAYS]
    column = {"label last": 785, "unknown header": 785, "pandas": 2}.get(form, 1)
    assert dataset.description.count(f"label = column {column},") == 2


@pytest.mark.parametrize("numbered", [False, True])
def test_without_a_labelled_test_file_a_fifth_is_held_out(tmp_path, numbered):
    (tmp_path / "train.csv").write_bytes(FORMS["header"](TRAIN_IMAGES, TRAIN_LABELS))
    unlabelled = table(*[np.arange(20)] * numbered, TRAIN_IMAGES, header=["id"] * numbered + PIXELS)
    (tmp_path / "test.csv").write_bytes(unlabelled)
    (tmp_path / "sample_submission.csv").write_text("ImageId,Label\n")
    dataset, alone = load_dataset(tmp_path), load_dataset(tmp_path / "train.csv")
    assert dataset.description.endswith("test.csv has no labels, and is not used; a fifth of the images is held out")
    images, labels, held_images, held_labels = contents(dataset.train, dataset.test)
    assert len(held_labels) == 4 and contents(alone.test) == [held_images, held_labels]
    pairs = zip(images + held_images, labels + held_labels, strict=True)
    assert sorted(pairs) == sorted(zip(TRAIN_IMAGES.tolist(), TRAIN_LABELS.tolist(), strict=True))


def test_where_either_end_may_be_the_label_it_must_be_chosen(tmp_path):
    images = TRAIN_IMAGES.copy()
    images[:, 0, 0] = np.arange(20) + 30
    (tmp_path / "digits.csv").write_bytes(table(images, TRAIN_LABELS))
    with pytest.raises(DataError, match="--label-column"):
        load_dataset(tmp_path)
    dataset = load_dataset(tmp_path, LabelColumn.LAST)
    assert sorted(dataset.train.labels.tolist() + dataset.test.labels.tolist()) == sorted(TRAIN_LABELS)


CLEAN = table(TRAIN_LABELS, TRAIN_IMAGES)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CLEAN[:-9], "line 20: expected 785 fields, and found 781"),
        (b"7,0,0\n" + CLEAN, "line 1: expected 785 fields, and found 3"),
        (CLEAN.replace(b",0,", b",,", 1), "line 1, column 2: '' is neither"),
        (CLEAN.replace(b",0,", b",256,", 1), "image 1 has the pixel 256"),
        (table(TRAIN_LABELS, TRAIN_IMAGES / 255), "whole number from 0 to 255"),
        (table(TRAIN_LABELS, TRAIN_IMAGES[:, 1:]), "757 values, which are not a label and a square image"),
        (table(TRAIN_IMAGES), "without labels"),
        (table(TRAIN_LABELS[:4], TRAIN_IMAGES[:4]), "too few images"),
        (",".join(["label", *PIXELS]).encode(), "holds no images"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_a_bad_table_is_named_with_its_fault(tmp_path, content, message):
    (tmp_path / "digits.csv").write_bytes(content)
    with pytest.raises(DataError, match=f"digits.csv.*{message}"):
        load_dataset(tmp_path)


def test_two_sets_of_tables_are_never_mixed(tmp_path):
    for name in ("digits-train.csv", "letters-train.csv", "letters-test.csv"):
        (tmp_path / name).write_bytes(CLEAN)
    with pytest.raises(DataError, match="give --data one CSV file"):
        load_dataset(tmp_path)
