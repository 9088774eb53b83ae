/* tt.dot. Built once for each accumulator type ELEMENT, with LANES of them to a register and REGISTERS registers.
   A build that WIDENS also takes 16-bit operands, and one that IS_PAIRED takes only bfloat16, which it keeps narrow.

   B is packed into panels that the microkernel streams through. Operands are read where they lie when they can be.
   Wholly masked rows of A and columns of B may be skipped, so unless the call is strict, their results stay as they
   were even when the other operand holds an infinity.

   A step that fills its tile along K is summed from zero, so a kernel bounds its rounding by that side. Steps that
   their masks leave short are joined, which saves the trips of their sums through memory. */
#include "dot/few_rows.h"
#include "dot/products.h"
#include "dot/strict.h"

/* A trip costs about as much as so many elements along K. */
#define TRIP 12

INLINE operand at_step(operand x, i64 entries) {
  return (operand){x.starts + entries, x.firsts + entries, x.stops + entries, x.format, x.along_k};
}

static product without_masked_edges(const dot_call *call, i32 step) {
  operand a = at_step(call->a, (i64)step * call->pitch), b = at_step(call->b, (i64)step * call->pitch);
  corner of_a = measure(&a, a.along_k ? call->m : call->k), of_b = measure(&b, b.along_k ? call->n : call->k);
  i32 a_depth = a.along_k ? of_a.length : of_a.lines, b_depth = b.along_k ? of_b.length : of_b.lines;
  i32 m = a.along_k ? of_a.lines : of_a.length, n = b.along_k ? of_b.lines : of_b.length, depth = max_i32(a_depth, b_depth);
  return (product){a, b, m, n, IS_PAIRED ? (depth + 1) / 2 : depth, depth, of_a.unmasked && a_depth == depth,
                   of_b.unmasked && b_depth == depth};
}

INLINE int takes_tiles(const dot_call *call) {
#if HAS_AMX
  return may_use_tiles && call->m % LANES == 0 && call->k % (2 * LANES) == 0;
#else
  return 0;
#endif
}

/* A joined step multiplies its absent rows too, as zeros. */
static int gains_by_joining(const dot_call *call, const product *p) {
  if (!p->a.along_k || p->depth == call->k || min_i32(p->m, p->n) < THIN || takes_tiles(call)) return 0;
  i32 absent = 0;
  for (i32 i = 0; i < p->m && !p->a_is_unmasked; i += LANES)
    absent += __builtin_popcount(bits_of(vget_i32(p->a.firsts + i) >= vget_i32(p->a.stops + i), p->m - i));
  return absent * p->k <= TRIP * p->m;
}

/* How many of the steps to take as one. They get the same m. */
static i32 join(const dot_call *call, product *steps, i32 left) {
  if (left == 1 || !gains_by_joining(call, steps)) return 1;
  i32 count = 1, k = steps->k, m = steps->m;
  for (const product *p = steps + 1; count < left; count++, p++) {
    int is_alike = p->n == steps->n && __builtin_abs(p->m - steps->m) * p->k <= TRIP * m;
    if (!is_alike || (k += p->k) > DEEPEST || !gains_by_joining(call, p)) break;
    m = max_i32(m, p->m);
  }
  for (product *p = steps; p < steps + count; p++) p->a_is_unmasked &= p->m == m, p->m = m;
  return count;
}

static void multiply_steps(const dot_call *call, const product *p, i32 count) {
  element *c = call->c, *scratch = call->scratch;
  i32 m = p->m, n = p->n;
  /* Packing a B whose lines run along K is a transposition, which costs more than a copy. */
  if (p->a.along_k && m <= FEW_ROWS && (p->depth > 4 * SHORT_CHAIN || (p->b.along_k && p->depth % (2 * LANES) == 0))) {
    element *rows = scratch + FEW_ROWS * ROUND_UP(n);
    for (i32 r = 0; r < m; r++) WITH_STORED_FORMAT(p->a.format, copy_line, rows + r * ROUND_UP(p->depth), line_of(&p->a, r), 0, p->depth);
    WITH_STORED_FORMAT(p->b.format, multiply_few_rows, c, call->c_stride, rows, &p->b, m, n, p->depth, p->b_is_unmasked, scratch);
    return;
  }
  workspace w = {scratch, call->shelf};
#if HAS_AMX
  if (takes_tiles(call)) return multiply_in_tiles(*p, c, call->c_stride, &w);
#endif
  i32 numbers[ROUND_UP(m)];
  for (i32 i = 0; i < m; i += LANES) vput_i32(numbers + i, LANE_INDICES + i);
  strip s = {.c = c, .c_stride = call->c_stride, .numbers = numbers};
  if (p->a.along_k) multiply_rows(p, count, &s, numbers, &w);
  else if (n <= PANEL) multiply_lines(p, &s, &w);
  else multiply_slices(p, &s, &w);
}

/* The compiler sizes the scratch in dot.py. */
void dot(const dot_call *call) {
  for (i32 step = 0; call->is_strict && step < call->steps; step++) {
    operand a = at_step(call->a, (i64)step * call->pitch), b = at_step(call->b, (i64)step * call->pitch);
#if IS_PAIRED
    if (has_subnormals(&a, count_lines(&a, call->m, call->k)) || has_subnormals(&b, count_lines(&b, call->n, call->k)))
      return call->for_subnormals(call);
#endif
    spread_nans(&a, call->m, &b, call->n, call->k, call->c, call->c_stride, 1);
    spread_nans(&b, call->n, &a, call->m, call->k, call->c, 1, call->c_stride);
  }
  product steps[call->steps], *end = steps;
  for (i32 step = 0; step < call->steps; step++) *end = without_masked_edges(call, step), end += end->m && end->n;
  for (product *p = steps, *next; p < end; p = next) {
    next = p + join(call, p, end - p);
    multiply_steps(call, p, next - p);
  }
}

#include "dot/peak.h"
#if IS_PAIRED
#include "dot/trial.h"
#endif
