/* Loads and stores of a vector whose addresses are known only at run time. They are often adjacent all the same.
   A lane lies at `base` plus a 32-bit count of elements, or plus a 64-bit count of bytes. */
#pragma once
#include "memory.h"

#define ALL_LANES ((1u << LANES) - 1)
#define EACH_SET(bits) for (u32 left = bits, l; left && (l = __builtin_ctz(left), 1); left &= left - 1)

/* Whether the wanted lanes are `step` elements apart, counting from the first. */
INLINE int are_spaced_i32(vi32 offsets, vi32 mask, i32 step, i32 size) {
  return !lane_bits((offsets != offsets[0] + LANE_INDICES * step) & mask) && offsets[0] < __INT32_MAX__ - LANES;
}
INLINE int are_spaced_i64(vi64 offsets, vi32 mask, i32 step, i32 size) {
  return !lane_bits(vne_i64(offsets, offsets[0] + CONVERT(LANE_INDICES * (step * size), vi64)) & mask);
}
INLINE i64 bytes_i32(i32 offset, i64 size) { return offset * size; }
INLINE i64 bytes_i64(i64 offset, i64 size) { return offset; }

#define ADJACENT_BY_LANE(U)                                       \
  INLINE v##U get_wanted_##U(const U *p, u32 bits) {              \
    if (bits == ALL_LANES) return vget_##U(p);                    \
    U raw[LANES] = {0};                                           \
    EACH_SET(bits) raw[l] = p[l];                                 \
    return vget_##U(raw);                                         \
  }                                                               \
  INLINE void put_wanted_##U(U *p, v##U raw, u32 bits) {          \
    if (bits == ALL_LANES) vput_##U(p, raw);                      \
    else EACH_SET(bits) p[l] = raw[l];                            \
  }
#ifdef AVX512
#define ADJACENT_BY_MASK(U, move)                                                            \
  INLINE v##U get_wanted_##U(const U *p, u32 bits) { return get_lanes_##U(p, bits); }        \
  INLINE void put_wanted_##U(U *p, v##U raw, u32 bits) {                                     \
    __asm__(move " %1, %0%{%2%}" : "+m"(*(unaligned_##U *)p) : "v"(raw), "Yk"((u16)bits));   \
  }
ADJACENT_BY_MASK(u8, "vmovdqu8") ADJACENT_BY_MASK(u16, "vmovdqu16") ADJACENT_BY_MASK(u32, "vmovdqu32")
#else
ADJACENT_BY_LANE(u8) ADJACENT_BY_LANE(u16) ADJACENT_BY_LANE(u32)
#endif
ADJACENT_BY_LANE(u64)

/* What an unwanted lane gets is left open. */
#define IRREGULAR(U, T)                                                                                       \
  OUTLINE v##U get_each_##U##_##T(i64 base, v##T offsets, u32 bits) {                                         \
    v##U raw = {0};                                                                                           \
    if (bits == ALL_LANES) UNROLLED FOR_LANES raw[l] = *(U *)(base + bytes_##T(offsets[l], sizeof(U)));       \
    else EACH_SET(bits) raw[l] = *(U *)(base + bytes_##T(offsets[l], sizeof(U)));                             \
    return raw;                                                                                               \
  }                                                                                                           \
  INLINE v##U gather_##U##_##T(i64 base, v##T offsets, vi32 mask) {                                           \
    const U *first = (U *)(base + bytes_##T(offsets[0], sizeof(U)));                                          \
    u32 bits = lane_bits(mask);                                                                               \
    if (are_spaced_##T(offsets, mask, 1, sizeof(U))) return get_wanted_##U(first, bits);                      \
    if (are_spaced_##T(offsets, mask, 0, sizeof(U)) && bits) return splat_##U(*first);                        \
    return get_each_##U##_##T(base, offsets, bits);                                                           \
  }                                                                                                           \
  INLINE void scatter_##U##_##T(i64 base, v##T offsets, vi32 mask, v##U raw) {                                \
    u32 bits = lane_bits(mask);                                                                               \
    if (are_spaced_##T(offsets, mask, 1, sizeof(U)))                                                          \
      put_wanted_##U((U *)(base + bytes_##T(offsets[0], sizeof(U))), raw, bits);                              \
    else EACH_SET(bits) *(U *)(base + bytes_##T(offsets[l], sizeof(U))) = raw[l];                             \
  }
#define BOTH_OFFSETS(U) IRREGULAR(U, i32) IRREGULAR(U, i64)
BOTH_OFFSETS(u8) BOTH_OFFSETS(u16) BOTH_OFFSETS(u32) BOTH_OFFSETS(u64)
