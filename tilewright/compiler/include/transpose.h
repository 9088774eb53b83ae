/* Transposition of a LANES x LANES block of ELEMENT in registers. */
#pragma once
#include "vector.h"

typedef ELEMENT element;
typedef JOIN(v, ELEMENT) vector;
#define get JOIN(vget_, ELEMENT)
#define put JOIN(vput_, ELEMENT)

#define EVERY_OTHER(odd, l) (2 * (l) + (odd))
#define ALTERNATE(from, l) ((from) + (l) / 2 + (l) % 2 * LANES)
#define FROM_UPPER(d, l) ((l) & d ? LANES + (l) - d : (l))
#define FROM_LOWER(d, l) ((l) & d ? LANES + (l) : (l) + d)
#define SWAP_CORNERS(rows, d)                                        \
  UNROLLED for (int r = 0; r < LANES; r++) if (!(r & d)) {           \
    vector upper = rows[r], lower = rows[r + d];                     \
    rows[r] = SHUFFLE(upper, lower, EACH_LANE(FROM_UPPER, d));       \
    rows[r + d] = SHUFFLE(upper, lower, EACH_LANE(FROM_LOWER, d));   \
  }

INLINE void transpose_block(vector rows[LANES]) {
  SWAP_CORNERS(rows, 1)
#if LANES >= 4
  SWAP_CORNERS(rows, 2)
#endif
#if LANES >= 8
  SWAP_CORNERS(rows, 4)
#endif
#if LANES >= 16
  SWAP_CORNERS(rows, 8)
#endif
}
