"""Convolution with one channel to a group, which leaves nothing for a dot to sum over.

A tile is a stretch of one line of output pixels by some channels. Windows are as in the general convolution. TAPS
neighbouring taps of a line are unrolled, so that their products are summed in registers.
"""

import triton
import triton.language as tl

from tilewright.kernels.shared.dot import share_of_steps, zeros_for
from tilewright.kernels.shared.epilogue import activate_and_store
from tilewright.kernels.shared.math import assume_multiples_of_8, cdiv, widen


@triton.jit
def _source_line(x_ptr, window, channels, line, tap_h):
    """Where a tap's source line starts, and whether it is in the image and not its padding."""
    h = line % window[0].positions * window[0].stride + window[0].start + tap_h * window[0].dilation
    inside = (h >= 0) & (h < window[0].size)
    return x_ptr + (line // window[0].positions * window[0].size + h * inside) * window[1].size * channels, inside


@triton.jit
def _load_tap(line_ptr, window, channels, offs_j, offs_c, tap_w):
    w = offs_j * window[1].stride + (window[1].start + tap_w * window[1].dilation)
    inside = (w >= 0) & (w < window[1].size)
    offsets = (tl.where(inside, w, 0) * channels)[:, None] + offs_c[None, :]
    return widen(tl.load(line_ptr + offsets, inside[:, None] & (offs_c < channels)[None, :], other=0))


@triton.jit
def depthwise_kernel(
    x_ptr, w_ptr, bias_ptr, out_ptr, pre_ptr, window, w_start, w_strides, out_layout, channels,
    ACTIVATION: tl.constexpr, PARAMETER: tl.constexpr, TAPS: tl.constexpr, MULTIPLES_OF_8: tl.constexpr,
    INDEX: tl.constexpr, BLOCK_J: tl.constexpr, BLOCK_C: tl.constexpr,
):  # fmt: skip
    """The weight's channels are contiguous. `out_layout` is a start, then image, row and column strides."""
    if MULTIPLES_OF_8 is not None:
        channels, w_start = assume_multiples_of_8((channels, w_start), MULTIPLES_OF_8, 0)
        w_strides, out_layout = (
            assume_multiples_of_8(w_strides, MULTIPLES_OF_8, 2),
            assume_multiples_of_8(out_layout, MULTIPLES_OF_8, 4),
        )
    tiles_j, tiles_c = cdiv(window[1].positions, BLOCK_J), cdiv(channels, BLOCK_C)
    program = tl.program_id(0).to(INDEX)
    offs_c = program % tiles_c * BLOCK_C + tl.arange(0, BLOCK_C)
    offs_j = program // tiles_c % tiles_j * BLOCK_J + tl.arange(0, BLOCK_J)
    line, in_c = program // (tiles_c * tiles_j), offs_c < channels
    # Pixels past the line's end repeat its last one, which is cheaper to read than a masked one.
    read_j = tl.minimum(offs_j, window[1].positions - 1)
    acc = zeros_for(x_ptr.dtype.element_ty, BLOCK_J, BLOCK_C)
    for tap_h in range(window[0].taps):
        line_ptr, inside = _source_line(x_ptr, window, channels, line, tap_h)
        for first_tap in range(0, window[1].taps * inside, TAPS):
            for tap in tl.static_range(TAPS):
                tap_w = first_tap + tap
                weights = tl.load(w_ptr + w_start + tap_h * w_strides[0] + tap_w * w_strides[1] + offs_c, in_c, other=0)
                acc += _load_tap(line_ptr, window, channels, read_j, offs_c, tap_w) * widen(weights)[None, :]
    if bias_ptr is not None:
        acc += tl.load(bias_ptr + offs_c, in_c, other=0).to(acc.dtype)[None, :]
    start = out_layout[0] + line // window[0].positions * out_layout[1] + line % window[0].positions * out_layout[2]
    offsets = start + offs_j[:, None] * out_layout[3] + offs_c[None, :]
    mask = (offs_j < window[1].positions)[:, None] & in_c[None, :]
    activate_and_store(acc, out_ptr, pre_ptr, offsets, mask, ACTIVATION, PARAMETER)


@triton.jit(do_not_specialize=["lines"])
def depthwise_weight_grad_kernel(
    x_ptr, grad_ptr, out_ptr, window, lines, channels, splits,
    TAPS: tl.constexpr, MULTIPLES_OF_8: tl.constexpr, INDEX: tl.constexpr, BLOCK_J: tl.constexpr, BLOCK_C: tl.constexpr,
):  # fmt: skip
    """The output is a contiguous (splits, tap rows, tap columns, channels)."""
    if MULTIPLES_OF_8 is not None:
        channels = assume_multiples_of_8((channels,), MULTIPLES_OF_8, 0)[0]
    taps, tiles_c = window[0].taps * window[1].taps, cdiv(channels, BLOCK_C)
    program = tl.program_id(0).to(INDEX)
    first_tap, program = program % (taps // TAPS) * TAPS, program // (taps // TAPS)
    offs_c, split = program % tiles_c * BLOCK_C + tl.arange(0, BLOCK_C), program // tiles_c
    sums = (zeros_for(x_ptr.dtype.element_ty, BLOCK_J, BLOCK_C),) * TAPS
    first, stop = share_of_steps(lines, split, splits)
    for line in range(first, stop):
        line_ptr, inside = _source_line(x_ptr, window, channels, line, first_tap // window[1].taps)
        for first_j in range(0, window[1].positions * inside, BLOCK_J):
            offs_j = first_j + tl.arange(0, BLOCK_J)
            in_j = (offs_j < window[1].positions)[:, None]
            grad_ptrs = grad_ptr + (line * window[1].positions + offs_j[:, None]) * channels + offs_c[None, :]
            grads = widen(tl.load(grad_ptrs, in_j & (offs_c < channels)[None, :], other=0))
            # Past the line's end the source is masked too, as 0 times an infinity there would be NaN.
            read_j = tl.where(offs_j < window[1].positions, offs_j, window[1].size - window[1].start)
            updated = ()
            for tap in tl.static_range(TAPS):
                x = _load_tap(line_ptr, window, channels, read_j, offs_c, first_tap % window[1].taps + tap)
                updated += (sums[tap] + x * grads,)
            sums = updated
    for tap in tl.static_range(TAPS):
        tl.store(
            out_ptr + (split * taps + first_tap + tap) * channels + offs_c, tl.sum(sums[tap], 0), offs_c < channels
        )
