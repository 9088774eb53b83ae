import numpy as np
import pytest
import torch

import tilewright as tw


def test_keys_never_change():
    """The first is BLAKE2b's digest of 8 bytes for no input, e4a6a0577479b2b4, read as a little-endian integer."""
    keys = tw.nn.string_keys(["", "7", "007"])
    assert keys[0] == 0xB4B2797457A0A6E4 - 2**64 and len(keys.unique()) == 3 and keys.dtype == torch.int64


def test_equal_text_has_one_key_in_any_container():
    expected = tw.nn.string_keys(["caf\u00e9", "tea"])
    for strings in (("cafe\u0301", b"tea"), iter(["café".encode(), "tea"]), np.array(["café", "tea"], dtype=object)):
        assert torch.equal(tw.nn.string_keys(strings), expected)
    assert torch.equal(tw.nn.string_keys(np.array([["café"], ["tea"]])), expected[:, None])
    assert tw.nn.string_keys([]).shape == (0,)


@pytest.mark.parametrize(("strings", "words"), [("tea", "in a list"), (["tea", None], "NoneType"), ([7], "int: 7")])
def test_what_is_no_collection_of_text_is_refused(strings, words):
    with pytest.raises(TypeError, match=words):
        tw.nn.string_keys(strings)
