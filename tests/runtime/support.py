"""What the runtime's tests share."""

import ctypes
import importlib.util
import inspect
import mmap
import os
import re
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch
import triton
import triton.language as tl

from tilewright.common.errors import MemoryFaultError
from tilewright.runtime.launch import launch

ROOT = Path(__file__).parents[2]
INF, NAN = float("inf"), float("nan")


def assert_same(found, expected, what="result"):
    """Equal in type and in every value, the sign of zero included. Any NaN equals any other."""
    assert found.dtype == expected.dtype, what
    if found.is_floating_point():
        found, expected = found.double(), expected.double()
        torch.testing.assert_close(found, expected, rtol=0, atol=0, equal_nan=True, msg=lambda text: f"{what}: {text}")
        assert torch.equal(found[found == 0].signbit(), expected[found == 0].signbit()), f"{what}: the sign of a zero"
    else:
        torch.testing.assert_close(found.long(), expected.long(), rtol=0, atol=0, msg=lambda text: f"{what}: {text}")


@triton.jit
def _apply_at(offs, inputs, outputs, FORMULA: tl.constexpr):
    values = ()
    for i in tl.static_range(len(inputs)):
        values += (tl.load(inputs[i] + offs),)
    results = FORMULA(*values)
    tl.static_assert(len(results) == len(outputs))
    for i in tl.static_range(len(outputs)):
        tl.store(outputs[i] + offs, results[i])


@triton.jit
def _apply(inputs, by_tile, by_scalar, FORMULA: tl.constexpr):
    first = tl.program_id(0) * 32
    _apply_at(first + tl.arange(0, 32), inputs, by_tile, FORMULA)
    for i in range(first, first + 32):
        _apply_at(i, inputs, by_scalar, FORMULA)


def evaluate(formula, inputs, dtypes):
    """The formula's results on tiles, and on scalars: the compiler has separate C for the two."""
    count = len(inputs[0])
    blocks = triton.cdiv(count, 32)
    padded = tuple(x[torch.arange(blocks * 32) % count] for x in inputs)
    forms = [tuple(torch.zeros(blocks * 32, dtype=dtype) for dtype in dtypes) for _ in range(2)]
    launch(_apply, (blocks,), padded, *forms, formula)
    return [[result[:count] for result in form] for form in forms]


def assert_evaluates_to(formula, inputs, expected):
    """`expected` maps a name to each of the formula's results, in order."""
    for form in evaluate(formula, inputs, [value.dtype for value in expected.values()]):
        for found, (name, value) in zip(form, expected.items(), strict=True):
            assert_same(found, value, name)


def guarded(values, side="end"):
    """A copy that lies against an inaccessible page, so that a stray access is a crash."""
    page, size = mmap.PAGESIZE, values.numel() * values.element_size()
    usable = triton.cdiv(size, page) * page
    memory = torch.frombuffer(mmap.mmap(-1, usable + 2 * page), dtype=torch.uint8)
    for offset in (0, page + usable):
        address = ctypes.c_void_p(memory.data_ptr() + offset)
        assert ctypes.CDLL(None).mprotect(address, ctypes.c_size_t(page), 0) == 0
    first = page + usable - size if side == "end" else page
    return memory[first : first + size].view(values.dtype).view(values.shape).copy_(values)


def untouched(count, dtype):
    """Zeros that take no memory until they are used."""
    return torch.frombuffer(mmap.mmap(-1, count * dtype.itemsize, mmap.MAP_PRIVATE), dtype=dtype)


def line_of(function, text):
    lines, first = inspect.getsourcelines(function.fn)
    number = first + next(number for number, line in enumerate(lines) if text in line)
    return f"{function.fn.__code__.co_filename}:{number}"


@contextmanager
def faults(message, kernel, text, within=None):
    """Expect exactly this message, where ... stands for anything, and the line of the kernel that holds `text`."""
    whole = f"{message} (in the kernel {kernel.__name__}, at {line_of(within or kernel, text)})"
    with pytest.raises(MemoryFaultError, match="^" + ".*".join(map(re.escape, whole.split("..."))) + "$"):
        yield


def import_file(path):
    spec = importlib.util.spec_from_file_location(path.stem, path)
    module = importlib.util.module_from_spec(spec)
    exec(compile(path.read_text(), path, "exec"), module.__dict__)
    return module


def run_python(*arguments, **environment):
    """What a new Python process prints. It must succeed."""
    finished = subprocess.run(
        [sys.executable, *map(str, arguments)],
        cwd=ROOT,
        env=os.environ | {name: str(value) for name, value in environment.items()},
        capture_output=True,
        text=True,
    )
    assert finished.returncode == 0, finished.stderr
    return finished.stdout
