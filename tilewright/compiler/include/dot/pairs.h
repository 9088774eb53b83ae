/* bfloat16 for processors that multiply it. They take two neighbours along K as one 32-bit pair, so the rest of the
   library sees pairs as its elements, and a K that is half as long. It only moves them, which keeps their bits. */
#pragma once
#include "lines.h"

#if EMULATED
/* What VDPBF16PS and BFDOT do, but for their rounding of subnormals and ties. */
INLINE vector multiply_pairs(vector sums, vector a, vector b) {
  sums += (vector)((vu32)a & 0xffff0000) * (vector)((vu32)b & 0xffff0000);
  return sums + (vector)((vu32)a << 16) * (vector)((vu32)b << 16);
}
#elif defined(__aarch64__)
INLINE vector multiply_pairs(vector sums, vector a, vector b) {
  __asm__(".arch_extension bf16\n bfdot %0.4s, %1.8h, %2.8h" : "+w"(sums) : "w"(a), "w"(b));
  return sums;
}
#else
INLINE vector multiply_pairs(vector sums, vector a, vector b) {
  __asm__("vdpbf16ps %2, %1, %0" : "+v"(sums) : "v"(a), "v"(b));
  return sums;
}
#endif

/* An operand with a line for each k has the halves of a pair in two lines. Both come widened to float32. */
INLINE vector joined(vector even, vector odd) { return (vector)((vu32)even >> 16 | (vu32)odd); }

INLINE vector fetch_pairs(const operand *x, i32 i, i32 at) {
  return joined(fetch(FORMAT_BF16, line_of(x, 2 * i), at), fetch(FORMAT_BF16, line_of(x, 2 * i + 1), at));
}

INLINE void copy_pairs(element *to, const operand *x, i32 i, i32 first, i32 stop) {
  line even = line_of(x, 2 * i), odd = line_of(x, 2 * i + 1);
  if (covers(FORMAT_BF16, even, first, ROUND_UP(stop)) && covers(FORMAT_BF16, odd, first, ROUND_UP(stop)))
    for (i32 j = first; j < stop; j += LANES)
      put(to + j - first, joined(fetch_whole(FORMAT_BF16, even.start, j), fetch_whole(FORMAT_BF16, odd.start, j)));
  else
    for (i32 j = first; j < stop; j += LANES) put(to + j - first, fetch_pairs(x, i, j));
}
