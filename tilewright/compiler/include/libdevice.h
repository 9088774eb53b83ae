/* The functions of libdevice that kernel.h lacks. The first four are vector code, and the rest serve one lane. */
#pragma once
#define _GNU_SOURCE
#include <fenv.h>
#include <math.h>

#include "functions.h"

INLINE vf32 with_sign_of(vf32 size, vf32 x) { return (vf32)((vu32)size | ((vu32)x & 0x80000000u)); }

/* For x from -30 to 88. */
INLINE vf32 moderate_expm1(vf32 x) {
  vf32 rounded = x * LOG2_E + ROUNDER, n = rounded - ROUNDER, r = x - n * LN2_HIGH - n * LN2_LOW;
  vf32 power = (vf32)(((vi32)rounded + 127) << 23);
  vf32 near = HORNER(r, 1.f / 40320, 1.f / 5040, 1.f / 720, 1.f / 120, 1.f / 24, 1.f / 6, 1.f / 2) * (r * r) + r;
  return power * near + (power - 1);
}

INLINE vf32 vexpm1_f32(vf32 x) {
  vf32 moderate = moderate_expm1(vlower_f32(splat_f32(88), vhigher_f32(splat_f32(-30), x)));
  return vselect_f32(x == 0, x, vselect_f32(x > 80, vexp_f32(x), moderate));
}

INLINE vf32 vtanh_f32(vf32 x) {
  vf32 grown = moderate_expm1(2 * vlower_f32(splat_f32(10), vabs_f32(x)));
  return with_sign_of(grown / (grown + 2), x);
}

/* The second term is what rounding 1 + x has lost. */
INLINE vf32 vlog1p_f32(vf32 x) {
  vf32 sum = 1 + x, lost = vselect_f32((sum > 0) & (sum < 0x1p24f), (x - (sum - 1)) / sum, splat_f32(0));
  return vselect_f32(sum == 1, x, vlog_f32(sum) + lost);
}

/* The exponent magnifies the logarithm's rounding, so both steps are in float64. */
INLINE vf32 vpow_f32(vf32 x, vf32 y) {
  const vf32 size = vabs_f32(x), infinity = splat_f32(INFINITY);
  vi32 subnormal = size < 0x1p-126f;
  vi32 bits = (vi32)vselect_f32(subnormal, size * 0x1p24f, size), power = (bits - 0x3f3504f3) >> 23;
  vf64 fraction = CONVERT((vf32)(bits - (power << 23)), vf64), s = (fraction - 1) / (fraction + 1), series = {0};
  UNROLLED for (int odd = 13; odd > 0; odd -= 2) series = series * (s * s) + 2 * M_LOG2E / odd;
  vf32 whole = vselect_f32(size < infinity, CONVERT(power - (subnormal & 24), vf32), size);
  vf64 exponent = CONVERT(y, vf64) * (CONVERT(vselect_f32(size == 0, -infinity, whole), vf64) + s * series);
  vf32 rough = CONVERT(exponent, vf32);
  vf64 rounded = exponent + 0x1.8p52, r = (exponent - (rounded - 0x1.8p52)) * M_LN2, near = splat_f64(1);
  UNROLLED for (int term = 9; term > 0; term--) near = near * (r * (1. / term)) + 1;
  vf32 result = CONVERT((vf64)((vu64)near + ((vu64)rounded << 52)), vf32);
  result = vselect_f32(vabs_f32(rough) < 200, result, vselect_f32(rough < 0, splat_f32(0), rough * infinity));
  result = vselect_f32((size == 1) & (y == y), splat_f32(1), result);
  vi32 is_whole = vfloor_f32(y) == y, is_odd = is_whole & (vfloor_f32(y * 0.5f) != y * 0.5f);
  result = with_sign_of(result, (vf32)((vi32)x & is_odd));
  result = vselect_f32((x < 0) & (size < infinity) & ~is_whole, splat_f32(NAN), result);
  return vselect_f32((y == 0) | (x == 1), splat_f32(1), result);
}

BY_SPLAT(f32, expm1, f32) BY_SPLAT(f32, tanh, f32) BY_SPLAT(f32, log1p, f32)
INLINE f32 pow_f32(f32 x, f32 y) { return vpow_f32(splat_f32(x), splat_f32(y))[0]; }

/* C compilers move arithmetic across a change of the rounding mode, but no volatile access. */
#define KEPT(x) ({ volatile __typeof__(x) kept = x; kept; })
#define ROUNDING(mode, T, expression)  \
  ({                                   \
    int usual = fegetround();          \
    fesetround(mode);                  \
    volatile T result = expression;    \
    fesetround(usual);                 \
    result;                            \
  })

OUTLINE f64 sin_of_half_turns(f64 x) {
  f64 r = remainder(x, 2), folded = fabs(r) > 0.5 ? copysign(1, r) - r : r;
  return folded == 0 ? copysign(0, x) : sin(M_PI * folded);
}

OUTLINE f64 cos_of_half_turns(f64 x) {
  f64 r = fabs(remainder(x, 2));
  return r < 0.25 ? cos(M_PI * r) : sin(M_PI * (0.5 - r));
}

/* Where erfc would underflow, its asymptotic series has converged. */
OUTLINE f64 scaled_erfc(f64 x) {
  if (!(x > 25)) return x < -27 ? INFINITY : exp(x * x) * (1 + fma(x, x, -KEPT(x * x))) * erfc(x);
  f64 series = 1;
  for (int n = 9; n > 0; n--) series = 1 - series * (n - 0.5) / (x * x);
  return series * (M_2_SQRTPI / 2) / x;
}

/* Newton's method. Both erf and the logarithm of erfc are concave, so it cannot stray. */
OUTLINE f64 small_inverse_erf(f64 y) {
  f64 x = y / M_2_SQRTPI;
  for (int turn = 0; turn < 5 && y != 0; turn++) x -= (erf(x) - y) * exp(x * x) / M_2_SQRTPI;
  return x;
}

OUTLINE f64 inverse_erfc(f64 y) {
  if (y > 1.5) return -inverse_erfc(2 - y);
  if (y >= 0.5) return small_inverse_erf(1 - y);
  if (y == 0) return INFINITY;
  f64 x = sqrt(-log(y));
  for (int turn = 0; turn < 7; turn++) {
    f64 scaled = scaled_erfc(x);
    x += (log(scaled) - x * x - log(y)) * scaled / M_2_SQRTPI;
  }
  return x;
}

OUTLINE f64 inverse_erf(f64 y) { return fabs(y) <= 0.5 ? small_inverse_erf(y) : copysign(inverse_erfc(1 - fabs(y)), y); }

/* The modified Bessel function of order 0 or 1. The terms of its series all have one sign. */
OUTLINE f64 bessel_i(int order, f64 x) {
  f64 term = order ? x / 2 : 1, sum = term;
  for (int k = 1; !(fabs(term) <= fabs(sum) * 0x1p-60) && k < 1000; k++) sum += term *= x * x / (4. * k * (k + order));
  return sum;
}

OUTLINE u64 reversed_bits(u64 x, int count) {
  u64 reversed = 0;
  for (; count--; x >>= 1) reversed = reversed << 1 | x & 1;
  return reversed;
}

OUTLINE u32 chosen_bytes(u32 low, u32 high, u32 choice) {
  u32 chosen = 0;
  for (int n = 0; n < 4; n++) chosen |= (((u64)high << 32 | low) >> 8 * (choice >> 4 * n & 7) & 0xff) << 8 * n;
  return chosen;
}
