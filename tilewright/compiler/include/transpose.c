/* Transposition of a tile. Built once for each element size, with LANES elements to a machine register. */
#include "transpose.h"

void transpose(element *to, i64 to_stride, const element *from, i64 from_stride, i32 rows, i32 columns) {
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
