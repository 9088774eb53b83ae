"""What the kernels of batch normalisation share.

A tensor is dense, and is seen as (outer, channels, inner): NCHW images are (N, C, H * W), and channels-last ones are
(N * H * W, C, 1). A program owns a block of channels and one part of their values, which is a run of tiles.
"""

import triton
import triton.language as tl

from tilewright.kernels.shared.math import assume_multiples_of_8, cdiv, divide, sqrt, widen


@triton.jit
def place_program(
    outer, channels, inner, steps, BLOCK: tl.constexpr, MULTIPLES_OF_8: tl.constexpr, INDEX: tl.constexpr
):
    """The sizes, the program's part and channels, and the range of its steps."""
    widths = (channels, inner)
    if MULTIPLES_OF_8 is not None:
        widths = assume_multiples_of_8(widths, MULTIPLES_OF_8, 0)
    sizes = (tl.cast(outer, INDEX), tl.cast(widths[0], INDEX), tl.cast(widths[1], INDEX))
    program, channel_blocks = tl.program_id(0).to(INDEX), cdiv(sizes[1], BLOCK[1])
    part = program // channel_blocks
    offs_c = program % channel_blocks * BLOCK[1] + tl.arange(0, BLOCK[1])
    last = tl.minimum((part + 1) * steps, cdiv(sizes[0], BLOCK[0]) * cdiv(sizes[2], BLOCK[2]))
    return sizes, part, offs_c, part * steps, last


@triton.jit
def tile_at(step, sizes, offs_c, BLOCK: tl.constexpr):
    """The tile's offsets and mask, and how many values of each channel it holds."""
    outer, channels, inner = sizes
    inner_blocks = cdiv(inner, BLOCK[2])
    first_o, first_i = step // inner_blocks * BLOCK[0], step % inner_blocks * BLOCK[2]
    offs_o = (first_o + tl.arange(0, BLOCK[0]))[:, None, None]
    offs_i = (first_i + tl.arange(0, BLOCK[2]))[None, None, :]
    offsets = (offs_o * channels + offs_c[None, :, None]) * inner + offs_i
    mask = (offs_o < outer) & (offs_c[None, :, None] < channels) & (offs_i < inner)
    return offsets, mask, tl.minimum(outer - first_o, BLOCK[0]) * tl.minimum(inner - first_i, BLOCK[2])


@triton.jit
def no_sums(dtype: tl.constexpr, BLOCK: tl.constexpr, FOLDS: tl.constexpr):
    """A CPU folds each tile at once, to one value a channel. A GPU's threads would have to meet for that."""
    # Triton 3.6 does not take the items of a constant tuple as a shape.
    OUTER: tl.constexpr = BLOCK[0]
    CHANNELS: tl.constexpr = BLOCK[1]
    INNER: tl.constexpr = BLOCK[2]
    if FOLDS:
        sums = tl.zeros([CHANNELS], tl.float64)
    else:
        sums = widen(tl.zeros([OUTER, CHANNELS, INNER], dtype))
    return sums


@triton.jit
def fold(values):
    """Sum each channel. A CPU would spend a scalar loop on summing an axis of one element."""
    if values.shape[0] == 1:
        totals = tl.reshape(tl.sum(values, 2), [values.shape[1]])
    elif values.shape[2] == 1:
        totals = tl.reshape(tl.sum(values, 0), [values.shape[1]])
    else:
        totals = tl.sum(tl.sum(values, 0), 1)
    return totals


@triton.jit
def _add_pairs(a, b, other_a, other_b):
    return a + other_a, b + other_b


@triton.jit
def add_tiles(sums_a, sums_b, a, b, FOLDS: tl.constexpr):
    """One reduction serves both sums, so what their terms share is computed once and stays in registers."""
    if FOLDS:
        a, b = tl.reduce((a, b), 2 if a.shape[0] == 1 else 0, _add_pairs)
        a, b = tl.reshape(a, sums_a.shape), tl.reshape(b, sums_b.shape)
    return sums_a + a, sums_b + b


@triton.jit
def channel_totals(sums, FOLDS: tl.constexpr):
    if not FOLDS:
        sums = fold(sums).to(tl.float64)
    return sums


@triton.jit
def load_channels(ptr, offs_c, channels):
    return widen(tl.load(ptr + offs_c, offs_c < channels, 1))


@triton.jit
def inverse_deviation(variance_ptr, eps, offs_c, channels):
    variance = load_channels(variance_ptr, offs_c, channels)
    root = sqrt(variance + tl.full([], eps, variance.dtype))
    return divide(tl.full(root.shape, 1, root.dtype), root)


@triton.jit
def load_transform(mean_ptr, variance_ptr, weight_ptr, bias_ptr, eps, offs_c, channels):
    """The terms of `(x - mean) * scale + shift`. Folding the mean into the shift would lose a small variance."""
    mean = load_channels(mean_ptr, offs_c, channels)
    scale = inverse_deviation(variance_ptr, eps, offs_c, channels)
    shift = tl.zeros_like(mean)
    if weight_ptr is not None:
        scale *= load_channels(weight_ptr, offs_c, channels)
    if bias_ptr is not None:
        shift = load_channels(bias_ptr, offs_c, channels)
    return mean[None, :, None], scale[None, :, None], shift[None, :, None]


@triton.jit
def through_activation(grad, centred, scale, shift, VALUE: tl.constexpr, BACKWARD: tl.constexpr, P: tl.constexpr):
    """The activation's input is computed again, which is cheaper than a load. VALUE is given if BACKWARD reads it."""
    if BACKWARD is not None:
        saved = centred * scale + shift
        if VALUE is not None:
            saved = VALUE(saved, P)
        grad = BACKWARD(grad, saved, P)
    return grad


@triton.jit
def load_field(
    partials_ptr, start, parts, channels, offs_c, FIELD: tl.constexpr, FIELDS: tl.constexpr, PARTS: tl.constexpr
):
    offs_p = (start + tl.arange(0, PARTS)).to(tl.int64)[:, None]
    mask = (offs_p < parts) & (offs_c[None, :] < channels)
    return tl.load(partials_ptr + (offs_p * FIELDS + FIELD) * channels + offs_c[None, :], mask, 0)


@triton.jit
def store_moved(old_ptrs, new_ptrs, value, momentum, moves, wanted):
    old = tl.load(old_ptrs, wanted, 0).to(tl.float64)
    new = tl.where(moves, momentum * value + (1 - momentum) * old, old)
    if new_ptrs.dtype.element_ty != tl.float64:
        new = new.to(tl.float32)
    tl.store(new_ptrs, new, wanted)
