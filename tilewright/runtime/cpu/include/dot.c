/* tt.dot. Built once for each accumulator type ELEMENT, with LANES of them to a register and REGISTERS registers.

   B is packed into panels that the microkernel streams through. Operands are read where they lie when they can be.
   Wholly masked rows of A and columns of B may be skipped, so their results stay as they were even when
   the other operand holds an infinity. */
#include "dot/few_rows.h"
#include "dot/packing.h"

/* The rows that meet a lone panel in one go. */
#define BAND 48
#define CLOSE_LINES 64
#define THIN 16

/* The unmasked corner of the product. An operand is solid if none of it is masked within that. */
typedef struct {
  operand a, b;
  i32 m, n, k, a_is_solid, b_is_solid;
} product;

/* BLAS libraries sum a thin product across the lanes of a vector, which rounds less than one long chain does. Summing
   short chains keeps up with that, and a thin product waits for memory anyway. */
static void multiply_in_short_chains(enum reading reading, const strip *whole, i32 rows, i32 vectors) {
  _Alignas(64) element sums[BAND * PANEL];
  const element *starts[BAND];
  i32 numbers[BAND], chain = SHORT_CHAIN * (whole->k > 4 * SHORT_CHAIN ? 2 : 1) * (reading == PAIRS ? 2 : 1);
  if (whole->k <= chain) return multiply_strip(reading, whole, rows, vectors);
  for (i32 r = 0; r < rows; r += LANES) vput_i32(numbers + r, LANE_INDICES + r);
  for (i32 i = 0; i < rows * vectors; i++) put(sums + i * LANES, (vector){0});
  for (i32 r = 0; r < rows && reading != COLUMNS; r++) starts[r] = whole->rows[whole->numbers[r]];
  strip s = *whole;
  s.c = sums, s.rows = starts, s.numbers = numbers, s.c_stride = vectors * LANES;
  for (; s.from < whole->k; s.from += chain, s.panel += chain * vectors * LANES) {
    s.k = min_i64(chain, whole->k - s.from);
    multiply_strip(reading, &s, rows, vectors);
  }
  for (i32 r = 0; r < rows; r++)
    for (i32 v = 0; v < vectors; v++) {
      element *to = whole->c + whole->numbers[r] * whole->c_stride + v * LANES;
      put(to, get(to) + get(sums + (r * vectors + v) * LANES));
    }
}

/* The elements from each k to the next if the microkernel could read them where they lie, else 0. */
static i64 step_in_place(const operand *x, i32 k, i32 solid) {
  return solid && !x->along_k && x->format == FORMAT_REGISTER ? spacing(x, k) : 0;
}

/* Gathered rows are often absent, and those that remain close ranks. */
static i32 number_live_rows(const product *p, i32 *restrict numbers) {
  if (!p->a.along_k || p->a_is_solid) {
    for (i32 i = 0; i < p->m; i += LANES) vput_i32(numbers + i, LANE_INDICES + i);
    return p->m;
  }
  i32 live = 0;
  for (i32 i = 0; i < p->m; i += LANES) {
    u32 bits = bits_of(vget_i32(p->a.firsts + i) < vget_i32(p->a.stops + i), p->m - i);
    if (bits == (1u << LANES) - 1) vput_i32(numbers + live, LANE_INDICES + i), live += LANES;
    else UNROLLED FOR_LANES numbers[live] = i + l, live += bits >> l & 1;
  }
  return live;
}

static const element *find_panels(const product *p, enum reading reading, element *scratch) {
  const element *panels = scratch;
  if (p->b.along_k) WITH_FORMAT(p->b.format, pack_panels_transposing, scratch, &p->b, p->n, p->k, p->b_is_solid);
  else if (p->n <= PANEL && step_in_place(&p->b, p->k, p->b_is_solid) == p->n && p->n % LANES == 0) panels = (element *)p->b.starts[0];
  else WITH_FORMAT(p->b.format, pack_panels, scratch, &p->b, p->n, p->k, p->b_is_solid);
  if (reading != PAIRS) return panels;
  interleave_rows(scratch, panels, p->k);
  return scratch;
}

static void multiply_panels(element *c, i64 c_stride, const product *p, element *scratch) {
  const operand *a = &p->a;
  i32 m = p->m, n = p->n, k = p->k, numbers[ROUND_UP(m)], live = number_live_rows(p, numbers);
  enum reading reading = !a->along_k ? COLUMNS : IS_FLOAT32 && n <= LANES && k % 2 == 0 && k >= THIN ? PAIRS : ROWS;
  const element *panels = find_panels(p, reading, scratch), *columns = (const element *)a->starts[0];
  element *copies = scratch + (i64)ROUND_UP(n) * k, *slice = 0;
  i64 a_step = step_in_place(a, k, p->a_is_solid);
  if (reading == COLUMNS && (a_step <= 0 || a_step > CLOSE_LINES)) {
    /* An odd number of vectors between lines spreads a column over the cache's sets. */
    a_step = ROUND_UP(m) | LANES;
    columns = copies;
    WITH_FORMAT(a->format, copy_lines, copies, a_step, a, m, k, p->a_is_solid);
    /* Several panels would each fetch a whole cache line for a few elements of every line of A. */
    if (n > PANEL) slice = copies + k * a_step + LANES;
  }
  strip s = {.rows = (const element *const *)a->starts, .c_stride = c_stride, .a_step = slice ? MOST_ROWS : a_step, .k = k};
  for (i32 i = 0, count; i < live; i += count) {
    count = n > PANEL ? next_height(live - i, TALLEST(PANEL_VECTORS)) : min_i32(BAND, live - i);
    s.numbers = numbers + i, s.columns = slice ? slice : columns + i;
    for (i32 at = 0; slice && at < k; at++)
      __builtin_memcpy(slice + at * MOST_ROWS, columns + at * a_step + i, MOST_ROWS * sizeof(element));
    if (a->along_k && (!p->a_is_solid || a->format != FORMAT_REGISTER))
      WITH_FORMAT(a->format, copy_awkward_rows, copies, a, numbers[i], numbers[i + count - 1] + 1, k);
    for (i32 j = 0; j < n; j += PANEL) {
      i32 vectors = min_i32(PANEL, ROUND_UP(n) - j) / LANES;
      s.c = c + j, s.panel = panels + (i64)j * k;
      if (min_i32(m, n) < THIN) multiply_in_short_chains(reading, &s, count, vectors);
      else multiply_strip(reading, &s, count, vectors);
    }
  }
}

/* The compiler sizes `scratch` in dot.py. */
void dot(element *c, i64 c_stride, operand a, operand b, i32 m, i32 n, i32 k, element *scratch) {
  corner of_a = measure(&a, a.along_k ? m : k), of_b = measure(&b, b.along_k ? n : k);
  i32 a_depth = a.along_k ? of_a.length : of_a.lines, b_depth = b.along_k ? of_b.length : of_b.lines;
  m = a.along_k ? of_a.lines : of_a.length;
  n = b.along_k ? of_b.lines : of_b.length;
  k = max_i32(a_depth, b_depth);
  if (!m || !n) return;
  product p = {a, b, m, n, k, of_a.solid && a_depth == k, of_b.solid && b_depth == k};
  if (m > FEW_ROWS || !a.along_k || k <= 4 * SHORT_CHAIN) return multiply_panels(c, c_stride, &p, scratch);
  element *rows = scratch + FEW_ROWS * ROUND_UP(n);
  for (i32 r = 0; r < m; r++) WITH_FORMAT(a.format, copy_line, rows + r * ROUND_UP(k), line_of(&a, r), 0, k);
  WITH_FORMAT(b.format, multiply_few_rows, c, c_stride, rows, &b, m, n, k, p.b_is_solid, scratch);
}
