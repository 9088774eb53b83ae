/* Arithmetic that C has no operator for, or whose operator traps. Masked lanes hold anything, so nothing may trap. */
#pragma once
#include "vector.h"

#define EXTREMUM(name, T, AS, BITS, OP)                          \
  INLINE T name##_##T(T a, T b) { return (AS)a OP (AS)b ? a : b; } \
  INLINE v##T v##name##_##T(v##T a, v##T b) { return BLEND(T, BITS, COMPARE_##BITS(AS, a, OP, b), a, b); }

#define SHIFT(name, T, AS, BITS, OP)                                \
  INLINE T name##_##T(T a, T b) { return (AS)a OP (b & (BITS - 1)); } \
  INLINE v##T v##name##_##T(v##T a, v##T b) { return (v##T)((v##AS)a OP (v##AS)(b & (BITS - 1))); }

#define INTEGER_ARITHMETIC(T, U, BITS, DOUBLE_WIDTH)                                                  \
  COMPARISON(ult, T, U, BITS, <) COMPARISON(ule, T, U, BITS, <=)                                      \
  EXTREMUM(min, T, T, BITS, <) EXTREMUM(max, T, T, BITS, >)                                           \
  EXTREMUM(umin, T, U, BITS, <) EXTREMUM(umax, T, U, BITS, >)                                         \
  SHIFT(shl, T, U, BITS, <<) SHIFT(shr, T, T, BITS, >>) SHIFT(ushr, T, U, BITS, >>)                   \
  INLINE T abs_##T(T a) { return a < 0 ? -a : a; }                                                    \
  INLINE v##T vabs_##T(v##T a) { return vmax_##T(a, -a); }                                            \
  INLINE T div_##T(T a, T b) { return b == 0 ? 0 : b == -1 ? -a : a / b; }                            \
  INLINE T udiv_##T(T a, T b) { return b == 0 ? 0 : (U)a / (U)b; }                                    \
  INLINE T rem_##T(T a, T b) { return a - div_##T(a, b) * b; }                                        \
  INLINE T urem_##T(T a, T b) { return a - udiv_##T(a, b) * b; }                                      \
  INLINE T umulhi_##T(T a, T b) { return (DOUBLE_WIDTH)(U)a * (U)b >> BITS; }                         \
  BY_LANE_2(udiv, T) BY_LANE_2(urem, T) BY_LANE_2(umulhi, T)
INTEGER_ARITHMETIC(i32, u32, 32, u64) INTEGER_ARITHMETIC(i64, u64, 64, unsigned __int128)

/* There is no vector integer division. A float64 product with a reciprocal that is a little too large truncates to the
   exact quotient, and a loop that keeps its divisor then has no division at all. */
INLINE vi32 vdiv_i32(vi32 a, vi32 b) { return CONVERT(CONVERT(a, vf64) * ((1 + 0x1p-40) / CONVERT(b, vf64)), vi32) & (b != 0); }
INLINE vi32 vrem_i32(vi32 a, vi32 b) { return a - vdiv_i32(a, b) * b; }
BY_LANE_2(div, i64) BY_LANE_2(rem, i64)

/* These give `b` if either is NaN. */
#define ORDERED(name, T, BITS, OP) \
  INLINE v##T name##_##T(v##T a, v##T b) { return BLEND(T, BITS, COMPARE_##BITS(T, a, OP, b), a, b); }
ORDERED(vlower, f64, 64, <) ORDERED(vhigher, f64, 64, >)
#ifdef X86
INLINE vf32 vlower_f32(vf32 a, vf32 b) { vf32 c; __asm__("vminps %2, %1, %0" : "=v"(c) : "v"(a), "v"(b)); return c; }
INLINE vf32 vhigher_f32(vf32 a, vf32 b) { vf32 c; __asm__("vmaxps %2, %1, %0" : "=v"(c) : "v"(a), "v"(b)); return c; }
#else
ORDERED(vlower, f32, 32, <) ORDERED(vhigher, f32, 32, >)
#endif

/* `a` wins when it is ordered before `b`, or when `loser` is NaN. */
#define FLOAT_EXTREMUM(name, T, BITS, OP, ordered, loser)                               \
  INLINE T name##_##T(T a, T b) { return a OP b || loser != loser ? a : b; }            \
  INLINE v##T v##name##_##T(v##T a, v##T b) {                                           \
    return BLEND(T, BITS, COMPARE_##BITS(T, loser, !=, loser), a, ordered##_##T(a, b)); \
  }

#define FLOAT_ARITHMETIC(T, BITS, f)                                                           \
  FLOAT_EXTREMUM(min, T, BITS, <, vlower, b) FLOAT_EXTREMUM(min_nan, T, BITS, <, vlower, a)    \
  FLOAT_EXTREMUM(max, T, BITS, >, vhigher, b) FLOAT_EXTREMUM(max_nan, T, BITS, >, vhigher, a)  \
  INLINE T div_##T(T a, T b) { return a / b; }                                                 \
  INLINE v##T vdiv_##T(v##T a, v##T b) { return a / b; }                                       \
  INLINE T abs_##T(T a) { return __builtin_fabs##f(a); }                                       \
  INLINE v##T vabs_##T(v##T a) { return (v##T)((vu##BITS)a << 1 >> 1); }                       \
  INLINE T rem_##T(T a, T b) { return __builtin_fmod##f(a, b); }                               \
  INLINE T sqrt_##T(T a) { return __builtin_sqrt##f(a); }                                      \
  INLINE T floor_##T(T a) { return __builtin_floor##f(a); }                                    \
  INLINE T ceil_##T(T a) { return __builtin_ceil##f(a); }                                      \
  INLINE T fma_##T(T a, T b, T c) { return __builtin_fma##f(a, b, c); }                        \
  BY_LANE_2(rem, T)
FLOAT_ARITHMETIC(f32, 32, f) FLOAT_ARITHMETIC(f64, 64, )

#define FMA_BY_LANE(T) \
  INLINE v##T vfma_##T(v##T a, v##T b, v##T c) { FOR_LANES a[l] = fma_##T(a[l], b[l], c[l]); return a; }
BY_LANE_1(sqrt, f64) BY_LANE_1(floor, f64) BY_LANE_1(ceil, f64) FMA_BY_LANE(f64)

#ifdef X86
#define INSTRUCTION(name, text) \
  INLINE vf32 v##name##_f32(vf32 a) { vf32 result; __asm__(text " %1, %0" : "=v"(result) : "v"(a)); return result; }
#ifdef AVX512
INSTRUCTION(floor, "vrndscaleps $9,") INSTRUCTION(ceil, "vrndscaleps $10,")
#else
INLINE vf32 vfloor_f32(vf32 a) { __asm__("vroundps $9, %0, %0" : "+x"(a)); return a; }
INLINE vf32 vceil_f32(vf32 a) { __asm__("vroundps $10, %0, %0" : "+x"(a)); return a; }
#endif
INSTRUCTION(sqrt, "vsqrtps")
INLINE vf32 vfma_f32(vf32 a, vf32 b, vf32 c) { __asm__("vfmadd231ps %1, %2, %0" : "+v"(c) : "v"(a), "v"(b)); return c; }
#else
BY_LANE_1(sqrt, f32) BY_LANE_1(floor, f32) BY_LANE_1(ceil, f32) FMA_BY_LANE(f32)
#endif
