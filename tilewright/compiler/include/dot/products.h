/* The product of one step, or of a few short ones, for each way in which A can lie. */
#pragma once
#include "packing.h"
#include "shelf.h"
#if HAS_AMX
#include "amx.h"
#endif

/* The rows that meet a lone panel in one go. */
#define BAND 48
#define CLOSE_LINES 64
#define THIN 16

/* The corner of a step that the masks leave, and whether each operand has no masked element within it. `depth` is its
   length along K as the masks count, and `k` the same in elements, which may be pairs. */
typedef struct {
  operand a, b;
  i32 m, n, k, depth, a_is_unmasked, b_is_unmasked;
} product;

/* `scratch` moves on as it is used. */
typedef struct {
  element *scratch;
  shelf *shelf;
} workspace;

INLINE int is_thin(const product *p) { return !IS_PAIRED && min_i32(p->m, p->n) < THIN; }

/* BLAS libraries sum a thin product across the lanes of a vector, which rounds less than one long chain does. Summing
   short chains keeps up with that, and a thin product waits for memory anyway. */
static void multiply_in_short_chains(enum reading reading, const strip *whole, i32 rows, i32 vectors) {
  _Alignas(64) element sums[BAND * PANEL];
  const element *starts[BAND];
  run chain = *whole->runs;
  i32 numbers[BAND], length = SHORT_CHAIN * (chain.k > 4 * SHORT_CHAIN ? 2 : 1) * (reading == TWO_STEPS ? 2 : 1);
  if (chain.k <= length) return multiply_strip(reading, whole, rows, vectors);
  for (i32 r = 0; r < rows; r += LANES) vput_i32(numbers + r, LANE_INDICES + r);
  for (i32 i = 0; i < rows * vectors; i++) put(sums + i * LANES, (vector){0});
  if (reading == ROWS || reading == TWO_STEPS) {
    for (i32 r = 0; r < rows; r++) starts[r] = chain.a_lines[whole->numbers[r]];
    chain.a_lines = starts;
  }
  chain.panels += whole->column * chain.k;
  strip s = {sums, numbers, &chain, &chain, vectors * LANES, whole->first_row};
  for (; chain.from < chain.k; chain.from += length) {
    chain.to = min_i64(chain.from + length, chain.k);
    multiply_strip(reading, &s, rows, vectors);
  }
  for (i32 r = 0; r < rows; r++)
    for (i32 v = 0; v < vectors; v++) {
      element *to = whole->c + whole->column + whole->numbers[r] * whole->c_stride + v * LANES;
      put(to, get(to) + get(sums + (r * vectors + v) * LANES));
    }
}

/* So many rows, by every panel. */
static void multiply(const product *p, enum reading reading, strip *s, i32 rows) {
  for (s->column = 0; s->column < p->n; s->column += PANEL) {
    i32 vectors = min_i32(PANEL, ROUND_UP(p->n) - s->column) / LANES;
    if (is_thin(p)) multiply_in_short_chains(reading, s, rows, vectors);
    else multiply_strip(reading, s, rows, vectors);
  }
  s->numbers += rows;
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

static const element *find_panels(const product *p, workspace *w, int is_interleaved) {
  const operand *b = &p->b;
  i32 n = p->n, k = p->k, unmasked = p->b_is_unmasked, is_packed = 0;
  if (!b->along_k && unmasked && b->format == FORMAT_REGISTER && !is_interleaved && n <= PANEL && n % LANES == 0 && are_adjacent(b, k, n))
    return (const element *)b->starts[0];
  /* Two halves of a pair are two lines, even where the second is past the depth. */
  i32 lines = b->along_k ? n : IS_PAIRED ? 2 * k : k;
  label label = {lines, n, k, b->along_k, b->format, sizeof(element), IS_PAIRED, is_interleaved};
  element *panels = w->shelf ? shelved(w->shelf, b, label, &is_packed) : 0;
  if (is_packed) return panels;
  if (!panels) panels = w->scratch, w->scratch += (i64)ROUND_UP(n) * k;
  if (b->along_k) WITH_FORMAT(b->format, pack_panels_transposing, panels, b, n, k, unmasked && !(IS_PAIRED && p->depth % 2));
  else WITH_FORMAT(b->format, pack_panels, panels, b, n, k, unmasked);
  if (is_interleaved) interleave_rows(panels, k);
  return panels;
}

/* A's lines run along K. The steps have the same m and n, and one sum runs through all of them. */
static void multiply_rows(const product *steps, i32 count, strip *s, i32 *numbers, workspace *w) {
  i32 n = steps->n, live = count > 1 || steps->a_is_unmasked ? steps->m : number_live_rows(steps, numbers);
  int takes_two = TAKES_TWO_STEPS && n <= LANES;
  for (i32 t = 0; t < count; t++) takes_two &= steps[t].k % 2 == 0 && steps[t].k >= THIN;
  run runs[count];
  for (i32 t = 0; t < count; t++) {
    const product *p = steps + t;
    /* The microkernel needs a whole pair, so a lone half is copied. */
    i32 has_half = IS_PAIRED && p->depth % 2 && p->k > 1;
    runs[t] = (run){(const element *const *)p->a.starts, .panels = find_panels(p, w, takes_two), p->k, 0, p->k - has_half, has_half};
  }
  s->runs = runs, s->last_run = runs + count - 1, s->numbers_end = numbers + live;
  for (i32 i = 0, rows; i < live; i += rows) {
    rows = n > PANEL ? next_height(live - i, TALLEST(PANEL_VECTORS)) : min_i32(BAND, live - i);
    element *copies = w->scratch;
    for (const product *p = steps; p < steps + count; p++) {
      i32 length = IS_PAIRED ? max_i32(p->depth, 2) : p->depth;
      if (!p->a_is_unmasked || length > p->depth || (WIDENS && is_narrow(p->a.format)))
        copies = WITH_FORMAT(p->a.format, copy_narrow_or_masked, copies, ROUND_UP(p->k) + LANES, &p->a, numbers[i],
                             numbers[i + rows - 1] + 1, length, count > 1);
    }
    multiply(steps, takes_two ? TWO_STEPS : ROWS, s, rows);
  }
}

/* Lines that lie far apart are copied, since they would share a few of the cache's sets. Short ones are read too
   seldom to pay for that. */
static void bring_lines_close(const operand *x, i32 length, i32 k, i32 unmasked, element *copies) {
  i64 stride = ROUND_UP(length) > PANEL ? ROUND_UP(length) | LANES : ROUND_UP(length);
  if (IS_PAIRED || (length > 2 * LANES && (u64)(x->starts[k - 1] - x->starts[0]) > k * CLOSE_LINES * sizeof(element))) {
    WITH_FORMAT(x->format, copy_lines, copies, stride, x, length, k, unmasked);
    for (i32 i = 0; i < k; i++) x->starts[i] = (i64)(copies + i * stride);
  } else if (!unmasked || x->format != FORMAT_REGISTER) {
    WITH_FORMAT(x->format, copy_narrow_or_masked, copies, stride, x, 0, k, length, 1);
  }
}

/* A has a line for each k, and B is one panel wide. */
static void multiply_lines(const product *p, strip *s, workspace *w) {
  i32 n = p->n, k = p->k;
  const element *packed[k];
  run run = {(const element *const *)p->a.starts, (const element *const *)p->b.starts, .k = k, .to = k};
  if (IS_PAIRED || p->b.along_k || n % LANES) {
    const element *panel = find_panels(p, w, 0);
    for (i32 i = 0; i < k; i++) packed[i] = panel + i * ROUND_UP(n);
    run.b_lines = packed;
  } else {
    bring_lines_close(&p->b, n, k, p->b_is_unmasked, w->scratch);
    w->scratch += (i64)n * k;
  }
  bring_lines_close(&p->a, p->m, k, p->a_is_unmasked, w->scratch);
  for (s->runs = &run; s->first_row < p->m; s->first_row += BAND) multiply(p, LINES, s, min_i32(BAND, p->m - s->first_row));
}

/* A has a line for each k. Each of B's several panels would fetch a whole cache line for a few elements of it. */
static void multiply_slices(const product *p, strip *s, workspace *w) {
  i32 m = p->m, k = p->k;
  run run = {.panels = find_panels(p, w, 0), .k = k, .to = k};
  /* An odd number of vectors between lines spreads a column over the cache's sets. */
  i64 stride = ROUND_UP(m) | LANES;
  /* A slice is always MOST_ROWS wide, so the last one reads past the copies. */
  element *copies = w->scratch, *slice = copies + k * stride + ROUND_UP(MOST_ROWS);
  WITH_FORMAT(p->a.format, copy_lines, copies, stride, &p->a, m, k, p->a_is_unmasked);
  run.slice = slice, s->runs = &run;
  for (i32 i = 0, rows; i < m; i += rows) {
    rows = next_height(m - i, TALLEST(PANEL_VECTORS));
    for (i32 at = 0; at < k; at++) __builtin_memcpy(slice + at * MOST_ROWS, copies + at * stride + i, MOST_ROWS * sizeof(element));
    multiply(p, SLICE, s, rows);
  }
}

#if HAS_AMX
static void multiply_in_tiles(product p, element *c, i64 c_stride, workspace *w) {
  p.b_is_unmasked &= p.k % LANES == 0, p.k = ROUND_UP(p.k);
  i32 m = p.m, n = ROUND_UP(p.n), k = p.k;
  const element *panels = find_panels(&p, w, 0);
  element *blocks = w->scratch;
  claim_tiles();
  for (i32 i = 0; i < m; i += 2 * LANES) {
    pack_blocks(blocks, &p.a, i, k);
    if (i + LANES < m) pack_blocks(blocks + k * LANES, &p.a, i + LANES, k);
    for (i32 j = 0; j < n; j += 2 * LANES) {
      i32 panel = j / PANEL * PANEL;
      multiply_blocks(c + i * c_stride + j, c_stride, blocks, panels + (i64)panel * k + j - panel,
                      min_i32(PANEL, n - panel), k, i + LANES < m, j + LANES < n);
    }
  }
  release_tiles();
}
#endif
