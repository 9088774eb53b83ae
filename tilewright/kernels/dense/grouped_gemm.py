"""Products of matrices whose rows, or whose sums, are cut into groups at offsets that stay on the device."""

import triton
import triton.language as tl

from tilewright.kernels.dense.gemm import gemm, is_aligned_matrix, load_strided, matrix_strides
from tilewright.kernels.shared import math
from tilewright.kernels.shared.dot import accumulate, dot_precision, zeros_for
from tilewright.kernels.tiling.sizes import cdiv, index_type, multiples_of_8
from tilewright.runtime.plan import Plan
from tilewright.runtime.spec import Spec

_CHECKED_AT_ONCE = tl.constexpr(128)


@triton.jit
def _start_of(ends_ptr, group, groups, length):
    """One more group, numbered `groups`, holds what follows the last offset."""
    end = tl.load(ends_ptr + tl.maximum(tl.minimum(group, groups) - 1, 0), (group > 0) & (group <= groups), other=0)
    return tl.where(group > groups, length, tl.minimum(tl.maximum(end, 0), length)).to(group.dtype)


@triton.jit
def _check_offsets(ends_ptr, groups, length):
    for first in range(0, groups, _CHECKED_AT_ONCE):
        numbers = first + tl.arange(0, _CHECKED_AT_ONCE)
        starts = tl.load(ends_ptr + numbers - 1, (numbers >= 1) & (numbers < groups), other=0)
        ends = tl.load(ends_ptr + numbers, numbers < groups, other=0)
        tl.device_assert((starts <= ends) & (ends <= length), "grouped_mm: offs must rise, and stay within the matrix")


@triton.jit
def _group_of_slot(ends_ptr, slot, groups, length, BLOCK_M: tl.constexpr):
    """The tiles of group `g` take the slots from `start // BLOCK_M + g` on, which leaves at most one slot unused."""
    low, high = tl.zeros_like(slot), tl.zeros_like(slot) + groups
    while low < high:
        middle = (low + high + 1) // 2
        has_begun = _start_of(ends_ptr, middle, groups, length) // BLOCK_M + middle <= slot
        low, high = tl.where(has_begun, middle, low), tl.where(has_begun, high, middle - 1)
    return low


@triton.jit(do_not_specialize=["groups"])
def grouped_gemm_kernel(
    a_ptr, b_ptr, out_ptr, ends_ptr, a_strides, b_strides, out_strides, M, N, K, groups,
    CUTS_ROWS: tl.constexpr, MULTIPLES_OF_8: tl.constexpr,
    PRECISION: tl.constexpr, INDEX: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    """If it CUTS_ROWS, each group has a matrix of B. Otherwise it cuts K, and each group has a matrix of the result."""
    if MULTIPLES_OF_8 is not None:
        M, N, K = math.assume_multiples_of_8((M, N, K), MULTIPLES_OF_8, 0)
        a_strides = math.assume_multiples_of_8(a_strides, MULTIPLES_OF_8, 3)
        b_strides = math.assume_multiples_of_8(b_strides, MULTIPLES_OF_8, 6)
        out_strides = math.assume_multiples_of_8(out_strides, MULTIPLES_OF_8, 9)
    _, stride_am, stride_ak = a_strides
    stride_bg, stride_bk, stride_bn = b_strides
    stride_og, stride_om, stride_on = out_strides
    program, tiles_n = tl.program_id(0).to(INDEX), math.cdiv(N, BLOCK_N)
    if program == 0:
        _check_offsets(ends_ptr, groups, M if CUTS_ROWS else K)
    slot = program // tiles_n
    if CUTS_ROWS:
        group = _group_of_slot(ends_ptr, slot, groups, M, BLOCK_M)
        start, stop_m = _start_of(ends_ptr, group, groups, M), _start_of(ends_ptr, group + 1, groups, M)
        first_m, depth = start + (slot - group - start // BLOCK_M) * BLOCK_M, K
        steps = tl.where(group < groups, math.cdiv(K, BLOCK_K), 0)
        b_ptr += tl.where(group < groups, group, 0) * stride_bg
    else:
        group, first_m, stop_m = slot // math.cdiv(M, BLOCK_M), slot % math.cdiv(M, BLOCK_M) * BLOCK_M, M
        start = _start_of(ends_ptr, group, groups, K)
        depth = tl.maximum(_start_of(ends_ptr, group + 1, groups, K) - start, 0)
        steps = math.cdiv(depth, BLOCK_K)
        a_ptr, b_ptr, out_ptr = a_ptr + start * stride_ak, b_ptr + start * stride_bk, out_ptr + group * stride_og
    if first_m < stop_m:
        offs_m, offs_n = first_m + tl.arange(0, BLOCK_M), program % tiles_n * BLOCK_N + tl.arange(0, BLOCK_N)
        offs_k = tl.arange(0, BLOCK_K).to(INDEX)
        a_ptrs = a_ptr + offs_m[:, None] * stride_am + offs_k[None, :] * stride_ak
        b_ptrs = b_ptr + offs_k[:, None] * stride_bk + offs_n[None, :] * stride_bn
        source = (a_ptrs, b_ptrs, stride_ak, stride_bk, offs_m < stop_m, offs_n < N, offs_k, depth)
        acc = accumulate(zeros_for(a_ptr.dtype.element_ty, BLOCK_M, BLOCK_N), 0, steps, load_strided, source, PRECISION)
        out_ptrs = out_ptr + offs_m[:, None] * stride_om + offs_n[None, :] * stride_on
        tl.store(out_ptrs, acc, (offs_m < stop_m)[:, None] & (offs_n < N)[None, :])


def multiply_groups(plan: Plan, a: Spec, b: Spec, ends: Spec, out: Spec) -> None:
    """Exactly one of the three matrices is a stack, with a matrix for each of the contiguous `ends`."""
    if a.ndim == 3:
        a, b, out = b.mT, a.mT, out.mT
    if not out.numel():
        return
    target, groups, cuts_rows, (m, k), n = plan.target, len(ends), b.ndim == 3, a.shape, b.shape[-1]
    a_strides, b_strides, out_strides = matrix_strides(a), matrix_strides(b), matrix_strides(out)
    # A group may start anywhere, so the axis that is cut must not be the one that wide loads run along.
    is_cut_across = a_strides.column == 1 if cuts_rows else a_strides.row == b_strides.column == 1
    aligned = target.is_cpu or (is_cut_across and is_aligned_matrix(a, a_strides) and is_aligned_matrix(b, b_strides))
    usual = cdiv(m if cuts_rows else k, max(groups, 1))
    # Groups differ in size, and a CPU pays nothing for masked rows.
    usual *= 2 if target.is_cpu else 1
    tile = gemm.default(target, groups + 1, *((usual, n, k) if cuts_rows else (m, n, usual)), a.dtype, True, aligned)
    slots = m // tile.m + groups + 1 if cuts_rows else groups * cdiv(m, tile.m)
    uncut = (1, n, k) if cuts_rows else (m, n, 1)
    plan.launch(
        grouped_gemm_kernel, (slots * cdiv(n, tile.n),),
        a_ptr=a, b_ptr=b, out_ptr=out, ends_ptr=ends, a_strides=a_strides, b_strides=b_strides, out_strides=out_strides,
        M=m, N=n, K=k, groups=groups, CUTS_ROWS=cuts_rows,
        MULTIPLES_OF_8=multiples_of_8(target, *uncut, *a_strides, *b_strides, *out_strides),
        PRECISION=dot_precision(target, a.dtype, "matmul"), INDEX=index_type(a, b, out),
        **tile.options(target, a.dtype), debug=True, sanitize_overflow=False,
    )  # fmt: skip
