/* Copies of the operands, widened and with zeros for what is masked, in the order that the microkernel reads. */
#pragma once
#include "microkernels.h"

#define PREFETCH_LINES 8
/* Steps are joined up to this many elements along K. The compiler knows it too, in dot.py. */
#define DEEPEST 320

INLINE void prefetch_line(const operand *x, i32 i, i64 bytes) {
  for (i64 offset = 0; offset < bytes; offset += 64) __builtin_prefetch((char *)x->starts[i] + offset);
}

#if IS_PAIRED
INLINE void prefetch_pairs(const operand *x, i32 i, i32 length) {
  prefetch_line(x, 2 * i, 2 * length), prefetch_line(x, 2 * i + 1, 2 * length);
}

INLINE void copy_lines(enum format format, element *to, i64 stride, const operand *x, i32 length, i32 k, i32 unmasked) {
  for (i32 i = 0; i < k; i++) {
    if (i + PREFETCH_LINES < k) prefetch_pairs(x, i + PREFETCH_LINES, length);
    copy_pairs(to + i * stride, x, i, 0, length);
  }
}

INLINE void pack_panels(enum format format, element *panels, const operand *b, i32 n, i32 k, i32 unmasked) {
  for (i32 i = 0; i < k; i++) {
    if (i + PREFETCH_LINES < k) prefetch_pairs(b, i + PREFETCH_LINES, n);
    for (i32 j = 0; j < n; j += PANEL) {
      i32 width = min_i32(PANEL, ROUND_UP(n) - j);
      copy_pairs(panels + (i64)j * k + i * width, b, i, j, j + width);
    }
  }
}
#else
INLINE void copy_short_lines(enum format format, const int vectors, element *to, i64 stride, const i64 *starts, i32 length, i32 k) {
  for (i32 i = 0; i < k; i++, to += stride) {
    line line = {starts[i], 0, length};
    UNROLLED for (int v = 0; v < vectors - 1; v++) put(to + v * LANES, fetch_whole(format, line.start, v * LANES));
    put(to + (vectors - 1) * LANES, fetch(format, line, (vectors - 1) * LANES));
  }
}

/* The first `length` elements of k lines, `stride` apart. */
INLINE void copy_lines(enum format format, element *to, i64 stride, const operand *x, i32 length, i32 k, i32 unmasked) {
  if (unmasked && format == FORMAT_REGISTER) UNROLLED for (int vectors = 1; vectors <= 4; vectors++)
    if (ROUND_UP(length) == vectors * LANES) return copy_short_lines(format, vectors, to, stride, x->starts, length, k);
  for (i32 i = 0; i < k; i++) {
    if (length > PANEL && i + PREFETCH_LINES < k) prefetch_line(x, i + PREFETCH_LINES, length * size_of(format));
    copy_line(format, to + i * stride, line_of(x, i), 0, length);
  }
}

/* The panel that starts at column j lies at j * k, and holds k rows of up to PANEL elements. */
INLINE void pack_panels(enum format format, element *panels, const operand *b, i32 n, i32 k, i32 unmasked) {
  if (n <= PANEL) return copy_lines(format, panels, ROUND_UP(n), b, n, k, unmasked);
  for (i32 i = 0; i < k; i++) {
    line line = line_of(b, i);
    if (i + PREFETCH_LINES < k) prefetch_line(b, i + PREFETCH_LINES, n * size_of(format));
    i32 j = 0;
    for (i32 whole = line.first ? 0 : line.stop; j + PANEL <= whole; j += PANEL) {
      element *to = panels + (i64)j * k + i * PANEL;
      UNROLLED for (int v = 0; v < PANEL; v += LANES) put(to + v, fetch_whole(format, line.start, j + v));
    }
    for (; j < n; j += PANEL) {
      i32 width = min_i32(PANEL, ROUND_UP(n) - j);
      copy_line(format, panels + (i64)j * k + i * width, line, j, j + width);
    }
  }
}
#endif

INLINE void pack_panels_transposing(enum format format, element *panels, const operand *b, i32 n, i32 k, i32 unmasked) {
  for (i32 j = 0; j < n; j += LANES) {
    i32 panel = j / PANEL * PANEL, width = min_i32(PANEL, ROUND_UP(n) - panel), whole = j + LANES <= n ? k : 0;
    element *to = panels + (i64)panel * k + j - panel;
    for (i32 l = 0; l < LANES && whole && !unmasked; l++)
      whole = b->firsts[j + l] ? 0 : min_i32(whole, b->stops[j + l] / masks_per_element(format));
    i32 i = 0, ahead = j + 2 * LANES <= n ? j + LANES : j;
    vector block[LANES];
    for (; i < whole && whole >= LANES; i += LANES) {
      /* The last block may overlap the one before. */
      i = min_i32(i, whole - LANES);
      UNROLLED FOR_LANES {
        block[l] = fetch_whole(format, b->starts[j + l], i);
        __builtin_prefetch((char *)b->starts[ahead + l] + i * size_of(format), 0, 2);
      }
      transpose_block(block);
      UNROLLED FOR_LANES put(to + (i + l) * width, block[l]);
    }
    for (; i < k; i += LANES) {
      vector edge[LANES];
      FOR_LANES edge[l] = j + l < n ? fetch(format, line_of(b, j + l), i) : (vector){0};
      transpose_block(edge);
      for (i32 l = 0; l < min_i32(LANES, k - i); l++) put(to + (i + l) * width, edge[l]);
    }
  }
}

/* For TWO_STEPS. */
static void interleave_rows(element *panel, i32 k) {
  for (i32 i = 0; i < k * LANES; i += 2 * LANES) {
    vector upper = get(panel + i), lower = get(panel + i + LANES);
    put(panel + i, SHUFFLE(upper, lower, EACH_LANE(ALTERNATE, 0)));
    put(panel + i + LANES, SHUFFLE(upper, lower, EACH_LANE(ALTERNATE, LANES / 2)));
  }
}

/* Copies those of the lines [first, stop) that are narrow or lack some of the `length` that their masks count, and points
   them to their copies. Empty lines are left alone unless they are `needed`. Returns the end of the copies. */
INLINE element *copy_narrow_or_masked(enum format format, element *restrict copies, i64 stride, const operand *x, i32 first,
                                      i32 stop, i32 length, i32 needed) {
  static const element zeros[DEEPEST];
  i32 elements = (length + masks_per_element(format) - 1) / masks_per_element(format);
  for (i32 i = first; i < stop; i += LANES) {
    vi32 firsts = vget_i32(x->firsts + i), stops = vget_i32(x->stops + i), copied = (firsts < stops) | -needed;
    if (!is_narrow(format)) copied &= (firsts > 0) | (stops < length);
    for (u32 bits = bits_of(copied, stop - i); bits; bits &= bits - 1) {
      i32 number = i + __builtin_ctz(bits);
      line line = line_of(x, number);
      if (line.first >= line.stop && elements <= DEEPEST) {
        x->starts[number] = (i64)zeros;
        continue;
      }
      copy_line(format, copies, line, 0, elements);
      x->starts[number] = (i64)copies, copies += stride;
    }
  }
  return copies;
}
