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

/* An operand whose lines run along K already holds pairs. This counts its masks in them, in the tables given. A line
   whose mask splits a pair is copied. Returns the end of the copies. */
static element *count_in_pairs(operand *x, i32 lines, i32 *restrict firsts, i32 *restrict stops, element *copies) {
  for (i32 i = 0; i < lines; i += LANES) {
    vi32 first = vget_i32(x->firsts + i), stop = vget_i32(x->stops + i);
    vi32 is_live = first < stop, is_split = is_live & -((first | stop) & 1);
    vput_i32(firsts + i, first >> 1 & is_live & ~is_split);
    vput_i32(stops + i, (stop + 1) >> 1 & is_live);
    for (u32 bits = bits_of(is_split, lines - i); bits; bits &= bits - 1) {
      i32 number = i + __builtin_ctz(bits), halves = 2 * ROUND_UP(stops[number]);
      line line = line_of(x, number);
      for (i32 j = 0; j < halves; j += LANES)
        vput_u16((u16 *)copies + j, get_some_u16((const u16 *)line.start + j, line.first - j, line.stop - j));
      x->starts[number] = (i64)copies, copies += halves / 2;
    }
  }
  x->firsts = firsts, x->stops = stops, x->format = FORMAT_REGISTER;
  return copies;
}

/* An operand with a line for each k has the halves of a pair in two lines. Both come widened to float32. */
INLINE vector joined(vector even, vector odd) { return (vector)((vu32)even >> 16 | (vu32)odd); }

INLINE vector fetch_pairs(const operand *x, i32 i, i32 at) {
  return joined(fetch(FORMAT_BF16, line_of(x, 2 * i), at), fetch(FORMAT_BF16, line_of(x, 2 * i + 1), at));
}

INLINE void copy_pairs(element *to, const operand *x, i32 i, i32 first, i32 stop) {
  line even = line_of(x, 2 * i), odd = line_of(x, 2 * i + 1);
  if (covers(even, first, ROUND_UP(stop)) && covers(odd, first, ROUND_UP(stop)))
    for (i32 j = first; j < stop; j += LANES)
      put(to + j - first, joined(fetch_whole(FORMAT_BF16, even.start, j), fetch_whole(FORMAT_BF16, odd.start, j)));
  else
    for (i32 j = first; j < stop; j += LANES) put(to + j - first, fetch_pairs(x, i, j));
}
