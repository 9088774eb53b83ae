/* Products of one or two long rows, which would not pay for packing B. */
#pragma once
#include "lines.h"

#define FEW_ROWS 2
#define STREAMS 8
#define SHORT_CHAIN 16

#define SHORT_LINE_BYTES 512
#define LINES_AHEAD 16

/* Lines of a few cache lines each are over before the hardware has found them. They are usually evenly spaced. */
INLINE i64 distance_ahead(enum format format, const operand *b, i32 line, i32 length) {
  return length * size_of(format) <= SHORT_LINE_BYTES ? LINES_AHEAD * (b->starts[line + 1] - b->starts[line]) : 0;
}

INLINE vector fetch_and_prefetch(enum format format, i64 start, i32 at, i64 ahead) {
  if (ahead) __builtin_prefetch((char *)start + at * size_of(format) + ahead, 0, 2);
  return fetch_whole(format, start, at);
}

/* A row of A times a B whose lines run along K: a sum in each lane for each line, and one transposition to add them up. */
INLINE void row_times_columns(enum format format, element *c, const element *a, const operand *b, i32 j, i32 n, i32 k,
                              i32 unmasked) {
  vector sums[LANES];
  if (unmasked && j + LANES <= n && k % (2 * LANES) == 0) {
    /* Memory delivers several lines at once faster than one after the other. */
    enum { TOGETHER = LANES < REGISTERS / 4 ? LANES : REGISTERS / 4 };
    i64 ahead = distance_ahead(format, b, j, k);
    for (int first = 0; first < LANES; first += TOGETHER) {
      vector chains[TOGETHER][2] = {0};
      for (i32 i = 0; i < k; i += 2 * LANES) UNROLLED for (int l = 0; l < TOGETHER; l++) UNROLLED for (int v = 0; v < 2; v++)
        chains[l][v] += get(a + i + v * LANES) * fetch_and_prefetch(format, b->starts[j + first + l], i + v * LANES, ahead);
      UNROLLED for (int l = 0; l < TOGETHER; l++) sums[first + l] = chains[l][0] + chains[l][1];
    }
  } else FOR_LANES {
    line line = j + l < n ? line_of(b, j + l) : (struct line){0};
    vector chains[2] = {0};
    for (i32 i = 0; i < k; i += LANES) {
      vector sum = chains[0] + get(a + i) * fetch(format, line, i);
      chains[0] = chains[1], chains[1] = sum;
    }
    sums[l] = chains[0] + chains[1];
  }
  transpose_block(sums);
  UNROLLED for (int half = LANES / 2; half; half /= 2) UNROLLED for (int l = 0; l < half; l++) sums[l] += sums[l + half];
  put(c + j, get(c + j) + sums[0]);
}

/* A row of A times the lines [i, i + STREAMS) of a B that has a line for each k. */
INLINE void row_times_lines(enum format format, element *sums, const element *a, const operand *b, i32 i, i32 n, i32 k,
                            i32 unmasked) {
  i32 j = 0;
  if (unmasked && i + STREAMS <= k)
    for (i64 ahead = distance_ahead(format, b, i, n); j + LANES <= n; j += LANES) {
      vector sum = {0};
      UNROLLED for (int l = 0; l < STREAMS; l++) sum += a[i + l] * fetch_and_prefetch(format, b->starts[i + l], j, ahead);
      put(sums + j, get(sums + j) + sum);
    }
  for (; j < n; j += LANES) {
    vector sum = {0};
    for (i32 at = i; at < min_i32(k, i + STREAMS); at++) sum += a[at] * fetch(format, line_of(b, at), j);
    put(sums + j, get(sums + j) + sum);
  }
}

INLINE void multiply_few_rows(enum format format, element *c, i64 c_stride, const element *rows, const operand *b, i32 m,
                              i32 n, i32 k, i32 unmasked, element *sums) {
  if (b->along_k) {
    for (i32 j = 0; j < n; j += LANES)
      for (i32 r = 0; r < m; r++) row_times_columns(format, c + r * c_stride, rows + r * ROUND_UP(k), b, j, n, k, unmasked);
    return;
  }
  /* Sums of sums of short chains round as little as a BLAS library's. */
  for (i32 first = 0; first < k; first += STREAMS * SHORT_CHAIN) {
    for (i32 j = 0; j < m * ROUND_UP(n); j += LANES) put(sums + j, (vector){0});
    for (i32 i = first; i < min_i32(k, first + STREAMS * SHORT_CHAIN); i += STREAMS)
      for (i32 r = 0; r < m; r++) row_times_lines(format, sums + r * ROUND_UP(n), rows + r * ROUND_UP(k), b, i, n, k, unmasked);
    for (i32 r = 0; r < m; r++)
      for (i32 j = 0; j < n; j += LANES) put(c + r * c_stride + j, get(c + r * c_stride + j) + get(sums + r * ROUND_UP(n) + j));
  }
}
