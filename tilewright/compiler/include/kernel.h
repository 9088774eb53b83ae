/* Everything that a generated kernel uses, and the helpers that it calls. */
#pragma once
#include "functions.h"
#include "memory.h"
#include "support.h"

#ifdef CHECKED
#define SHORT_LOOP
#else
#define SHORT_LOOP _Pragma("GCC unroll 4")
#endif

#ifdef __clang__
#define INDEPENDENT _Pragma("clang loop vectorize(assume_safety)")
#else
#define INDEPENDENT _Pragma("GCC ivdep")
#endif

#define LIKELY(condition) __builtin_expect((condition) != 0, 1)
#define UNLIKELY(condition) __builtin_expect((condition) != 0, 0)
/* The idle turns of a waiting loop after which it asks whether it waits in vain. */
#define PATIENCE 4096
#define ARGUMENT(T, slot) (*(const T *)((const i64 *)(launch + 1) + (slot)))

/* An atomic update reads the bits, computes the new ones, and tries again if another thread came between. */
#define ATOMIC_BITS(T, BITS, address) ((T)__atomic_load_n((i##BITS *)(address), __ATOMIC_SEQ_CST))
#define SWAP_IF_EQUAL(BITS, address, seen, replacement)                                                       \
  ({                                                                                                          \
    i##BITS expected = seen;                                                                                  \
    int swapped = __atomic_compare_exchange_n((i##BITS *)(address), &expected, replacement, 0, __ATOMIC_SEQ_CST, \
                                              __ATOMIC_SEQ_CST);                                              \
    seen = expected;                                                                                          \
    swapped;                                                                                                  \
  })

int printf(const char *, ...);
int fflush(void *);

/* Set by the loader, for the kernels that call them. */
dot_function *dot_f32, *dot_widening, *dot_bf16, *dot_f64, *dot_i32;
transpose_function *transpose32, *transpose64;
deadlock_finder *is_deadlocked;
row_checker *check_row;
overflow_noter *note_overflow;
barrier_noter *note_barrier;
signal_noter *note_signal;
