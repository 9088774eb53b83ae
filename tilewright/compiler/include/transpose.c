/* Transposition of a tile. Built once for each element size, with LANES elements to a machine register. */
#include "transpose.h"

/* Short rows lie end to end, so `count` vectors hold LANES of them. Each round sorts elements by one bit of their place. */
INLINE void from_short_rows(const int count, element *to, i64 to_stride, const element *from, i32 rows) {
  for (i32 i = 0; i < rows; i += LANES) {
    vector now[LANES], next[LANES];
    UNROLLED for (int v = 0; v < count; v++) now[v] = get(from + i * count + v * LANES);
    UNROLLED for (int round = 1; round < count; round *= 2) {
      UNROLLED for (int v = 0; v < count / 2; v++) {
        next[v] = SHUFFLE(now[2 * v], now[2 * v + 1], EACH_LANE(EVERY_OTHER, 0));
        next[v + count / 2] = SHUFFLE(now[2 * v], now[2 * v + 1], EACH_LANE(EVERY_OTHER, 1));
      }
      UNROLLED for (int v = 0; v < count; v++) now[v] = next[v];
    }
    UNROLLED for (int v = 0; v < count; v++) put(to + v * to_stride + i, now[v]);
  }
}

INLINE void into_short_rows(const int count, element *to, const element *from, i64 from_stride, i32 columns) {
  for (i32 j = 0; j < columns; j += LANES) {
    vector now[LANES], next[LANES];
    UNROLLED for (int v = 0; v < count; v++) now[v] = get(from + v * from_stride + j);
    UNROLLED for (int round = 1; round < count; round *= 2) {
      UNROLLED for (int v = 0; v < count / 2; v++) {
        next[2 * v] = SHUFFLE(now[v], now[v + count / 2], EACH_LANE(ALTERNATE, 0));
        next[2 * v + 1] = SHUFFLE(now[v], now[v + count / 2], EACH_LANE(ALTERNATE, LANES / 2));
      }
      UNROLLED for (int v = 0; v < count; v++) now[v] = next[v];
    }
    UNROLLED for (int v = 0; v < count; v++) put(to + j * count + v * LANES, now[v]);
  }
}

void transpose(element *to, i64 to_stride, const element *from, i64 from_stride, i32 rows, i32 columns) {
  UNROLLED for (int count = 2; count < LANES; count *= 2) {
    if (columns == count && from_stride == count && rows % LANES == 0) return from_short_rows(count, to, to_stride, from, rows);
    if (rows == count && to_stride == count && columns % LANES == 0) return into_short_rows(count, to, from, from_stride, columns);
  }
  if (rows % LANES || columns % LANES) {
    for (i32 j = 0; j < columns; j++)
      for (i32 i = 0; i < rows; i++) to[j * to_stride + i] = from[i * from_stride + j];
    return;
  }
  for (i32 j = 0; j < columns; j += LANES)
    for (i32 i = 0; i < rows; i += LANES) {
      vector block[LANES];
      UNROLLED FOR_LANES block[l] = get(from + (i + l) * from_stride + j);
      transpose_block(block);
      UNROLLED FOR_LANES put(to + (j + l) * to_stride + i, block[l]);
    }
}
