/* Loads and stores of each element type. A `_some` form touches only the lanes in [first, stop), and either bound may
   lie outside the vector. So does a `_masked` form, which does not first ask whether that is all of them. */
#pragma once
#include "narrow.h"

INLINE vi32 lanes_between(i32 first, i32 stop) {
  return vle_i32(splat_i32(first), LANE_INDICES) & vlt_i32(LANE_INDICES, splat_i32(stop));
}

/* A bit for each lane of a mask. */
INLINE u32 lane_bits(vi32 mask) {
  u32 bits = 0;
#if defined(AVX512)
  u16 lanes;
  __asm__("vptestmd %1, %1, %0" : "=Yk"(lanes) : "v"(mask));
  bits = lanes;
#elif defined(AVX2)
  __asm__("vmovmskps %1, %0" : "=r"(bits) : "x"(mask));
#else
  FOR_LANES bits |= (mask[l] & 1) << l;
#endif
  return bits;
}

/* Asks for what lies ahead, so that arithmetic and memory overlap. The hardware stops at the end of each page. */
INLINE i64 streamed(i64 address, i64 ahead) {
  __builtin_prefetch((char *)address + ahead, 0, 2);
  return address;
}

#define SOME_BY_LANE(U)                                                            \
  OUTLINE v##U get_some_##U(const U *p, i32 first, i32 stop) {                     \
    v##U raw = {0};                                                                \
    for (i32 l = max_i32(first, 0); l < min_i32(stop, LANES); l++) raw[l] = p[l];  \
    return raw;                                                                    \
  }                                                                                \
  OUTLINE void put_some_##U(U *p, v##U raw, i32 first, i32 stop) {                 \
    for (i32 l = max_i32(first, 0); l < min_i32(stop, LANES); l++) p[l] = raw[l];  \
  }

/* The positions rise by one from lane to lane, and the lengths are all the same. */
#define BELOW_BY_LANE(U) \
  INLINE v##U get_below_##U(const U *p, vi32 positions, vi32 lengths) { return get_some_##U(p, 0, lengths[0] - positions[0]); }

#if defined(AVX512)
INLINE u16 lanes_below(vi32 positions, vi32 lengths) {
  u16 mask;
  __asm__("vpcmpgtd %1, %2, %0" : "=Yk"(mask) : "v"(positions), "v"(lengths));
  return mask;
}
INLINE u16 bits_below(i32 lane) { return (1u << min_i32(max_i32(lane, 0), LANES)) - 1; }
#define SOME_BY_MASK(U, move)                                                                          \
  INLINE v##U get_lanes_##U(const U *p, u16 mask) {                                                    \
    v##U raw;                                                                                          \
    __asm__(move " %1, %0%{%2%}%{z%}" : "=v"(raw) : "m"(*(const unaligned_##U *)p), "Yk"(mask));       \
    return raw;                                                                                        \
  }                                                                                                    \
  INLINE v##U get_some_##U(const U *p, i32 first, i32 stop) {                                          \
    return get_lanes_##U(p, bits_below(stop) & ~bits_below(first));                                    \
  }                                                                                                    \
  INLINE v##U get_below_##U(const U *p, vi32 positions, vi32 lengths) {                                \
    return get_lanes_##U(p, lanes_below(positions, lengths));                                          \
  }                                                                                                    \
  INLINE void put_some_##U(U *p, v##U raw, i32 first, i32 stop) {                                      \
    u16 mask = bits_below(stop) & ~bits_below(first);                                                  \
    __asm__(move " %1, %0%{%2%}" : "+m"(*(unaligned_##U *)p) : "v"(raw), "Yk"(mask));                  \
  }
SOME_BY_MASK(u8, "vmovdqu8") SOME_BY_MASK(u16, "vmovdqu16") SOME_BY_MASK(u32, "vmovdqu32")
#elif defined(AVX2)
INLINE vu32 get_lanes_u32(const u32 *p, vi32 mask) {
  vu32 raw;
  __asm__("vmaskmovps %1, %2, %0" : "=x"(raw) : "m"(*(const unaligned_u32 *)p), "x"(mask));
  return raw;
}
INLINE vu32 get_some_u32(const u32 *p, i32 first, i32 stop) { return get_lanes_u32(p, lanes_between(first, stop)); }
INLINE vu32 get_below_u32(const u32 *p, vi32 positions, vi32 lengths) { return get_lanes_u32(p, positions < lengths); }
INLINE void put_some_u32(u32 *p, vu32 raw, i32 first, i32 stop) {
  __asm__("vmaskmovps %1, %2, %0" : "+m"(*(unaligned_u32 *)p) : "x"(raw), "x"(lanes_between(first, stop)));
}
SOME_BY_LANE(u8) SOME_BY_LANE(u16) BELOW_BY_LANE(u8) BELOW_BY_LANE(u16)
#else
SOME_BY_LANE(u8) SOME_BY_LANE(u16) SOME_BY_LANE(u32) BELOW_BY_LANE(u8) BELOW_BY_LANE(u16) BELOW_BY_LANE(u32)
#endif
SOME_BY_LANE(u64) BELOW_BY_LANE(u64)
#ifdef AVX512
#define NEEDS_NO_BRANCH(U, first, stop) (sizeof(U) < 8 && !__builtin_constant_p((first) | (stop)))
#else
#define NEEDS_NO_BRANCH(U, first, stop) 0
#endif

/* T is the register type and U the raw one. `decoded` is an expression of `raw`, and `encoded` one of `x`. */
#define VECTOR_ACCESS(name, T, U, decoded, encoded)                                                        \
  INLINE v##T from_raw_##name(v##U raw) { return decoded; }                                                \
  INLINE v##U to_raw_##name(v##T x) { return encoded; }                                                    \
  INLINE v##T vload_##name(i64 address) { return from_raw_##name(vget_##U((U *)address)); }                \
  INLINE void vstore_##name(i64 address, v##T x) { vput_##U((U *)address, to_raw_##name(x)); }             \
  INLINE v##T vload_some_##name(i64 address, i32 first, i32 stop) {                                        \
    if (first <= 0 && stop >= LANES) return vload_##name(address);                                         \
    return from_raw_##name(get_some_##U((U *)address, first, stop));                                       \
  }                                                                                                        \
  INLINE v##T vload_below_##name(i64 address, vi32 positions, vi32 lengths) {                              \
    return from_raw_##name(get_below_##U((U *)address, positions, lengths));                               \
  }                                                                                                        \
  INLINE void vstore_some_##name(i64 address, v##T x, i32 first, i32 stop) {                               \
    if (first <= 0 && stop >= LANES) vstore_##name(address, x);                                            \
    else put_some_##U((U *)address, to_raw_##name(x), first, stop);                                        \
  }                                                                                                        \
  INLINE v##T vload_masked_##name(i64 address, i32 first, i32 stop) {                                      \
    if (!NEEDS_NO_BRANCH(U, first, stop)) return vload_some_##name(address, first, stop);                  \
    return from_raw_##name(get_some_##U((U *)address, first, stop));                                       \
  }                                                                                                        \
  INLINE void vstore_masked_##name(i64 address, v##T x, i32 first, i32 stop) {                             \
    if (!NEEDS_NO_BRANCH(U, first, stop)) vstore_some_##name(address, x, first, stop);                     \
    else put_some_##U((U *)address, to_raw_##name(x), first, stop);                                        \
  }

#define NATIVE(name, T, U, decoded, encoded)                         \
  VECTOR_ACCESS(name, T, U, decoded, encoded)                        \
  INLINE T load_##name(i64 address) { return *(name *)address; }     \
  INLINE void store_##name(i64 address, T x) { *(name *)address = x; }
NATIVE(f32, f32, u32, (vf32)raw, (vu32)x)
NATIVE(f64, f64, u64, (vf64)raw, (vu64)x)
NATIVE(i32, i32, u32, (vi32)raw, (vu32)x)
NATIVE(i64, i64, u64, (vi64)raw, (vu64)x)
NATIVE(i16, i32, u16, widen_u16(raw) << 16 >> 16, narrow_u16(x))
NATIVE(i8, i32, u8, widen_u16(CONVERT(raw, vu16)) << 24 >> 24, CONVERT(narrow_u16(x), vu8))

#define ENCODED(name, T, U, decoded, encoded)                                                          \
  VECTOR_ACCESS(name, T, U, decoded, encoded)                                                          \
  INLINE T load_##name(i64 address) { return from_raw_##name(splat_##U(*(U *)address))[0]; }           \
  INLINE void store_##name(i64 address, T x) { *(U *)address = to_raw_##name(splat_##T(x))[0]; }
ENCODED(f16, f32, u16, from_halves(raw), to_halves(x))
ENCODED(bf16, f32, u16, vdecode_bf16_i32(widen_u16(raw)), to_bf16(x))
ENCODED(e4m3, f32, u8, vdecode_e4m3_i32(CONVERT(raw, vi32)), CONVERT(vencode_e4m3_f32(x), vu8))
ENCODED(e5m2, f32, u8, vdecode_e5m2_i32(CONVERT(raw, vi32)), CONVERT(vencode_e5m2_f32(x), vu8))
ENCODED(i1, i32, u8, CONVERT(raw, vi32) != 0, CONVERT(x & 1, vu8))
