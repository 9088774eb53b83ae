/* Transcendental functions. The float32 ones that neural networks lean on are inline polynomials, good to about two
   units in the last place; the rest call the C library one lane at a time. */
#pragma once
#include "arithmetic.h"

#define HORNER(x, ...)                                                                                   \
  ({                                                                                                     \
    static const f32 coefficients[] = {__VA_ARGS__};                                                     \
    vf32 sum = splat_f32(coefficients[0]);                                                               \
    UNROLLED for (unsigned i = 1; i < sizeof coefficients / sizeof(f32); i++) sum = sum * (x) + coefficients[i]; \
    sum;                                                                                                 \
  })

/* Adding this leaves the nearest integer in a float's low bits. */
#define ROUNDER 0x1.8p23f
#define LOG2_E 1.44269504f
#define LN2 0.693147181f
/* ln 2 in two parts, the first short enough that its product with an exponent is exact. */
#define LN2_HIGH 0.693359375f
#define LN2_LOW -2.12194440e-4f

/* e^r for |r| <= ln(2) / 2. */
INLINE vf32 exp_near_zero(vf32 r) {
  return HORNER(r, 1.381457404e-03f, 8.368739717e-03f, 4.166838997e-02f, 1.666652044e-01f, 4.999999344e-01f) * (r * r) + r + 1;
}

/* Two factors reach the subnormals and infinity, which one cannot. */
INLINE vf32 scale_by_power_of_two(vf32 x, vf32 rounded) {
  vi32 exponent = (vi32)rounded - (vi32)splat_f32(ROUNDER), half = exponent >> 1;
  return x * (vf32)((half + 127) << 23) * (vf32)((exponent - half + 127) << 23);
}

#ifdef AVX512
/* x * 2^n in one instruction, and 0 where `argument` is below `least`. NaN is not below anything. */
INLINE vf32 scale_above(vf32 x, vf32 n, vf32 argument, f32 least) {
  u16 kept;
  vf32 result;
  __asm__("vcmpnltps %2, %1, %0" : "=Yk"(kept) : "v"(argument), "v"(splat_f32(least)));
  __asm__("vscalefps %2, %1, %0%{%3%}%{z%}" : "=v"(result) : "v"(x), "v"(n), "Yk"(kept));
  return result;
}

INLINE vf32 vexp_f32(vf32 argument) {
  vf32 x = vlower_f32(splat_f32(89), vhigher_f32(splat_f32(-105), argument)), n = (x * LOG2_E + ROUNDER) - ROUNDER;
  return scale_above(exp_near_zero(x - n * LN2_HIGH - n * LN2_LOW), n, argument, -104);
}

INLINE vf32 vexp2_f32(vf32 argument) {
  vf32 x = vlower_f32(splat_f32(129), vhigher_f32(splat_f32(-152), argument)), n = (x + ROUNDER) - ROUNDER;
  return scale_above(exp_near_zero((x - n) * LN2), n, argument, -151);
}
#else
/* Lanes that underflow are computed on 0, because a subnormal product takes a hundred cycles on some processors. */
INLINE vf32 vexp_f32(vf32 x) {
  vi32 underflows = x < -104;
  x = (vf32)((vi32)vselect_f32(x > 89, splat_f32(89), x) & ~underflows);
  vf32 rounded = x * LOG2_E + ROUNDER, n = rounded - ROUNDER;
  return (vf32)((vi32)scale_by_power_of_two(exp_near_zero(x - n * LN2_HIGH - n * LN2_LOW), rounded) & ~underflows);
}

INLINE vf32 vexp2_f32(vf32 x) {
  vi32 underflows = x < -151;
  x = (vf32)((vi32)vselect_f32(x > 129, splat_f32(129), x) & ~underflows);
  vf32 rounded = x + ROUNDER;
  return (vf32)((vi32)scale_by_power_of_two(exp_near_zero((x - (rounded - ROUNDER)) * LN2), rounded) & ~underflows);
}
#endif

/* Splits a positive finite x into 2^exponent * m, with m within a factor of sqrt(2) of 1, and gives ln m. */
INLINE vf32 log_of_fraction(vf32 x, vf32 *exponent) {
  vi32 subnormal = x < 0x1p-126f;
  vi32 bits = (vi32)vselect_f32(subnormal, x * 0x1p24f, x), power = (bits - 0x3f3504f3) >> 23;
  *exponent = CONVERT(power - (subnormal & 24), vf32);
  vf32 f = (vf32)(bits - (power << 23)) - 1, s = f / (2 + f);
  return f - s * (f - s * s * HORNER(s * s, 2.f / 9, 2.f / 7, 2.f / 5, 2.f / 3));
}

INLINE vf32 with_log_limits(vf32 x, vf32 ordinary) {
  vf32 limit = vselect_f32(x == 0, splat_f32(-__builtin_inff()), vselect_f32(x < 0, splat_f32(__builtin_nanf("")), x));
  return vselect_f32((x > 0) & (x < __builtin_inff()), ordinary, limit);
}

INLINE vf32 vlog_f32(vf32 x) {
  vf32 exponent, fraction = log_of_fraction(x, &exponent);
  return with_log_limits(x, fraction + exponent * LN2_LOW + exponent * LN2_HIGH);
}

INLINE vf32 vlog2_f32(vf32 x) {
  vf32 exponent, fraction = log_of_fraction(x, &exponent);
  return with_log_limits(x, fraction * LOG2_E + exponent);
}

#ifdef AVX512
/* A polynomial around the nearest of 16 points, whose coefficients one permutation each looks up. */
INLINE vf32 verf_f32(vf32 x) {
  static const vf32 coefficients[] = {
    {1.12169459e-01f, 7.81190470e-02f, 2.96517322e-03f, -5.62072694e-02f, -6.75136521e-02f, -4.20899503e-02f,
     -9.81300417e-03f, 9.02456231e-03f, 1.29277613e-02f, 9.37737431e-03f, 4.89979610e-03f, 2.01440789e-03f,
     6.76038209e-04f, 1.88882463e-04f, 4.44642865e-05f, 8.88938030e-06f},
    {0, 1.29193828e-01f, 1.81964472e-01f, 1.43637151e-01f, 5.87038584e-02f, -1.42513709e-02f,
     -4.70773764e-02f, -4.58923690e-02f, -3.00880652e-02f, -1.58752035e-02f, -6.30147848e-03f, -2.26374785e-03f,
     -9.95864859e-04f, -2.43981995e-04f, -3.33576667e-04f, -1.72171436e-04f},
    {-3.76122206e-01f, -3.05160612e-01f, -1.35011405e-01f, 4.06106859e-02f, 1.46339238e-01f, 1.65879935e-01f,
     1.30103171e-01f, 7.98619390e-02f, 4.01242189e-02f, 1.68635864e-02f, 6.00287179e-03f, 1.82396884e-03f,
     4.75564448e-04f, 1.06795917e-04f, 2.07131889e-05f, 3.47691321e-06f},
    {0, -2.72199601e-01f, -4.45974946e-01f, -4.79821265e-01f, -4.01753366e-01f, -2.76107162e-01f,
     -1.59486979e-01f, -7.84141868e-02f, -3.30733247e-02f, -1.20123383e-02f, -3.78137734e-03f, -1.02882576e-03f,
     -2.36408392e-04f, -4.83970143e-05f, -2.74464924e-06f, 2.05343304e-06f},
    {1.28379166e-01f, 1.05581713e+00f, 8.64947140e-01f, 6.20379865e-01f, 3.89576793e-01f, 2.14188263e-01f,
     1.03101633e-01f, 4.34512869e-02f, 1.60327125e-02f, 5.17939078e-03f, 1.46493257e-03f, 3.62763851e-04f,
     7.86498422e-05f, 1.49292955e-05f, 2.48112451e-06f, 3.61015481e-07f},
    {0, 2.84591436e-01f, 5.34123003e-01f, 7.25959837e-01f, 8.55271816e-01f, 9.31698084e-01f,
     9.71302092e-01f, 9.89295900e-01f, 9.96463776e-01f, 9.98967111e-01f, 9.99733686e-01f, 9.99939442e-01f,
     9.99987841e-01f, 9.99997854e-01f, 9.99999642e-01f, 9.99999940e-01f},
  };
  const f32 spacing = 33.f / 128;
  vf32 size = vlower_f32(splat_f32(3.99f), vabs_f32(x)), rounded = size * (1 / spacing) + ROUNDER;
  vf32 offset = size - (rounded - ROUNDER) * spacing, sum;
  UNROLLED for (int i = 0; i < 6; i++) {
    vf32 coefficient;
    __asm__("vpermps %2, %1, %0" : "=v"(coefficient) : "v"(rounded), "vm"(coefficients[i]));
    /* Around zero the polynomial is that of erf(x) - x, which rounds less. */
    if (i == 5) coefficient = vselect_f32(rounded == ROUNDER, size, coefficient);
    sum = i ? sum * offset + coefficient : coefficient;
  }
  return (vf32)((vu32)sum | ((vu32)x & 0x80000000u));
}
#else
/* Below 1 an odd polynomial. Above it 1 - e^Q, where Q follows the logarithm of erfc until erf rounds to 1. */
INLINE vf32 verf_f32(vf32 x) {
  vf32 size = vabs_f32(x), square = x * x, past_one = vlower_f32(size, splat_f32(4)) - 1;
  vf32 near = x + x * HORNER(square, 7.853774288e-05f, -8.010168968e-04f, 5.188325059e-03f, -2.685381063e-02f,
                             1.128358512e-01f, -3.761262582e-01f, 1.283791657e-01f);
  vf32 q = HORNER(past_one, -1.105078806e-03f, 8.916801066e-03f, -4.094104823e-02f, -8.432514750e-01f,
                  -2.638956314e+00f, -1.849605636e+00f);
  vf32 rounded = q * LOG2_E + ROUNDER;
  vf32 tail = (vf32)((vu32)exp_near_zero(q - (rounded - ROUNDER) * LN2) + ((vu32)rounded << 23));
  return vselect_f32(size >= 1, (vf32)((vu32)(1 - tail) | ((vu32)x & 0x80000000u)), near);
}
#endif

BY_SPLAT(f32, exp, f32) BY_SPLAT(f32, exp2, f32) BY_SPLAT(f32, log, f32) BY_SPLAT(f32, log2, f32) BY_SPLAT(f32, erf, f32)

#define FROM_C_LIBRARY(name, T, f) \
  INLINE T name##_##T(T a) { return __builtin_##name##f(a); } \
  BY_LANE_1(name, T)
FROM_C_LIBRARY(sin, f32, f) FROM_C_LIBRARY(cos, f32, f) FROM_C_LIBRARY(sin, f64, ) FROM_C_LIBRARY(cos, f64, )
FROM_C_LIBRARY(exp, f64, ) FROM_C_LIBRARY(exp2, f64, ) FROM_C_LIBRARY(log, f64, ) FROM_C_LIBRARY(log2, f64, )
FROM_C_LIBRARY(erf, f64, )
