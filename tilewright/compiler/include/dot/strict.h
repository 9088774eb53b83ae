/* What a strict dot does about the library's two shortcuts: skipping what is masked, and flushing subnormals. */
#pragma once
#include "lines.h"

#define EACH_VECTOR(x, lines) \
  for (i32 i = 0; i < lines; i++) \
    for (i32 at = x->firsts[i] & -LANES; at < x->stops[i]; at += LANES)

INLINE i32 count_lines(const operand *x, i32 side, i32 k) { return x->along_k ? side : k; }

INLINE int has_masks(const operand *x, i32 side, i32 k) {
  corner live = measure(x, count_lines(x, side, k));
  return !live.unmasked || (i64)live.lines * live.length != (i64)side * k;
}

INLINE int is_masked(const operand *x, i32 across, i32 along_k) {
  i32 line = x->along_k ? across : along_k, at = x->along_k ? along_k : across;
  return at < x->firsts[line] || at >= x->stops[line];
}

INLINE int is_finite(enum format format, const operand *x, i32 lines) {
  vector total = {0};
  EACH_VECTOR(x, lines) total += fetch(format, line_of(x, i), at) * 0;
  FOR_LANES if (total[l] != 0) return 0;
  return 1;
}

/* Zero times an infinity or a NaN is NaN. `c` has the strides of the `masked` operand's side, and of the other's. */
static void spread_nans(const operand *masked, i32 side, const operand *other, i32 other_side, i32 k, element *c,
                        i64 stride, i64 other_stride) {
  i32 lines = count_lines(other, other_side, k);
  if (!has_masks(masked, side, k) || WITH_STORED_FORMAT(other->format, is_finite, other, lines)) return;
  for (i32 i = 0; i < lines; i++)
    for (i32 at = other->firsts[i]; at < other->stops[i]; at++) {
      element product = WITH_STORED_FORMAT(other->format, fetch, line_of(other, i), at)[0] * 0;
      for (i32 across = 0; product != 0 && across < side; across++)
        if (is_masked(masked, across, other->along_k ? at : i))
          c[across * stride + (other->along_k ? i : at) * other_stride] = product;
    }
}

#if IS_PAIRED
static int has_subnormals(const operand *x, i32 lines) {
  typedef u16 halves __attribute__((vector_size(sizeof(vector))));
  halves found = {0};
  for (i32 i = 0; i < lines; i++)
    for (i32 at = x->firsts[i] / 2 & -LANES; 2 * at < x->stops[i]; at += LANES)
      found |= (halves)((halves)fetch(FORMAT_PAIRS, line_of(x, i), at) * 2 - 1 < 0xff);
  return bits_of((vi32)found != 0, LANES) != 0;
}
#endif
