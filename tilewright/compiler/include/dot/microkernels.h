/* The innermost loops: a few rows of A times a panel of B, with all their sums in registers. */
#pragma once
#include "lines.h"

#if IS_PAIRED
#include "pairs.h"
#define MULTIPLY_ADD(sum, a, b) sum = multiply_pairs(sum, splat_f32(a), b)
#else
#define MULTIPLY_ADD(sum, a, b) sum += (a) * (b)
#endif

#define PANEL_VECTORS (REGISTERS >= 32 ? 4 : 2)
#define PANEL (PANEL_VECTORS * LANES)
#define MOST_ROWS 8
#define TALLEST(vectors) ((vectors) == PANEL_VECTORS ? 6 : MOST_ROWS)

/* Where the microkernel finds element (r, i) of A. Row i of B lies in a panel, unless the reading says otherwise. */
enum reading {
  ROWS,  /* a_lines[numbers[r]][i] */
  /* The same, two elements at once, for a panel in which each two rows are interleaved. With one vector of columns,
     each multiplication would otherwise need a load of its own. */
  TWO_STEPS,
  LINES, /* a_lines[i][first_row + r], and row i of B is b_lines[i] */
  SLICE, /* slice[i * MOST_ROWS + r] */
};

/* One step's share of a product: the i in [from, to). The panel that starts at column j lies at panels + j * k. */
typedef struct {
  const element *const *a_lines, *const *b_lines, *slice, *panels;
  i64 k, from, to;
  /* Of bfloat16 rows that end in half a pair, which is the element at `to`. */
  i64 has_half;
} run;

/* Row r of the sum over the runs is added to c + numbers[r] * c_stride + column. Only rows come in several runs. */
typedef struct {
  element *c;
  const i32 *numbers;
  const run *runs, *last_run;
  i64 c_stride, first_row, column;
  const i32 *numbers_end;
} strip;

#define EACH_SUM UNROLLED for (int r = 0; r < height; r++) UNROLLED for (int v = 0; v < vectors; v++)

INLINE vector pair_in_every_lane(const element *pair) {
  typedef f64 pairs __attribute__((vector_size(sizeof(vector))));
  typedef f64 unaligned_pair __attribute__((aligned(1)));
  /* Subtracting zero only repeats the value, and compilers emit no arithmetic for it. */
  return (vector)(*(const unaligned_pair *)pair - (pairs){0});
}

/* The hardware would find each row only after its first lines have been waited for. */
INLINE void prefetch_rows(const run *run, const i32 *numbers, const i32 *end, int count) {
  _Pragma("GCC unroll 1") for (; count-- && numbers < end; numbers++)
    for (i64 i = 0; i < run->k; i += 64 / sizeof(element)) __builtin_prefetch(run->a_lines[*numbers] + i, 0, 2);
}

/* Takes the rows [first, stop), `height` at a time. Sums start from zero, which keeps long reductions accurate. */
INLINE void microkernel(const enum reading reading, const int height, const int vectors, const strip *s, i64 first, i64 stop) {
  const int reads_rows = reading == ROWS || reading == TWO_STEPS;
  for (; first < stop; first += height) {
    vector sums[MOST_ROWS][PANEL_VECTORS], b[PANEL_VECTORS];
    EACH_SUM sums[r][v] = (vector){0};
    const run *run = s->runs;
    do {
      i64 i = run->from;
      const i64 end = run->to;
      const element *row[MOST_ROWS], *panel = run->panels + s->column * run->k + i * (reading == TWO_STEPS ? 1 : vectors) * LANES;
      if (reads_rows) UNROLLED for (int r = 0; r < height; r++) row[r] = run->a_lines[s->numbers[first + r]];
      if (reads_rows && s->column == 0) prefetch_rows(run, s->numbers + first + height, s->numbers_end, height);
      do {
        UNROLLED for (int v = 0; v < vectors; v++) b[v] = get((reading == LINES ? run->b_lines[i] : panel) + v * LANES);
        if (reading == ROWS) EACH_SUM MULTIPLY_ADD(sums[r][v], row[r][i], b[v]);
        if (reading == TWO_STEPS) EACH_SUM sums[r][v] += pair_in_every_lane(row[r] + i) * b[v];
        if (reading == LINES) EACH_SUM MULTIPLY_ADD(sums[r][v], run->a_lines[i][s->first_row + first + r], b[v]);
        if (reading == SLICE) EACH_SUM MULTIPLY_ADD(sums[r][v], run->slice[i * MOST_ROWS + first + r], b[v]);
        panel += vectors * LANES, i += reading == TWO_STEPS ? 2 : 1;
      } while (i < end);
#if IS_PAIRED
      if (reading == ROWS && run->has_half)
        EACH_SUM MULTIPLY_ADD(sums[r][v], bitcast_i32(*(const u16 *)(row[r] + end)), get(panel + v * LANES));
#endif
    } while (reads_rows && run++ != s->last_run);
    element *c = s->c + s->column;
    const i32 *numbers = s->numbers + first;
    const i64 c_stride = s->c_stride;
    UNROLLED for (int r = 0; r < height; r++) {
      element *to = c + numbers[r] * c_stride;
      if (reading == TWO_STEPS)
        put(to, get(to) + (SHUFFLE(sums[r][0], sums[r][1], EACH_LANE(EVERY_OTHER, 0)) + SHUFFLE(sums[r][0], sums[r][1], EACH_LANE(EVERY_OTHER, 1))));
      else UNROLLED for (int v = 0; v < vectors; v++) put(to + v * LANES, get(to + v * LANES) + sums[r][v]);
    }
  }
}

typedef void microkernel_function(const strip *, i64, i64);
#define DEFINE(reading, height, vectors)                                              \
  static void reading##_##height##x##vectors(const strip *s, i64 first, i64 stop) {   \
    microkernel(reading, height, vectors, s, first, stop);                            \
  }
#define ENTRY(reading, height, vectors) [reading][height][vectors] = reading##_##height##x##vectors,
#define SHORT(F, reading, vectors) F(reading, 1, vectors) F(reading, 3, vectors) F(reading, 4, vectors) F(reading, 6, vectors)
#define TALL(F, reading, vectors) SHORT(F, reading, vectors) F(reading, 8, vectors)
#define TAKES_TWO_STEPS (IS_FLOAT32 && !IS_PAIRED)
#if TAKES_TWO_STEPS
#define IF_TWO_STEPS(...) __VA_ARGS__
#else
#define IF_TWO_STEPS(...)
#endif
#if PANEL_VECTORS == 4
#define WIDTHS(F, reading) TALL(F, reading, 1) TALL(F, reading, 2) TALL(F, reading, 3) SHORT(F, reading, 4)
#define SHAPES(F) WIDTHS(F, ROWS) WIDTHS(F, LINES) IF_TWO_STEPS(TALL(F, TWO_STEPS, 2)) \
  SHORT(F, SLICE, 1) SHORT(F, SLICE, 2) SHORT(F, SLICE, 3) SHORT(F, SLICE, 4)
#else
#define WIDTHS(F, reading) TALL(F, reading, 1) SHORT(F, reading, 2)
#define SHAPES(F) WIDTHS(F, ROWS) WIDTHS(F, LINES) IF_TWO_STEPS(SHORT(F, TWO_STEPS, 2)) SHORT(F, SLICE, 1) SHORT(F, SLICE, 2)
#endif
SHAPES(DEFINE)
static microkernel_function *const microkernels[SLICE + 1][MOST_ROWS + 1][PANEL_VECTORS + 1] = {SHAPES(ENTRY)};

/* How many of the rows that are left to take next. One or two alone would wait for their own sums. */
INLINE i32 next_height(i32 left, i32 tallest) {
  static const i8 heights[] = {0, 1, 1, 3, 4, 4, 6, 4, 4, 6, 6};
  return left == tallest || left > tallest + 2 ? tallest : heights[left];
}

INLINE void multiply_strip(enum reading reading, const strip *s, i32 rows, i32 vectors) {
  vectors = reading == TWO_STEPS ? 2 : vectors;
  i32 tallest = TALLEST(vectors), left = vectors == PANEL_VECTORS ? rows % 6 : rows % MOST_ROWS;
  i32 done = max_i32(0, rows - left - (left == 1 || left == 2 ? tallest : 0));
  if (done) microkernels[reading][tallest][vectors](s, 0, done);
  for (i32 height; done < rows; done += height) {
    height = next_height(rows - done, tallest);
    microkernels[reading][height][vectors](s, done, done + height);
  }
}
