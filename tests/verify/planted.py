"""Kernels with one fault each, and sound twins that differ only in it."""

import torch
import triton
import triton.language as tl

from tilewright.cases.case import BFLOAT16, Case, Size
from tilewright.runtime.launch import launch


@triton.jit
def product(a_ptr, b_ptr, out_ptr, K, BLOCK: tl.constexpr, BLOCK_K: tl.constexpr, PRECISION: tl.constexpr):
    offs, offs_k = tl.arange(0, BLOCK), tl.arange(0, BLOCK_K)
    acc = tl.zeros((BLOCK, BLOCK), tl.float32)
    for step in range(K // BLOCK_K):
        a = tl.load(a_ptr + offs[:, None] * K + step * BLOCK_K + offs_k[None, :])
        b = tl.load(b_ptr + offs[None, :] * K + step * BLOCK_K + offs_k[:, None])
        acc = tl.dot(a, b, acc, input_precision=PRECISION)
    tl.store(out_ptr + offs[:, None] * BLOCK + offs[None, :], acc)


@triton.jit
def add(x_ptr, y_ptr, out_ptr, y_stride, BLOCK: tl.constexpr):
    offs = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out_ptr + offs, tl.load(x_ptr + offs) + tl.load(y_ptr + offs * y_stride))


@triton.jit
def lookup(table_ptr, size):
    index = tl.load(table_ptr).to(tl.int32)
    tl.device_assert(index < size, "index out of range")
    tl.store(table_ptr, tl.load(table_ptr + index, index < size, other=0))


@triton.jit
def never_launched(x_ptr):
    tl.store(x_ptr, 0)


def case(name, kernel, arguments, grid=(1,), dtypes=BFLOAT16, traits=None, size=Size.ALIGNED, **options):
    def run(x):
        launch(kernel, grid, *arguments(x), **options)
        return x

    return Case(name, run, run, lambda make: [make.randn(2**20)], size, dtypes, 0, **(traits or {}))


def product_case(name, block=64, block_k=64, precision="ieee", b_start=0, **options):
    return case(name, product, lambda x: (x, x[b_start:], x, 1024, block, block_k, precision), **options)


TF32 = {"precision": "tf32", "block_k": 32, "dtypes": (torch.float32,)}
SOUND = [
    product_case("product", num_stages=3),
    product_case("allowed-tf32", **TF32, traits={"precision": "matmul", "allows_tf32": True}),
    case("add", add, lambda x: (x, x, x, 1, 1024)),
    case("checked-index", lookup, lambda x: (x, 5), debug=True, sanitize_overflow=False, size=Size.SMALL),
]
FAULTY = {
    "compile error": case("not-a-power-of-two", add, lambda x: (x, x, x, 1, 1000)),
    "outside the limits": case("tall-grid", add, lambda x: (x, x, x, 1, 1024), grid=(1, 65536)),
    "threads in a block": case("many-warps", add, lambda x: (x, x, x, 1, 16384), num_warps=64),
    "shared memory": product_case("deep-pipeline", block_k=256, num_stages=5),
    "spills": product_case("large-tile", block=256, block_k=16, num_stages=3),
    "none of its kernels has a dot": case(
        "no-dot", add, lambda x: (x, x, x, 1, 2048), traits={"needs_tensor_cores": True}
    ),
    "not copied asynchronously": product_case("one-operand-misaligned", b_start=1, num_stages=3),
    "narrower than 128 bits": case("one-operand-strided", add, lambda x: (x, x, x, 2, 1024)),
    "tf32": product_case("forbidden-tf32", **TF32, traits={"precision": "matmul"}),
    "compiled out": case("unchecked-index", lookup, lambda x: (x, 5), size=Size.SMALL),
}
