/* Vectors of LANES elements, through the compiler's vector extensions. Every operation has a scalar form, `op_T`,
   and a vector form, `vop_T`. Masks are i32 that are 0 or -1. */
#pragma once

typedef float f32;
typedef double f64;
typedef __INT8_TYPE__ i8;
typedef __INT16_TYPE__ i16;
typedef __INT32_TYPE__ i32;
typedef __INT64_TYPE__ i64;
typedef __UINT8_TYPE__ u8;
typedef __UINT16_TYPE__ u16;
typedef __UINT32_TYPE__ u32;
typedef __UINT64_TYPE__ u64;

#define INLINE static inline __attribute__((always_inline, unused))
#define OUTLINE static __attribute__((noinline, unused))
#define UNROLLED _Pragma("GCC unroll 16")

/* Where gcc makes poor code from the extensions, x86 gets one instruction of inline assembly. Including immintrin.h
   would take longer than compiling the kernel. */
#if LANES == 16 && defined(__AVX512BW__) && defined(__AVX512VL__) && !defined(PORTABLE)
#define AVX512 1
#define X86 1
#elif LANES == 8 && defined(__AVX2__) && defined(__F16C__) && !defined(PORTABLE)
#define AVX2 1
#define X86 1
#endif

#define LANES_2(F, x, l) F(x, l), F(x, l + 1)
#define LANES_4(F, x, l) LANES_2(F, x, l), LANES_2(F, x, l + 2)
#define LANES_8(F, x, l) LANES_4(F, x, l), LANES_4(F, x, l + 4)
#define LANES_16(F, x, l) LANES_8(F, x, l), LANES_8(F, x, l + 8)
#define PASTE(a, b) a##b
#define JOIN(a, b) PASTE(a, b)
#define EACH_LANE(F, x) JOIN(LANES_, LANES)(F, x, 0)
#define SAME(x, lane) x
#define LANE_NUMBER(x, lane) (lane)
#define FOR_LANES for (int l = 0; l < LANES; l++)

#define VECTOR_OF(T)                                                                  \
  typedef T v##T __attribute__((vector_size(LANES * sizeof(T))));                     \
  typedef T unaligned_##T __attribute__((vector_size(LANES * sizeof(T)), aligned(1))); \
  INLINE v##T splat_##T(T x) { return (v##T){EACH_LANE(SAME, x)}; }                   \
  INLINE v##T vget_##T(const void *p) { return *(const unaligned_##T *)p; }           \
  INLINE void vput_##T(void *p, v##T v) { *(unaligned_##T *)p = v; }
VECTOR_OF(i32) VECTOR_OF(i64) VECTOR_OF(f32) VECTOR_OF(f64) VECTOR_OF(u8) VECTOR_OF(u16) VECTOR_OF(u32) VECTOR_OF(u64)

#define LANE_INDICES ((vi32){EACH_LANE(LANE_NUMBER, 0)})
#define CONVERT __builtin_convertvector
#ifdef __clang__
#define SHUFFLE __builtin_shufflevector
#else
#define SHUFFLE(a, b, ...) \
  __builtin_shuffle(a, b, __builtin_choose_expr(sizeof(a) == sizeof(vi32), (vi32){__VA_ARGS__}, (vi64){__VA_ARGS__}))
#endif

/* gcc compares a vector that spans several registers one element at a time, so it is given a register at a time.
   Vectors of 64-bit elements span two, and so may any vector of a width that the host lacks. */
#define COMPARE_IN_PARTS(PARTS, T, BITS, a, OP, b)                                         \
  ({                                                                                       \
    typedef T part __attribute__((vector_size(sizeof(v##T) / PARTS)));                     \
    union { v##T whole; part parts[PARTS]; } x = {(v##T)(a)}, y = {(v##T)(b)};             \
    JOIN(LANES_, PARTS)(COMPARE_PART, OP, 0);                                              \
    (vi##BITS) x.whole;                                                                    \
  })
#define COMPARE_PART(OP, p) x.parts[p] = (part)(x.parts[p] OP y.parts[p])
#if LANES == 16 && !defined(__AVX512F__)
#define COMPARE_32(T, a, OP, b) COMPARE_IN_PARTS(2, T, 32, a, OP, b)
#define COMPARE_64(T, a, OP, b) COMPARE_IN_PARTS(4, T, 64, a, OP, b)
#else
#define COMPARE_32(T, a, OP, b) ((v##T)(a) OP (v##T)(b))
#define COMPARE_64(T, a, OP, b) COMPARE_IN_PARTS(2, T, 64, a, OP, b)
#endif
#define BLEND(T, BITS, mask, a, b) ((v##T)(((vi##BITS)(a) & (mask)) | ((vi##BITS)(b) & ~(mask))))

#define COMPARISON(name, T, AS, BITS, OP)                          \
  INLINE i32 name##_##T(T a, T b) { return -((AS)a OP (AS)b); }    \
  INLINE vi32 v##name##_##T(v##T a, v##T b) { return CONVERT(COMPARE_##BITS(AS, a, OP, b), vi32); }

#define REGISTER_TYPE(T, BITS, TWIN)                                                                            \
  COMPARISON(lt, T, T, BITS, <) COMPARISON(le, T, T, BITS, <=)                                                  \
  COMPARISON(eq, T, T, BITS, ==) COMPARISON(ne, T, T, BITS, !=)                                                 \
  INLINE T select_##T(i32 mask, T a, T b) { return mask ? a : b; }                                              \
  INLINE v##T vselect_##T(vi32 mask, v##T a, v##T b) { return BLEND(T, BITS, CONVERT(mask, vi##BITS), a, b); }  \
  INLINE TWIN bitcast_##T(T a) { return (union { T from; TWIN to; }){a}.to; }                                   \
  INLINE v##TWIN vbitcast_##T(v##T a) { return (v##TWIN)a; }                                                    \
  INLINE v##T vgather_##T(const T *buffer, vi32 offsets) {                                                      \
    v##T result;                                                                                                \
    FOR_LANES result[l] = buffer[offsets[l]];                                                                   \
    return result;                                                                                              \
  }
REGISTER_TYPE(i32, 32, f32) REGISTER_TYPE(i64, 64, f64) REGISTER_TYPE(f32, 32, i32) REGISTER_TYPE(f64, 64, i64)

INLINE vf32 vpermute_f32(vf32 x, vi32 lanes) {
#ifdef X86
  __asm__("vpermps %2, %1, %0" : "=v"(x) : "v"(lanes), "v"(x));
  return x;
#elif defined(__clang__)
  return vgather_f32((const f32 *)&x, lanes);
#else
  return __builtin_shuffle(x, lanes);
#endif
}

/* The vector form of a function that has only a scalar one, and the reverse. */
#define BY_LANE_1(name, T) \
  OUTLINE v##T v##name##_##T(v##T a) { FOR_LANES a[l] = name##_##T(a[l]); return a; }
#define BY_LANE_2(name, T) \
  OUTLINE v##T v##name##_##T(v##T a, v##T b) { FOR_LANES a[l] = name##_##T(a[l], b[l]); return a; }
#define BY_SPLAT(RESULT, name, T) INLINE RESULT name##_##T(T a) { return v##name##_##T(splat_##T(a))[0]; }
