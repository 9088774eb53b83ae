"""What `launch` accepts, and what selects a compiled kernel."""

from typing import NamedTuple

import numpy as np
import pytest
import torch
import triton
import triton.language as tl
from torch._subclasses import FakeTensorMode

from tests.runtime.support import INF, NAN, assert_same
from tilewright.common.errors import LaunchError
from tilewright.runtime import launch as launch_module
from tilewright.runtime.launch import launch


@triton.jit
def describe(out_ptr, value):
    """Stores the value and its width in bits, which is 0 for a constant."""
    tl.store(out_ptr, value)
    if isinstance(value, tl.tensor):
        tl.store(out_ptr + 1, value.dtype.primitive_bitwidth)


def described(value, dtype=torch.int64):
    out = torch.zeros(2, dtype=dtype)
    launch(describe, (1,), out, value)
    return out.tolist()


def test_integers_take_the_narrowest_type_and_one_is_a_constant():
    widths = {0: 32, 1: 0, 2: 32, -1: 32, 2**31 - 1: 32, -(2**31): 32, 2**31: 64, -(2**31) - 1: 64, -(2**63): 64}
    assert [described(value) for value in widths] == [list(item) for item in widths.items()]
    assert described(2**64 - 1, torch.uint64) == [2**64 - 1, 64]


def test_booleans_and_floats():
    assert [described(True), described(False)] == [[1, 1], [0, 1]]
    for value, rounded in ((1.0, 1), (0.1, float(np.float32(0.1))), (1e300, INF)):
        assert described(value, torch.float64) == [rounded, 32]


def test_numpy_scalars_are_refused_unless_they_are_python_floats():
    assert described(np.float64(0.5), torch.float64) == [0.5, 32]
    for value in (np.int64(5), np.float32(0.5), np.bool_(True)):
        with pytest.raises(LaunchError, match=r"cannot take a numpy\..*Python number"):
            described(value)


@pytest.mark.parametrize("value", [2**64, -(2**63) - 1, [1], np.zeros(2), 1j, torch.zeros(1, dtype=torch.cfloat)])
def test_a_value_that_triton_has_no_type_for(value):
    with pytest.raises(LaunchError, match=r"64 bits|cannot take|no type"):
        described(value)


@triton.jit(do_not_specialize=["plain"])
def annotated(out_ptr, precise: tl.float64, wide: tl.int64, small: tl.uint8, plain):
    tl.store(out_ptr, precise)
    tl.store(out_ptr + 1, wide << 40)
    tl.store(out_ptr + 2, small)
    tl.store(out_ptr + 3, plain.to(tl.float64))


def test_annotations_choose_the_type():
    out = torch.zeros(4, dtype=torch.float64)
    for precise, wide, small in ((0.99999, 1, 200), (1, -3, 1), (2**40 + 1, True, 0)):
        launch(annotated, (1,), out, precise, wide, small, 1)
        assert out.tolist() == [precise, wide << 40, small, 1]


@pytest.mark.parametrize(
    ("name", "value"), [("precise", torch.zeros(1)), ("wide", 2.5), ("wide", 2**63), ("small", 256), ("small", -1)]
)
def test_a_value_that_contradicts_its_annotation(name, value):
    values = {"precise": 0.5, "wide": 2, "small": 2, "plain": 1} | {name: value}
    with pytest.raises(LaunchError, match=f"{name} is declared"):
        launch(annotated, (1,), torch.zeros(4, dtype=torch.float64), **values)


class View(NamedTuple):
    data: torch.Tensor
    stride: int


@triton.jit
def double(x):
    return x * 2


@triton.jit
def structured(out_ptr, view, nested, bias_ptr, function, scale=10, SHIFT: tl.constexpr = 100):
    total = tl.load(view.data + view.stride) + nested[0] + nested[1][0] * nested[1][2]
    if bias_ptr is not None:
        total += tl.load(bias_ptr)
    tl.store(out_ptr, function(total) * scale + SHIFT)


def test_tuples_none_functions_defaults_and_keywords():
    out, x = torch.zeros(1), torch.arange(5.0)
    launch(structured, (1,), out, View(x, 1), (2, (0.5, None, 4)), None, double, num_warps=8)
    assert out.item() == (1 + 2 + 2) * 2 * 10 + 100
    rest = {"function": double, "bias_ptr": torch.nn.Parameter(x[4:]), "SHIFT": 0, "scale": 3}
    launch(structured, (1,), out, View(x, 3), nested=(tl.constexpr(7), (2, (), 1)), **rest)
    assert out.item() == (3 + 7 + 2 + 4) * 2 * 3


@pytest.mark.parametrize("grid", [(1,), (0,)])
def test_wrong_argument_lists(grid):
    out = torch.zeros(2, dtype=torch.int64)
    launch(describe, (1,), out, 5)
    for args, keywords, message in [
        ((out,), {}, "missing arguments: value"),
        ((out, 5, 6), {}, "takes 2 arguments"),
        ((out, 5), {"value": 5}, "repeated arguments: value"),
        ((out, 5), {"other": 5}, "arguments: other"),
    ]:
        with pytest.raises(LaunchError, match=message):
            launch(describe, grid, *args, **keywords)


@triton.constexpr_function
def checksum(constant):
    return sum(repr(constant).encode())


@triton.jit
def of_constant(out_ptr, CONSTANT: tl.constexpr):
    tl.store(out_ptr, checksum(CONSTANT))


@pytest.mark.parametrize("wrap", [lambda x: x, lambda x: (2, (x,))], ids=["alone", "in tuples"])
def test_equal_constants_that_compile_differently(wrap):
    constants, found = [0.0, -0.0, 1, True, 1.0], torch.zeros(5, dtype=torch.int32)
    for number, constant in enumerate(constants):
        launch(of_constant, (1,), found[number:], wrap(constant))
    assert (found - found[0]).tolist() == [checksum(constant) - checksum(0.0) for constant in constants]


def test_new_sizes_and_values_compile_nothing():
    out = torch.zeros(2, dtype=torch.int32)

    def launch_with(number):
        launch(describe, (number,), out, number)
        launch(describe, (1,), out[: number + 2], number / 7)
        launch(of_constant, (1,), out, float(str(NAN)))

    launch_with(2)
    before = len(launch_module._compiled)
    for number in range(3, 40):
        launch_with(number)
    assert len(launch_module._compiled) == before


def test_a_constant_that_cannot_be_hashed():
    with pytest.raises(LaunchError, match="list"):
        launch(of_constant, (1,), torch.zeros(1), [1, 2])


class Wrapper(torch.Tensor):
    @staticmethod
    def __new__(cls, offset):
        return cls._make_wrapper_subclass(cls, (4,), strides=(1,), storage_offset=offset)

    @classmethod
    def __torch_dispatch__(cls, *args, **keywords):
        raise NotImplementedError


def freed(offset):
    view = torch.zeros(8)[offset:]
    view.untyped_storage().resize_(0)
    return view


WITHOUT_STORAGE = {
    "meta": lambda: torch.zeros(4, device="meta"),
    "meta view": lambda: torch.zeros(4, device="meta")[1:],
    "fake": lambda: FakeTensorMode().from_tensor(torch.zeros(4)),
    "sparse": lambda: torch.zeros(4).to_sparse(),
    "wrapper": lambda: Wrapper(0),
    "wrapper view": lambda: Wrapper(2),
    "freed": lambda: freed(0),
    "freed view": lambda: freed(2),
}


@pytest.mark.filterwarnings("ignore:Accessing the data pointer")
@pytest.mark.parametrize("name", WITHOUT_STORAGE)
def test_a_tensor_without_storage(name):
    with pytest.raises(LaunchError, match="storage"):
        launch(describe, (0,), WITHOUT_STORAGE[name](), 5)


@triton.jit
def visit(out_ptr, unused_ptr):
    number = (tl.program_id(2) * tl.num_programs(1) + tl.program_id(1)) * tl.num_programs(0) + tl.program_id(0)
    tl.atomic_add(out_ptr + number, tl.num_programs(2))


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("grid", [(1,), (2,), [7, 3], (5, 3, 11), (1, 1, 65_535), (np.int64(3),), (0,), (4, 0, 2)])
def test_each_program_runs_once(grid, threads, set_threads):
    set_threads(threads)
    out = torch.zeros(int(np.prod(grid)) + 1)
    launch(visit, grid, out, torch.zeros(0))
    assert_same(out, torch.tensor([(*grid, 1, 1)[2]] * (len(out) - 1) + [0.0]))


@pytest.mark.parametrize(
    "grid", [(), (-1,), (2**31,), (1, 65_536), (1, 1, 65_536), (1, 1, 1, 1), (2.0,), (None,), 4, lambda meta: (1,)]
)
def test_a_bad_grid(grid):
    with pytest.raises(LaunchError, match="grid"):
        launch(visit, grid, torch.zeros(4), torch.zeros(0))


@pytest.mark.parametrize("kernel", [visit.fn, triton.heuristics({})(visit)], ids=["plain function", "heuristics"])
def test_something_that_is_not_a_kernel(kernel):
    with pytest.raises(LaunchError, match=r"triton\.jit"):
        launch(kernel, (1,), torch.zeros(4), torch.zeros(0))


@pytest.mark.gpu
def test_the_gpu_path():
    out = torch.zeros(6, device="cuda")
    launch(visit, (3, 2), out, out)
    assert out.tolist() == [1] * 6
    with pytest.raises(LaunchError, match="same device"):
        launch(visit, (1,), out, torch.zeros(1))
