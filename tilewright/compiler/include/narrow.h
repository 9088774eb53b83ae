/* Floats narrower than float32. `encode` rounds to nearest even and gives the bit pattern; `decode` is exact. */
#pragma once
#include "arithmetic.h"

INLINE vi32 vencode_bf16_f32(vf32 x) {
  vu32 bits = (vu32)x;
  return vselect_i32(vne_f32(x, x), splat_i32(0x7fc0), (vi32)((bits + 0x7fff + (bits >> 16 & 1)) >> 16));
}
INLINE vf32 vdecode_bf16_i32(vi32 bits) { return (vf32)((vu32)bits << 16); }

/* Any format with a smaller exponent range than float32's. A magnitude that rounds above `largest` becomes that. */
INLINE vi32 encode_small(vf32 x, int exponent_bits, int fraction_bits, int largest, int nan) {
  int bias = (1 << (exponent_bits - 1)) - 1, dropped = 23 - fraction_bits;
  vi32 magnitude = (vi32)vabs_f32(x);
  vi32 normal = (magnitude - ((127 - bias) << 23) + (1 << (dropped - 1)) - 1 + (magnitude >> dropped & 1)) >> dropped;
  /* In a sum with this power of two, the last bit is worth the format's smallest subnormal. */
  vi32 anchor = splat_i32((127 + 1 - bias + dropped) << 23);
  vi32 subnormal = (vi32)((vf32)magnitude + (vf32)anchor) - anchor;
  vi32 rounded = vmin_i32(vselect_i32(magnitude < (127 + 1 - bias) << 23, subnormal, normal), splat_i32(largest));
  return vselect_i32(vne_f32(x, x), splat_i32(nan), rounded) | (vi32)((vu32)x >> 31 << (exponent_bits + fraction_bits));
}

INLINE vf32 decode_small(vi32 bits, int exponent_bits, int fraction_bits, int first_special) {
  int bias = (1 << (exponent_bits - 1)) - 1, width = exponent_bits + fraction_bits;
  vi32 magnitude = bits & ((1 << width) - 1), shifted = magnitude << (23 - fraction_bits);
  vi32 subnormal = (vi32)(CONVERT(magnitude, vf32) * bitcast_i32((127 + 1 - bias - fraction_bits) << 23));
  vi32 finite = vselect_i32(magnitude < 1 << fraction_bits, subnormal, shifted + ((127 - bias) << 23));
  return (vf32)(vselect_i32(magnitude >= first_special, shifted | 0x7f800000, finite) | bits >> width << 31);
}

/* Finite values saturate in eight bits, as they do on a GPU. An infinity that was loaded is stored as one. */
INLINE vi32 vencode_e4m3_f32(vf32 x) { return encode_small(x, 4, 3, 0x7e, 0x7f); }
INLINE vf32 vdecode_e4m3_i32(vi32 bits) { return decode_small(bits, 4, 3, 0x7f); }
INLINE vi32 vencode_e5m2_f32(vf32 x) {
  return encode_small(x, 5, 2, 0x7b, 0x7f) + (1 & (vabs_f32(x) == __builtin_inff()));
}
INLINE vf32 vdecode_e5m2_i32(vi32 bits) { return decode_small(bits, 5, 2, 0x7c); }

#ifdef AVX512
INLINE vu16 narrow_u16(vi32 x) { vu16 result; __asm__("vpmovdw %1, %0" : "=v"(result) : "v"(x)); return result; }
#else
INLINE vu16 narrow_u16(vi32 x) { return CONVERT(x, vu16); }
#endif

#ifdef X86
INLINE vi32 widen_u16(vu16 x) { vi32 result; __asm__("vpmovzxwd %1, %0" : "=v"(result) : "vm"(x)); return result; }
INLINE vu16 to_halves(vf32 x) { vu16 result; __asm__("vcvtps2ph $8, %1, %0" : "=v"(result) : "v"(x)); return result; }
INLINE vf32 from_halves(vu16 x) { vf32 result; __asm__("vcvtph2ps %1, %0" : "=v"(result) : "vm"(x)); return result; }
#else
INLINE vi32 widen_u16(vu16 x) { return CONVERT(x, vi32); }
INLINE vu16 to_halves(vf32 x) { return narrow_u16(encode_small(x, 5, 10, 0x7c00, 0x7e00)); }
INLINE vf32 from_halves(vu16 x) { return decode_small(widen_u16(x), 5, 10, 0x7c00); }
#endif

#if defined(AVX512) && defined(__AVX512BF16__)
/* The instruction flushes subnormals, and keeps a NaN's payload. */
INLINE vu16 to_bf16(vf32 x) {
  u16 is_special;
  __asm__("vfpclassps $0xa1, %1, %0" : "=Yk"(is_special) : "v"(x));
  if (__builtin_expect(is_special, 0)) return narrow_u16(vencode_bf16_f32(x));
  vu16 result;
  __asm__("vcvtneps2bf16 %1, %0" : "=v"(result) : "v"(x));
  return result;
}
#else
INLINE vu16 to_bf16(vf32 x) { return narrow_u16(vencode_bf16_f32(x)); }
#endif

INLINE vi32 vencode_f16_f32(vf32 x) { return widen_u16(to_halves(x)); }
INLINE vf32 vdecode_f16_i32(vi32 bits) { return from_halves(narrow_u16(bits)); }

#define NARROW_FLOAT(name)                                                                        \
  INLINE vf32 vround_##name##_f32(vf32 x) { return vdecode_##name##_i32(vencode_##name##_f32(x)); } \
  BY_SPLAT(f32, round_##name, f32) BY_SPLAT(i32, encode_##name, f32) BY_SPLAT(f32, decode_##name, i32)
NARROW_FLOAT(bf16) NARROW_FLOAT(f16) NARROW_FLOAT(e4m3) NARROW_FLOAT(e5m2)
