/* What kernels and the support libraries agree on. */
#pragma once
#include "vector.h"

/* The first bytes of every launch. The kernel's arguments follow, in slots of 8 bytes. */
typedef struct launch launch;
/* Runs one program. Returns 0, or the number of the check that failed. */
typedef i32 program_function(const launch *launch, char *arena, i32 x, i32 y, i32 z);
struct launch {
  program_function *program;
  /* `disjoint` says that the arguments that are stored to while a load is borrowed share their storage with no other. */
  i64 arena_bytes, threads, disjoint, grid[3];
};

/* Only the library itself sees two bfloat16 as a pair. */
enum format { FORMAT_REGISTER, FORMAT_F16, FORMAT_BF16, FORMAT_PAIRS };

/* An operand of a dot, as lines that are contiguous in memory. Element j of line i lies j elements after starts[i]
   when firsts[i] <= j < stops[i], and is zero otherwise. Lines run along K, or there is one for each k.
   The dot may overwrite `starts`, and read up to a vector past the end of each table. */
typedef struct {
  i64 *starts;
  const i32 *firsts, *stops;
  enum format format;
  i32 along_k;
} operand;

/* Where a thread keeps the B that it has packed, for its next programs. It lies at the start of the arena, whose first
   cache line is zeroed for each launch. Each program starts by setting `next` to 0. */
typedef struct {
  i64 next, used, debt;
  _Alignas(64) char entries[];
} shelf;

/* Add a x b to the (m, n) tile c, for so many steps of a loop. The tables of each step lie `pitch` entries after those
   of the one before. The rows of c lie a whole number of vectors apart. Without a `shelf`, B may change.
   A call that `is_strict` gives what multiplying every element would. */
typedef struct dot_call dot_call;
typedef void dot_function(const dot_call *);
struct dot_call {
  void *c;
  i64 c_stride;
  operand a, b;
  i32 m, n, k, steps, pitch;
  void *scratch;
  shelf *shelf;
  i32 is_strict;
  /* Takes over a strict call whose operands the instruction for bfloat16 would flush to zero. */
  dot_function *for_subnormals;
};
/* to[j * to_stride + i] = from[i * from_stride + j] for i < rows and j < columns. */
typedef void transpose_function(void *to, i64 to_stride, const void *from, i64 from_stride, i32 rows, i32 columns);

/* Whether no thread of the launch can end this one's wait. `is_new` in the first call of each wait. */
typedef i32 deadlock_finder(i32 is_new);

/* Checked mode. `site` numbers the access in its kernel, and `argument` the pointer argument behind it, or is -1. */
enum access { LOAD, STORE, ATOMIC, EXCHANGE };
typedef i32 row_checker(enum access access, i32 site, i32 argument, i64 address, i32 count, i32 size);
typedef void barrier_noter(void);
typedef void signal_noter(i32 releases, i32 acquires);
typedef void overflow_noter(i32 argument, i64 address, i64 intended, i32 size);
