import gzip

import numpy as np
import pytest

from tests.recipes.idx_files import TYPE_CODES, idx_bytes
from tilewright.recipes.errors import DataError
from tilewright.recipes.mnist.idx import read_idx

GOOD = bytes([0, 0, 8, 2, 0, 0, 0, 2, 0, 0, 0, 3, 1, 2, 3, 253, 254, 255])
ZIPPED = gzip.compress(GOOD)


@pytest.mark.parametrize("name", ["plain", "named.gz"])
@pytest.mark.parametrize("content", [GOOD, ZIPPED, gzip.compress(ZIPPED)], ids=["raw", "gzip", "gzip-twice"])
def test_the_content_says_whether_a_file_is_gzipped(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    assert read_idx(tmp_path / name).tolist() == [[1, 2, 3], [253, 254, 255]]


@pytest.mark.parametrize("dtype", TYPE_CODES)
def test_every_element_type_comes_back_native_and_writable(tmp_path, dtype):
    (tmp_path / "file").write_bytes(idx_bytes(np.array([1, 2, 100], dtype)))
    array = read_idx(tmp_path / "file")
    assert (array.tolist(), array.dtype, array.flags.writeable) == ([1, 2, 100], np.dtype(dtype), True)


@pytest.mark.parametrize("whole", [GOOD, ZIPPED], ids=["raw", "gzip"])
def test_a_file_cut_anywhere_is_called_truncated(tmp_path, whole):
    for length in range(2, len(whole)):
        (tmp_path / "cut").write_bytes(whole[:length])
        with pytest.raises(DataError, match="cut is truncated"):
            read_idx(tmp_path / "cut")


FAULTS = {
    "is empty": b"",
    "is too long": GOOD + b"\n",
    "damaged gzip": ZIPPED[:-8] + bytes(8),
    "a web page": b"\n<!DOCTYPE html><title>403</title>",
    "a zip archive": b"PK\x03\x04" + bytes(20),
    "a Git LFS pointer": b"version https://git-lfs.github.com/spec/v1\n",
    "starts with the bytes 6c 61 62 65": b"label,pixel0\n",
    "starts with the bytes 03 08 00 00": bytes([3, 8, 0, 0, 2, 0, 0, 0]),
    "starts with the bytes 00 00 00 00": bytes(64),
    "promises 4294967295 x 4294967295 x 4294967295": bytes([0, 0, 8, 3]) + b"\xff" * 12,
    "impossible sizes": bytes([0, 0, 8, 3, 0, 0, 0, 0]) + b"\xff" * 8,
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_wrong_file_is_named_with_its_fault(tmp_path, fault):
    (tmp_path / "wrong").write_bytes(FAULTS[fault])
    with pytest.raises(DataError, match=f"wrong .*{fault.removeprefix('is ')}"):
        read_idx(tmp_path / "wrong")


def test_a_broken_link_is_named(tmp_path):
    (tmp_path / "link").symlink_to(tmp_path / "gone")
    with pytest.raises(DataError, match="link cannot be read: No such file"):
        read_idx(tmp_path / "link")
