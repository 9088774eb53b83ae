"""Assertions, printing, and the errors for kernels that cannot be compiled."""

import pytest
import torch
import triton
import triton.language as tl

from tests.runtime.support import line_of
from tilewright.common.errors import CompileError, KernelAssertionError, UnsupportedOperationError
from tilewright.runtime.launch import launch


@triton.jit
def check_ids(ids, mask):
    tl.device_assert(ids < 10, 'id "too large": 100% \\ größe', mask)


@triton.jit
def asserting(ids_ptr, out_ptr, n):
    tl.device_assert(n > 0, "n is not positive")
    offs = tl.program_id(0) * 16 + tl.arange(0, 16)
    check_ids(tl.load(ids_ptr + offs), offs < n)
    tl.store(out_ptr + offs, 1)


@pytest.mark.parametrize("threads", [1, 3])
def test_an_assertion_stops_its_program_and_names_its_line(threads, set_threads):
    set_threads(threads)
    ids, out = torch.zeros(1600, dtype=torch.int32), torch.zeros(1600)
    ids[1591] = 10
    with pytest.raises(KernelAssertionError) as raised:
        launch(asserting, (100,), ids, out, 1600)
    place = line_of(check_ids, "device_assert")
    assert str(raised.value) == f'id "too large": 100% \\ größe (in the kernel asserting, at {place})'
    assert not out[1584:].any()
    with pytest.raises(KernelAssertionError, match="n is not positive"):
        launch(asserting, (100,), ids, out, 0)
    launch(asserting, (100,), ids, out, 1591)
    assert out.all()


@triton.jit
def printing(x_ptr):
    x = tl.load(x_ptr + tl.arange(0, 2))
    tl.device_print('100%s "done"')
    tl.device_print("signed", x[None, :])
    tl.device_print("unsigned", tl.min(x).to(tl.uint8), tl.min(x) < 0)
    tl.device_print("float", tl.min(x).to(tl.bfloat16) / 2)
    tl.device_print("hex", tl.min(x).to(tl.float16), hex=True)


def test_printing(capfd):
    launch(printing, (1,), torch.tensor([-3, 4], dtype=torch.int32))
    assert [line.rstrip() for line in capfd.readouterr().out.splitlines()] == [
        'pid (0, 0, 0) 100%s "done"',
        "pid (0, 0, 0) idx (0, 0) signed: -3",
        "pid (0, 0, 0) idx (0, 1) signed: 4",
        "pid (0, 0, 0) idx () unsigned: 253",
        "pid (0, 0, 0) idx () unsigned: 1",
        "pid (0, 0, 0) idx () float: -1.500000",
        "pid (0, 0, 0) idx () hex: 0xc200",
    ]


@triton.jit
def only_prints():
    tl.device_print("hello")


def test_a_message_without_values_is_flushed(capfd):
    launch(only_prints, (1,))
    assert capfd.readouterr().out == "pid (0, 0, 0) hello\n"


@triton.jit
def assembly(x):
    return tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [x], tl.float32, True, 1)


@tl.core.extern
def unknown(x, _semantic=None):
    return tl.core.extern_elementwise("", "", [x], {(tl.float32,): ("nowhere", tl.float32)}, True, _semantic=_semantic)


@triton.jit
def library_call(x):
    return unknown(x)


@triton.jit
def mismatched(x):
    return x + tl.arange(0, 3)


@triton.jit
def update(x_ptr, FUNCTION: tl.constexpr):
    ptrs = x_ptr + tl.arange(0, 4)
    tl.store(ptrs, FUNCTION(tl.load(ptrs)))


@pytest.mark.parametrize(
    ("function", "name"),
    [(assembly, "tl.inline_asm_elementwise"), (library_call, "the external function nowhere")],
    ids=["assembly", "external"],
)
def test_an_unsupported_operation_is_named_with_its_line(function, name):
    with pytest.raises(UnsupportedOperationError) as raised:
        launch(update, (1,), torch.zeros(4), function)
    assert name in str(raised.value)
    assert f"{line_of(function, 'return')}. " in str(raised.value)


def test_an_error_from_triton_shows_the_source():
    with pytest.raises(CompileError, match=r"(?s)kernel update.*x \+ tl.arange\(0, 3\).*power of 2"):
        launch(update, (1,), torch.zeros(4), mismatched)
