"""Direct convolution over dense channels-last tensors, as an implicit GEMM with no im2col buffer.

With MERGED, the taps along the width lie side by side in the source, and one run of the reduction spans them all.
That keeps a dot busy when channels are few.
"""

import triton
import triton.language as tl

from tilewright.kernels.dense.conv.geometry import locate_line, locate_tap_line
from tilewright.kernels.shared.dot import accumulate, locate_tile, share_of_steps, zeros_for
from tilewright.kernels.shared.epilogue import activate_and_store
from tilewright.kernels.shared.math import assume_multiples_of_8, cdiv


@triton.jit
def _coordinates(pixel, pixels, window):
    """Pixels past the last one repeat it, so that no address leaves the tensor."""
    pixel = tl.minimum(pixel, pixels - 1)
    line = pixel // window.across.positions
    image, d, i = locate_line(line, window)
    return image, d, i, pixel - line * window.across.positions


@triton.jit
def _locate_run(number, window, MERGED: tl.constexpr):
    """The slice, the row and the column of a run's first tap."""
    line, tap_w = number, 0
    if not MERGED:
        line, tap_w = number // window.across.taps, number % window.across.taps
    tap_d, tap_h = locate_tap_line(line, window)
    return tap_d, tap_h, tap_w


@triton.jit
def _count_runs(window, MERGED: tl.constexpr):
    runs = window.down.taps if MERGED else window.down.taps * window.across.taps
    if window.deep is not None:
        runs *= window.deep.taps
    return runs


@triton.jit
def _clamp(coordinate, size):
    inside = tl.maximum(tl.minimum(coordinate, size - 1), 0)
    return inside, inside == coordinate


@triton.jit
def _load_patches(x_ptr, window, channels, where, wanted, tap, offs_run, run, MERGED: tl.constexpr):
    """A row for each pixel: the source under one tap, or under a line of them. `channels` counts all groups."""
    image, d, i, j = where
    tap_d, tap_h, tap_w = tap
    if window.deep is not None:
        d, inside = _clamp(d * window.deep.stride + window.deep.start + tap_d * window.deep.dilation, window.deep.size)
        image, wanted = image * window.deep.size + d, wanted & inside
    h, h_shift = i * window.down.stride, window.down.start + tap_h * window.down.dilation
    w, w_shift = j * window.across.stride, window.across.start + tap_w * window.across.dilation
    # Along an axis without padding a tap only moves the pointer, and the rest is the same in every step.
    if window.down.bound is None:
        x_ptr += tl.cast(h_shift, i.dtype) * window.across.size * channels
    else:
        h, inside = _clamp(h + h_shift, window.down.bound)
        wanted &= inside
    mask = (offs_run < run)[None, :]
    if window.across.bound is None:
        x_ptr += tl.cast(w_shift, i.dtype) * channels
    elif MERGED:
        w += w_shift
        along = (w * channels)[:, None] + offs_run[None, :]
        mask &= (along >= 0) & (along < window.across.bound * channels)
    else:
        w, inside = _clamp(w + w_shift, window.across.bound)
        wanted &= inside
    first = ((image * window.down.size + h) * window.across.size + w) * channels
    return tl.load(x_ptr + first[:, None] + offs_run[None, :], wanted[:, None] & mask, other=0)


@triton.jit
def _load_step(source, step, MERGED: tl.constexpr, SCATTERED: tl.constexpr):
    x_ptr, weights, window, channels, depth, run, where, in_m, in_n, offs_k = source
    w_ptrs, stride_wd, stride_wh, stride_ww, stride_wk = weights
    chunks = cdiv(run, offs_k.shape[0])
    number = step // chunks
    offs_run = (step - number * chunks) * offs_k.shape[0] + offs_k
    tap = _locate_run(number, window, MERGED)
    patches = _load_patches(x_ptr, window, channels, where, in_m, tap, offs_run, run, MERGED)
    if SCATTERED:
        run_tap = offs_run // depth
        rows = run_tap * stride_ww + (offs_run - run_tap * depth) * stride_wk
    else:
        rows = offs_run * stride_wk
    w_ptrs += tap[0] * stride_wd + tap[1] * stride_wh + tap[2] * stride_ww
    return patches, tl.load(w_ptrs + rows[:, None], (offs_run < run)[:, None] & in_n[None, :], other=0)


@triton.jit
def _load_tap(source, step):
    return _load_step(source, step, False, False)


@triton.jit
def _load_line(source, step):
    return _load_step(source, step, True, False)


@triton.jit
def _load_line_of_scattered_weights(source, step):
    return _load_step(source, step, True, True)


# Triton specialises what a tuple holds whatever it is told, so naming one saves variants only on a CPU.
@triton.jit(do_not_specialize=["pixels", "window", "out_layout"])
def conv_kernel(
    x_ptr, w_ptr, bias_ptr, out_ptr, pre_ptr, window, w_layout, out_layout, plane, pixels, groups, depth, width,
    ACTIVATION: tl.constexpr, PARAMETER: tl.constexpr, MERGED: tl.constexpr, SCATTERED: tl.constexpr,
    MULTIPLES_OF_8: tl.constexpr, PRECISION: tl.constexpr,
    INDEX: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    """Each group turns `depth` source channels into `width` output channels.

    SCATTERED says that a merged run's weights are not evenly spaced. Without an `out_layout`, the output is a
    contiguous NCHW, whose images have `plane` pixels.
    """
    if MULTIPLES_OF_8 is not None:
        depth, width = assume_multiples_of_8((depth, width), MULTIPLES_OF_8, 0)
        w_layout = assume_multiples_of_8(w_layout, MULTIPLES_OF_8, 2)
        out_layout = assume_multiples_of_8(out_layout, MULTIPLES_OF_8, 9)
    w_start, stride_wh, stride_ww, stride_wk, stride_wn, stride_wg, stride_wd = w_layout
    tiles_m, tiles_n = cdiv(pixels, BLOCK_M), cdiv(width, BLOCK_N)
    program = tl.program_id(0).to(INDEX)
    group = program % groups
    tile_m, tile_n = locate_tile(program // groups, tiles_m, tiles_n)
    offs_m = tile_m * BLOCK_M + tl.arange(0, BLOCK_M)
    offs_n = tile_n * BLOCK_N + tl.arange(0, BLOCK_N)
    where = _coordinates(offs_m, pixels, window)
    in_m, in_n = offs_m < pixels, offs_n < width
    run = depth * window.across.taps if MERGED else depth
    steps = _count_runs(window, MERGED) * cdiv(run, BLOCK_K)
    w_ptrs = w_ptr + w_start + group * stride_wg + offs_n[None, :] * stride_wn
    weights = (w_ptrs, stride_wd, stride_wh, stride_ww, stride_wk)
    offs_k = tl.arange(0, BLOCK_K).to(INDEX)
    source = (x_ptr + group * depth, weights, window, groups * depth, depth, run, where, in_m, in_n, offs_k)
    LOAD: tl.constexpr = _load_line_of_scattered_weights if SCATTERED else _load_line if MERGED else _load_tap
    acc = accumulate(zeros_for(x_ptr.dtype.element_ty, BLOCK_M, BLOCK_N), 0, steps, LOAD, source, PRECISION)
    channel = group * width + offs_n
    if bias_ptr is not None:
        acc += tl.load(bias_ptr + channel, in_n, other=0).to(acc.dtype)[None, :]
    if out_layout is None:
        # Within one image, a channel's pixels are contiguous.
        start = tile_m * BLOCK_M
        for image in range(start // plane, cdiv(tl.minimum(start + BLOCK_M, pixels), plane)):
            within = (offs_m - image * plane)[:, None]
            offsets = (image * groups * width + channel[None, :]) * plane + within
            mask = (within >= 0) & (within < plane) & in_n[None, :]
            activate_and_store(acc, out_ptr, pre_ptr, offsets, mask, ACTIVATION, PARAMETER)
    else:
        out_start, stride_image, stride_row, stride_column, stride_slice = out_layout
        images, d, i, j = where
        first = out_start + images * stride_image + d * stride_slice + i * stride_row + j * stride_column
        mask = in_m[:, None] & in_n[None, :]
        activate_and_store(acc, out_ptr, pre_ptr, first[:, None] + channel[None, :], mask, ACTIVATION, PARAMETER)


@triton.jit
def _load_pixels(source, step, MERGED: tl.constexpr):
    x_ptr, grad_ptrs, window, channels, grad_channels, pixels, tap, offs_run, run, in_m, offs_k = source
    pixel = step * offs_k.shape[0] + offs_k
    wanted = pixel < pixels
    grads = tl.load(grad_ptrs + pixel[None, :] * grad_channels, in_m[:, None] & wanted[None, :], other=0)
    where = _coordinates(pixel, pixels, window)
    return grads, _load_patches(x_ptr, window, channels, where, wanted, tap, offs_run, run, MERGED)


@triton.jit
def _load_pixels_of_tap(source, step):
    return _load_pixels(source, step, False)


@triton.jit
def _load_pixels_of_line(source, step):
    return _load_pixels(source, step, True)


@triton.jit
def _load_pixels_of_line_transposed(source, step):
    grads, patches = _load_pixels(source, step, True)
    return patches.T, grads.T


@triton.jit(do_not_specialize=["pixels", "window"])
def weight_grad_kernel(
    x_ptr, grad_ptr, out_ptr, window, pixels, groups, depth, width, splits,
    MERGED: tl.constexpr, TRANSPOSED: tl.constexpr, MULTIPLES_OF_8: tl.constexpr, PRECISION: tl.constexpr,
    INDEX: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    """The output is a contiguous (splits, groups * width, taps, depth).

    With TRANSPOSED, which needs MERGED, the output channels are the product's columns.
    """
    if MULTIPLES_OF_8 is not None:
        depth, width = assume_multiples_of_8((depth, width), MULTIPLES_OF_8, 0)
    run = depth * window.across.taps if MERGED else depth
    runs = _count_runs(window, MERGED)
    tiles_m, tiles_n = cdiv(width, BLOCK_M), cdiv(run, BLOCK_N)
    # Neighbouring programs read the same pixels.
    program = tl.program_id(0).to(INDEX)
    tap, program = program % runs, program // runs
    tile_n, program = program % tiles_n, program // tiles_n
    tile_m, program = program % tiles_m, program // tiles_m
    group, split = program % groups, program // groups
    offs_m = tile_m * BLOCK_M + tl.arange(0, BLOCK_M)
    offs_run = tile_n * BLOCK_N + tl.arange(0, BLOCK_N)
    channel = group * width + offs_m
    source = (
        x_ptr + group * depth, grad_ptr + channel[:, None], window, groups * depth, groups * width, pixels,
        _locate_run(tap, window, MERGED), offs_run, run, offs_m < width, tl.arange(0, BLOCK_K).to(INDEX),
    )  # fmt: skip
    first, stop = share_of_steps(cdiv(pixels, BLOCK_K), split, splits)
    dtype: tl.constexpr = x_ptr.dtype.element_ty
    if TRANSPOSED:
        acc = zeros_for(dtype, BLOCK_N, BLOCK_M)
        acc = accumulate(acc, first, stop, _load_pixels_of_line_transposed, source, PRECISION).T
    else:
        LOAD: tl.constexpr = _load_pixels_of_line if MERGED else _load_pixels_of_tap
        acc = accumulate(zeros_for(dtype, BLOCK_M, BLOCK_N), first, stop, LOAD, source, PRECISION)
    rows = ((split * groups * width + channel) * runs + tap) * run
    out_ptrs, mask = out_ptr + rows[:, None] + offs_run[None, :], (offs_m < width)[:, None] & (offs_run < run)[None, :]
    tl.store(out_ptrs, acc, mask)
