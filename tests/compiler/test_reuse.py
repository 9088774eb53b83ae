"""A tile may take over the buffer of one that it reads, but only if nothing needs the old values."""

import pytest
import torch
import triton
import triton.language as tl

from tests.compiler.test_loops import c_of
from tilewright.runtime.launch import launch


@triton.jit
def weigh(a_ptr, b_ptr, out_ptr, rounds, HOW: tl.constexpr):
    offs = tl.arange(0, 32)[:, None] * 32 + tl.arange(0, 32)[None, :]
    a, b = tl.load(a_ptr + offs), tl.load(b_ptr + offs)
    scores = tl.dot(a, b, input_precision="ieee")
    doubled = scores * 2
    if HOW == "transposed":
        weights = scores + tl.trans(scores)
    elif HOW == "centred":
        weights = scores - tl.max(scores, 1)[:, None]
    elif HOW == "split":
        weights, doubled = tl.split(tl.join(scores + 1, scores * 2))
    else:
        weights = scores + 1
    if HOW == "looped":
        out = tl.zeros((32, 32), tl.float32)
        for turn in range(rounds):
            shifted = scores + turn
            out += tl.dot(shifted, b, input_precision="ieee") + tl.dot(a, shifted, input_precision="ieee")
    else:
        out = tl.dot(weights, b, input_precision="ieee") + tl.dot(a, weights, input_precision="ieee")
    if HOW == "read later":
        out += scores
    if HOW == "read later through another" or HOW == "split":
        out += doubled
    tl.store(out_ptr + offs, out)


def expected(a, b, how):
    scores = a @ b
    if how == "looped":
        return sum((scores + turn) @ b + a @ (scores + turn) for turn in range(3))
    weights = {"transposed": scores + scores.T, "centred": scores - scores.amax(1, keepdim=True)}.get(how, scores + 1)
    later = {"read later": 1, "read later through another": 2, "split": 2}.get(how, 0)
    return weights @ b + a @ weights + later * scores


@pytest.mark.usefixtures("every_vector_width")
@pytest.mark.parametrize(
    "how", ["plain", "centred", "transposed", "looped", "split", "read later", "read later through another"]
)
def test_values(how):
    a, b, out = torch.randint(-3, 4, (3, 32, 32)).float()
    launch(weigh, (1,), a, b, out, 3, HOW=how)
    assert torch.equal(out, expected(a, b, how))


def test_a_dead_tiles_buffer_is_taken_over(tmp_path, monkeypatch):
    buffers = {}
    for how in ("plain", "read later"):
        (folder := tmp_path / how).mkdir()
        # One round makes a variant that no other test has built.
        buffers[how] = c_of(weigh, folder, monkeypatch, *torch.zeros(3, 32, 32), 1, how).count("(arena + ")
    assert buffers["plain"] == buffers["read later"] - 1
