/* tt.dot. Built once for each accumulator type ELEMENT, with LANES of them to a register and REGISTERS registers.
   A build that WIDENS also takes 16-bit operands, and one that IS_PAIRED takes only bfloat16, which it keeps narrow.

   B is packed into panels that the microkernel streams through. Operands are read where they lie when they can be.
   Wholly masked rows of A and columns of B may be skipped, so their results stay as they were even when
   the other operand holds an infinity. */
#include "dot/few_rows.h"
#include "dot/packing.h"
#if HAS_AMX
#include "dot/amx.h"
#endif

/* The rows that meet a lone panel in one go. */
#define BAND 48
#define CLOSE_LINES 64
#define THIN 16

/* The corner of the product that the masks leave, and whether each operand has no masked element within it. */
typedef struct {
  operand a, b;
  i32 m, n, k, a_is_unmasked, b_is_unmasked;
} product;

/* BLAS libraries sum a thin product across the lanes of a vector, which rounds less than one long chain does. Summing
   short chains keeps up with that, and a thin product waits for memory anyway. */
static void multiply_in_short_chains(enum reading reading, const strip *whole, i32 rows, i32 vectors) {
  _Alignas(64) element sums[BAND * PANEL];
  const element *starts[BAND];
  i32 numbers[BAND], chain = SHORT_CHAIN * (whole->k > 4 * SHORT_CHAIN ? 2 : 1) * (reading == TWO_STEPS ? 2 : 1);
  if (whole->k <= chain) return multiply_strip(reading, whole, rows, vectors);
  for (i32 r = 0; r < rows; r += LANES) vput_i32(numbers + r, LANE_INDICES + r);
  for (i32 i = 0; i < rows * vectors; i++) put(sums + i * LANES, (vector){0});
  strip s = *whole;
  if (reading == ROWS || reading == TWO_STEPS) {
    for (i32 r = 0; r < rows; r++) starts[r] = whole->a_lines[whole->numbers[r]];
    s.a_lines = starts;
  }
  s.c = sums, s.numbers = numbers, s.c_stride = vectors * LANES;
  for (; s.from < whole->k; s.from += chain) {
    s.k = min_i64(chain, whole->k - s.from);
    multiply_strip(reading, &s, rows, vectors);
  }
  for (i32 r = 0; r < rows; r++)
    for (i32 v = 0; v < vectors; v++) {
      element *to = whole->c + whole->numbers[r] * whole->c_stride + v * LANES;
      put(to, get(to) + get(sums + (r * vectors + v) * LANES));
    }
}

static void multiply(const product *p, enum reading reading, const strip *s, i32 rows, i32 columns) {
  if (!IS_PAIRED && min_i32(p->m, p->n) < THIN) multiply_in_short_chains(reading, s, rows, ROUND_UP(columns) / LANES);
  else multiply_strip(reading, s, rows, ROUND_UP(columns) / LANES);
}

/* Gathered rows are often absent, and those that remain close ranks. */
static i32 number_live_rows(const product *p, i32 *restrict numbers) {
  i32 live = 0;
  for (i32 i = 0; i < p->m; i += LANES) {
    u32 bits = bits_of(vget_i32(p->a.firsts + i) < vget_i32(p->a.stops + i), p->m - i);
    if (bits == (1u << LANES) - 1) vput_i32(numbers + live, LANE_INDICES + i), live += LANES;
    else UNROLLED FOR_LANES numbers[live] = i + l, live += bits >> l & 1;
  }
  return live;
}

static const element *find_panels(const product *p, element *scratch) {
  const operand *b = &p->b;
  if (b->along_k) WITH_FORMAT(b->format, pack_panels_transposing, scratch, b, p->n, p->k, p->b_is_unmasked);
  else if (p->b_is_unmasked && b->format == FORMAT_REGISTER && p->n <= PANEL && p->n % LANES == 0 && are_adjacent(b, p->k, p->n))
    return (const element *)b->starts[0];
  else WITH_FORMAT(b->format, pack_panels, scratch, b, p->n, p->k, p->b_is_unmasked);
  return scratch;
}

/* A's lines run along K. */
static void multiply_rows(const product *p, strip *s, i32 *numbers, element *scratch) {
  const operand *a = &p->a;
  i32 n = p->n, k = p->k, live = p->a_is_unmasked ? p->m : number_live_rows(p, numbers);
  enum reading reading = TAKES_TWO_STEPS && n <= LANES && k % 2 == 0 && k >= THIN ? TWO_STEPS : ROWS;
  const element *panels = find_panels(p, scratch);
  if (reading == TWO_STEPS) interleave_rows(scratch, panels, k), panels = scratch;
  element *c = s->c, *copies = scratch + (i64)ROUND_UP(n) * k;
  for (i32 i = 0, count; i < live; i += count, s->numbers += count) {
    count = n > PANEL ? next_height(live - i, TALLEST(PANEL_VECTORS)) : min_i32(BAND, live - i);
    if (!p->a_is_unmasked || a->format != FORMAT_REGISTER)
      WITH_FORMAT(a->format, copy_narrow_or_masked, copies, ROUND_UP(k) + LANES, a, numbers[i], numbers[i + count - 1] + 1, k, 0);
    for (i32 j = 0; j < n; j += PANEL) {
      s->c = c + j, s->panel = panels + (i64)j * k;
      multiply(p, reading, s, count, min_i32(PANEL, n - j));
    }
  }
}

/* Lines that lie far apart are copied, since they would share a few of the cache's sets. */
static void bring_lines_close(const operand *x, i32 length, i32 k, i32 unmasked, element *copies) {
  i64 stride = ROUND_UP(length) > PANEL ? ROUND_UP(length) | LANES : ROUND_UP(length);
  if (IS_PAIRED || (u64)(x->starts[k - 1] - x->starts[0]) > k * CLOSE_LINES * sizeof(element)) {
    WITH_FORMAT(x->format, copy_lines, copies, stride, x, length, k, unmasked);
    for (i32 i = 0; i < k; i++) x->starts[i] = (i64)(copies + i * stride);
  } else if (!unmasked || x->format != FORMAT_REGISTER) {
    WITH_FORMAT(x->format, copy_narrow_or_masked, copies, stride, x, 0, k, length, 1);
  }
}

/* A has a line for each k, and B is one panel wide. */
static void multiply_lines(const product *p, strip *s, element *scratch) {
  i32 n = p->n, k = p->k;
  const element *packed[k];
  s->b_lines = (const element *const *)p->b.starts;
  if (IS_PAIRED || p->b.along_k || n % LANES) {
    const element *panel = find_panels(p, scratch);
    for (i32 i = 0; i < k; i++) packed[i] = panel + i * ROUND_UP(n);
    s->b_lines = packed;
  } else {
    bring_lines_close(&p->b, n, k, p->b_is_unmasked, scratch);
  }
  bring_lines_close(&p->a, p->m, k, p->a_is_unmasked, scratch + (i64)ROUND_UP(n) * k);
  for (; s->first_row < p->m; s->first_row += BAND, s->numbers += BAND) multiply(p, LINES, s, min_i32(BAND, p->m - s->first_row), n);
}

/* A has a line for each k. Each of B's several panels would fetch a whole cache line for a few elements of it. */
static void multiply_slices(const product *p, strip *s, element *scratch) {
  i32 m = p->m, n = p->n, k = p->k;
  const element *panels = find_panels(p, scratch);
  /* An odd number of vectors between lines spreads a column over the cache's sets. */
  i64 stride = ROUND_UP(m) | LANES;
  /* A slice is always MOST_ROWS wide, so the last one reads past the copies. */
  element *c = s->c, *copies = scratch + (i64)ROUND_UP(n) * k, *slice = copies + k * stride + ROUND_UP(MOST_ROWS);
  WITH_FORMAT(p->a.format, copy_lines, copies, stride, &p->a, m, k, p->a_is_unmasked);
  for (i32 i = 0, count; i < m; i += count, s->numbers += count) {
    count = next_height(m - i, TALLEST(PANEL_VECTORS));
    for (i32 at = 0; at < k; at++) __builtin_memcpy(slice + at * MOST_ROWS, copies + at * stride + i, MOST_ROWS * sizeof(element));
    for (i32 j = 0; j < n; j += PANEL) {
      s->c = c + j, s->slice = slice, s->panel = panels + (i64)j * k;
      multiply(p, SLICE, s, count, min_i32(PANEL, n - j));
    }
  }
}

#if HAS_AMX
static void multiply_in_tiles(const product *p, element *c, i64 c_stride, element *scratch) {
  i32 m = p->m, n = ROUND_UP(p->n), k = p->k;
  const element *panels = find_panels(p, scratch);
  element *blocks = scratch + (i64)n * k;
  claim_tiles();
  for (i32 i = 0; i < m; i += 2 * LANES) {
    pack_blocks(blocks, &p->a, i, k);
    if (i + LANES < m) pack_blocks(blocks + k * LANES, &p->a, i + LANES, k);
    for (i32 j = 0; j < n; j += 2 * LANES) {
      i32 panel = j / PANEL * PANEL;
      multiply_blocks(c + i * c_stride + j, c_stride, blocks, panels + (i64)panel * k + j - panel,
                      min_i32(PANEL, n - panel), k, i + LANES < m, j + LANES < n);
    }
  }
  release_tiles();
}
#endif

static product without_masked_edges(operand a, operand b, i32 m, i32 n, i32 k) {
  corner of_a = measure(&a, a.along_k ? m : k), of_b = measure(&b, b.along_k ? n : k);
  i32 a_depth = a.along_k ? of_a.length : of_a.lines, b_depth = b.along_k ? of_b.length : of_b.lines;
  m = a.along_k ? of_a.lines : of_a.length;
  n = b.along_k ? of_b.lines : of_b.length;
  k = max_i32(a_depth, b_depth);
  return (product){a, b, m, n, k, of_a.unmasked && a_depth == k, of_b.unmasked && b_depth == k};
}

/* The compiler sizes `scratch` in dot.py. */
void dot(element *c, i64 c_stride, operand a, operand b, i32 tile_m, i32 tile_n, i32 tile_k, element *scratch) {
  product p = without_masked_edges(a, b, tile_m, tile_n, tile_k);
  i32 m = p.m, n = p.n;
  if (!m || !n) return;
  if (a.along_k && m <= FEW_ROWS && p.k > 4 * SHORT_CHAIN) {
    element *rows = scratch + FEW_ROWS * ROUND_UP(n);
    for (i32 r = 0; r < m; r++) WITH_STORED_FORMAT(a.format, copy_line, rows + r * ROUND_UP(p.k), line_of(&a, r), 0, p.k);
    WITH_STORED_FORMAT(b.format, multiply_few_rows, c, c_stride, rows, &b, m, n, p.k, p.b_is_unmasked, scratch);
    return;
  }
#if IS_PAIRED
  i32 a_masks[2][ROUND_UP(m) + LANES], b_masks[2][ROUND_UP(n)];
  if (a.along_k) scratch = count_in_pairs(&p.a, min_i32(tile_m, ROUND_UP(m)), a_masks[0], a_masks[1], scratch);
  if (b.along_k) scratch = count_in_pairs(&p.b, n, b_masks[0], b_masks[1], scratch);
  p.k = (p.k + 1) / 2;
#if HAS_AMX
  if (may_use_tiles && tile_m % LANES == 0 && tile_k % (2 * LANES) == 0) {
    p.b_is_unmasked &= p.k % LANES == 0, p.k = ROUND_UP(p.k);
    return multiply_in_tiles(&p, c, c_stride, scratch);
  }
#endif
#endif
  i32 numbers[ROUND_UP(m)];
  for (i32 i = 0; i < m; i += LANES) vput_i32(numbers + i, LANE_INDICES + i);
  strip s = {.c = c, .c_stride = c_stride, .numbers = numbers, .a_lines = (const element *const *)a.starts, .k = p.k};
  if (a.along_k) multiply_rows(&p, &s, numbers, scratch);
  else if (n <= PANEL) multiply_lines(&p, &s, scratch);
  else multiply_slices(&p, &s, scratch);
}

#include "dot/peak.h"
#if IS_PAIRED
#include "dot/trial.h"
#endif
