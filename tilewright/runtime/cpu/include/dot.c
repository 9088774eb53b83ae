/* tt.dot. Built once for each accumulator type ELEMENT, with LANES of them to a register and REGISTERS registers.

   B is packed into panels that the microkernel streams through. Rows of A are read where they lie when they can be.
   Wholly masked rows of A and columns of B may be skipped, so their results stay as they were even when
   the other operand holds an infinity. */
#include "memory.h"
#include "support.h"
#include "transpose.h"

#define PANEL_VECTORS (REGISTERS >= 32 ? 4 : 2)
#define PANEL (PANEL_VECTORS * LANES)
#define MOST_ROWS 8
#define ROUND_UP(x) (((x) + LANES - 1) & -LANES)
#define PREFETCH_LINES 8
#define CLOSE_LINES 64
#define THIN 16
#define SHORT_CHAIN 16
#define FEW_ROWS 2
#define STREAMS 8

/* Calls a function with `format` as a constant, so that its loops hold no switch. */
#if IS_FLOAT32
#define WITH_FORMAT(format, function, ...)                      \
  (format == FORMAT_F16    ? function(FORMAT_F16, __VA_ARGS__)  \
   : format == FORMAT_BF16 ? function(FORMAT_BF16, __VA_ARGS__) \
                           : function(FORMAT_REGISTER, __VA_ARGS__))
#else
#define WITH_FORMAT(format, function, ...) function(FORMAT_REGISTER, __VA_ARGS__)
#endif

typedef struct line {
  i64 start;
  i32 first, stop;
} line;

INLINE line line_of(const operand *x, i32 i) { return (line){x->starts[i], x->firsts[i], x->stops[i]}; }
INLINE int covers(line line, i32 first, i32 stop) { return line.first <= first && line.stop >= stop; }
INLINE i64 size_of(enum format format) { return format == FORMAT_REGISTER ? sizeof(element) : 2; }

INLINE vector fetch_whole(enum format format, i64 start, i32 at) {
  i64 address = start + at * size_of(format);
#if IS_FLOAT32
  if (format != FORMAT_REGISTER) return format == FORMAT_F16 ? vload_f16(address) : vload_bf16(address);
#endif
  return get((void *)address);
}

INLINE vector fetch(enum format format, line line, i32 at) {
  if (covers(line, at, at + LANES)) return fetch_whole(format, line.start, at);
  if (line.stop <= max_i32(at, line.first)) return (vector){0};
  i64 address = line.start + at * size_of(format);
  i32 first = line.first - at, stop = line.stop - at;
#if IS_FLOAT32
  if (format != FORMAT_REGISTER)
    return format == FORMAT_F16 ? vload_some_f16(address, first, stop) : vload_some_bf16(address, first, stop);
#endif
  return JOIN(vload_some_, ELEMENT)(address, first, stop);
}

INLINE void copy_line(enum format format, element *to, line line, i32 first, i32 stop) {
  if (covers(line, first, ROUND_UP(stop)))
    for (i32 j = first; j < stop; j += LANES) put(to + j - first, fetch_whole(format, line.start, j));
  else
    for (i32 j = first; j < stop; j += LANES) put(to + j - first, fetch(format, line, j));
}

INLINE void prefetch_line(const operand *x, i32 i, i64 bytes) {
  for (i64 offset = 0; offset < bytes; offset += 64) __builtin_prefetch((char *)x->starts[i] + offset);
}

/* The smallest corner of an operand that holds everything unmasked. It is `solid` if nothing in it is masked. */
typedef struct {
  i32 lines, length, solid;
} corner;

static corner measure(const operand *x, i32 lines) {
  while (lines && x->firsts[lines - 1] >= x->stops[lines - 1]) lines--;
  if (!lines) return (corner){0};
  i32 i = 0, length = x->stops[0], differs = 0;
  vi32 differences = {0};
  for (; i + LANES <= lines; i += LANES) differences |= vget_i32(x->firsts + i) | (vget_i32(x->stops + i) ^ length);
  for (; i < lines; i++) differs |= x->firsts[i] | (x->stops[i] ^ length);
  FOR_LANES differs |= differences[l];
  for (i = 0; differs && i < lines; i++) length = max_i32(length, x->stops[i]);
  return (corner){lines, length, !differs};
}

/* The elements from each line to the next if that is always the same, else 0. */
static i64 spacing(const operand *x, i32 lines) {
  i64 bytes = lines > 1 ? x->starts[1] - x->starts[0] : 0, differs = 0;
  for (i32 i = 2; i < lines; i++) differs |= (x->starts[i] - x->starts[i - 1]) ^ bytes;
  return differs ? 0 : bytes / (i64)sizeof(element);
}

/* The panel that starts at column j lies at j * k, and holds k rows of up to PANEL elements. */
INLINE void pack_panels(enum format format, element *panels, const operand *b, i32 n, i32 k, i32 solid) {
  if (solid && n < LANES) {
    for (i32 i = 0; i < k; i++) put(panels + i * LANES, fetch(format, (line){b->starts[i], 0, n}, 0));
    return;
  }
  for (i32 i = 0; i < k; i++) {
    line line = line_of(b, i);
    if (n > PANEL && i + PREFETCH_LINES < k) prefetch_line(b, i + PREFETCH_LINES, n * size_of(format));
    i32 j = 0;
    for (i32 whole = line.first ? 0 : line.stop; j + PANEL <= whole; j += PANEL) {
      element *to = panels + (i64)j * k + i * PANEL;
      UNROLLED for (int v = 0; v < PANEL; v += LANES) put(to + v, fetch_whole(format, line.start, j + v));
    }
    for (; j < n; j += PANEL) {
      i32 width = min_i32(PANEL, ROUND_UP(n) - j);
      copy_line(format, panels + (i64)j * k + i * width, line, j, j + width);
    }
  }
}

INLINE void pack_panels_transposing(enum format format, element *panels, const operand *b, i32 n, i32 k) {
  for (i32 j = 0; j < n; j += LANES) {
    i32 panel = j / PANEL * PANEL, width = min_i32(PANEL, ROUND_UP(n) - panel), whole = j + LANES <= n ? k : 0;
    element *to = panels + (i64)panel * k + j - panel;
    for (i32 l = 0; l < LANES && whole; l++) whole = b->firsts[j + l] ? 0 : min_i32(whole, b->stops[j + l]);
    i32 i = 0, ahead = j + 2 * LANES <= n ? j + LANES : j;
    vector block[LANES];
    for (; i + LANES <= whole; i += LANES) {
      UNROLLED FOR_LANES {
        block[l] = fetch_whole(format, b->starts[j + l], i);
        __builtin_prefetch((char *)b->starts[ahead + l] + i * size_of(format), 0, 2);
      }
      transpose_block(block);
      UNROLLED FOR_LANES put(to + (i + l) * width, block[l]);
    }
    for (; i < k; i += LANES) {
      vector edge[LANES];
      FOR_LANES edge[l] = j + l < n ? fetch(format, line_of(b, j + l), i) : (vector){0};
      transpose_block(edge);
      for (i32 l = 0; l < min_i32(LANES, k - i); l++) put(to + (i + l) * width, edge[l]);
    }
  }
}

INLINE void copy_lines(enum format format, element *to, i64 stride, const operand *a, i32 m, i32 k) {
  for (i32 i = 0; i < k; i++) {
    if (i + PREFETCH_LINES < k) prefetch_line(a, i + PREFETCH_LINES, m * size_of(format));
    copy_line(format, to + i * stride, line_of(a, i), 0, m);
  }
}

/* Element i of row r of A is a[r][i * a_step], and its results go to c[r] + column. Sums start from zero, which keeps long reductions accurate. */
INLINE void microkernel(const int rows, const int vectors, element *const *c, i64 column, const element *const *a,
                        i64 a_step, const element *panel, i32 k) {
  vector sums[MOST_ROWS][PANEL_VECTORS];
  const element *row[MOST_ROWS];
  UNROLLED for (int r = 0; r < rows; r++) {
    row[r] = a[r];
    UNROLLED for (int v = 0; v < vectors; v++) sums[r][v] = (vector){0};
  }
  _Pragma("GCC unroll 2") for (i64 at = 0, stop = k * a_step; at < stop; at += a_step, panel += vectors * LANES) {
    vector b[PANEL_VECTORS];
    UNROLLED for (int v = 0; v < vectors; v++) b[v] = get(panel + v * LANES);
    UNROLLED for (int r = 0; r < rows; r++) {
      UNROLLED for (int v = 0; v < vectors; v++) sums[r][v] += row[r][at] * b[v];
    }
  }
  UNROLLED for (int r = 0; r < rows; r++) {
    element *to = c[r] + column;
    UNROLLED for (int v = 0; v < vectors; v++) put(to + v * LANES, get(to + v * LANES) + sums[r][v]);
  }
}

typedef void microkernel_function(element *const *, i64, const element *const *, i64, const element *, i32);
#define DEFINE(rows, vectors)                                                                                    \
  static void microkernel_##rows##x##vectors(element *const *c, i64 column, const element *const *a, i64 a_step, \
                                             const element *panel, i32 k) {                                      \
    microkernel(rows, vectors, c, column, a, a_step, panel, k);                                                  \
  }
#define ENTRY(rows, vectors) [rows][vectors] = microkernel_##rows##x##vectors,
#define UP_TO_SIX_ROWS(F, vectors) F(1, vectors) F(2, vectors) F(4, vectors) F(6, vectors)
#if PANEL_VECTORS == 4
#define SHAPES(F) UP_TO_SIX_ROWS(F, 1) UP_TO_SIX_ROWS(F, 2) UP_TO_SIX_ROWS(F, 3) UP_TO_SIX_ROWS(F, 4) F(8, 1) F(8, 2) F(8, 3)
#else
#define SHAPES(F) UP_TO_SIX_ROWS(F, 1) UP_TO_SIX_ROWS(F, 2) F(8, 1)
#endif
SHAPES(DEFINE)
static microkernel_function *const microkernels[MOST_ROWS + 1][PANEL_VECTORS + 1] = {SHAPES(ENTRY)};

/* BLAS libraries sum a thin product across the lanes of a vector, which rounds less than one long chain does. Summing
   short chains keeps up with that, and a thin product waits for memory anyway. */
static void multiply_in_short_chains(i32 rows, i32 vectors, element *const *c, i64 column, const element *const *a,
                                     i64 a_step, const element *panel, i32 k) {
  element sums[MOST_ROWS * PANEL], *sum_rows[MOST_ROWS];
  for (i32 r = 0; r < rows; r++) sum_rows[r] = sums + r * vectors * LANES;
  for (i32 i = 0; i < rows * vectors; i++) put(sums + i * LANES, (vector){0});
  for (i32 at = 0, chain = SHORT_CHAIN * (k > 4 * SHORT_CHAIN ? 2 : 1); at < k; at += chain) {
    const element *from[MOST_ROWS];
    for (i32 r = 0; r < rows; r++) from[r] = a[r] + at * a_step;
    microkernels[rows][vectors](sum_rows, 0, from, a_step, panel + at * vectors * LANES, min_i32(chain, k - at));
  }
  for (i32 r = 0; r < rows; r++)
    for (i32 v = 0; v < vectors; v++) {
      element *to = c[r] + column + v * LANES;
      put(to, get(to) + get(sums + (r * vectors + v) * LANES));
    }
}

INLINE const element *row_of(enum format format, const operand *a, i32 i, i32 k, element *copy) {
  line line = line_of(a, i);
  if (format == FORMAT_REGISTER && covers(line, 0, k)) return (const element *)line.start;
  copy_line(format, copy, line, 0, k);
  return copy;
}

INLINE void find_rows(enum format format, const element **rows, const operand *a, const i32 *numbers, i32 count,
                      i32 k, element *copies) {
  for (i32 r = 0; r < count; r++) rows[r] = row_of(format, a, numbers[r], k, copies + r * (ROUND_UP(k) + LANES));
}

/* A row of A times a B whose lines run along K: a sum in each lane for each line, and one transposition to add them up. */
INLINE void row_times_columns(enum format format, element *c, const element *a, const operand *b, i32 j, i32 n, i32 k) {
  vector sums[LANES];
  FOR_LANES {
    line line = j + l < n ? line_of(b, j + l) : (struct line){0};
    const char *next = (const char *)b->starts[min_i32(j + l + 2, n - 1)];
    vector chains[4] = {0};
    i32 i = 0;
    for (; covers(line, i, i + 4 * LANES); i += 4 * LANES) UNROLLED for (int v = 0; v < 4; v++) {
      chains[v] += get(a + i + v * LANES) * fetch_whole(format, line.start, i + v * LANES);
      __builtin_prefetch(next + (i + v * LANES) * size_of(format), 0, 2);
    }
    for (; i < k; i += LANES) chains[0] += get(a + i) * fetch(format, line, i);
    sums[l] = (chains[0] + chains[1]) + (chains[2] + chains[3]);
  }
  transpose_block(sums);
  UNROLLED for (int half = LANES / 2; half; half /= 2) UNROLLED for (int l = 0; l < half; l++) sums[l] += sums[l + half];
  put(c + j, get(c + j) + sums[0]);
}

/* A row of A times the lines [i, i + STREAMS) of a B that has a line for each k. */
INLINE void row_times_lines(enum format format, element *sums, const element *a, const operand *b, i32 i, i32 n, i32 k,
                            i32 solid) {
  i32 j = 0;
  if (solid && i + STREAMS <= k)
    for (; j + LANES <= n; j += LANES) {
      vector sum = {0};
      UNROLLED for (int l = 0; l < STREAMS; l++) sum += a[i + l] * fetch_whole(format, b->starts[i + l], j);
      put(sums + j, get(sums + j) + sum);
    }
  for (; j < n; j += LANES) {
    vector sum = {0};
    for (i32 at = i; at < min_i32(k, i + STREAMS); at++) sum += a[at] * fetch(format, line_of(b, at), j);
    put(sums + j, get(sums + j) + sum);
  }
}

/* So few rows would not pay for packing B. */
INLINE void multiply_few_rows(enum format format, element *c, i64 c_stride, const element *rows, const operand *b, i32 m,
                              i32 n, i32 k, i32 solid, element *sums) {
  if (b->along_k) {
    for (i32 j = 0; j < n; j += LANES)
      for (i32 r = 0; r < m; r++) row_times_columns(format, c + r * c_stride, rows + r * ROUND_UP(k), b, j, n, k);
    return;
  }
  /* Sums of sums of short chains round as little as a BLAS library's. */
  for (i32 first = 0; first < k; first += STREAMS * SHORT_CHAIN) {
    for (i32 j = 0; j < m * ROUND_UP(n); j += LANES) put(sums + j, (vector){0});
    for (i32 i = first; i < min_i32(k, first + STREAMS * SHORT_CHAIN); i += STREAMS)
      for (i32 r = 0; r < m; r++) row_times_lines(format, sums + r * ROUND_UP(n), rows + r * ROUND_UP(k), b, i, n, k, solid);
    for (i32 r = 0; r < m; r++)
      for (i32 j = 0; j < n; j += LANES) put(c + r * c_stride + j, get(c + r * c_stride + j) + get(sums + r * ROUND_UP(n) + j));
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

  element *panels = scratch, *copies = panels + (i64)ROUND_UP(n) * k;
  if (m <= FEW_ROWS && a.along_k && k > 4 * SHORT_CHAIN) {
    for (i32 r = 0; r < m; r++) WITH_FORMAT(a.format, copy_line, copies + r * ROUND_UP(k), line_of(&a, r), 0, k);
    WITH_FORMAT(b.format, multiply_few_rows, c, c_stride, copies, &b, m, n, k, of_b.solid && b_depth == k, panels);
    return;
  }
  if (b.along_k) WITH_FORMAT(b.format, pack_panels_transposing, panels, &b, n, k);
  else WITH_FORMAT(b.format, pack_panels, panels, &b, n, k, of_b.solid && b_depth == k);

  i32 in_place = of_a.solid && a_depth == k && a.format == FORMAT_REGISTER;
  const element *columns = (const element *)a.starts[0];
  i64 a_step = a.along_k ? 1 : in_place ? spacing(&a, k) : 0;
  if (a_step <= 0 || a_step > CLOSE_LINES) {
    /* An odd number of vectors between lines spreads a column over the cache's sets. */
    a_step = ROUND_UP(m) | LANES;
    columns = copies;
    WITH_FORMAT(a.format, copy_lines, copies, a_step, &a, m, k);
  }

  /* Several panels would each fetch a whole cache line for a few elements of every line of A. */
  element *slice = !a.along_k && columns == copies && n > PANEL ? copies + k * a_step + LANES : 0;
  i32 tallest = n > PANEL - LANES ? 6 : MOST_ROWS, thin = min_i32(m, n) < THIN && k > SHORT_CHAIN;
  /* Gathered rows are often absent, and those that remain close ranks. */
  i32 numbers[ROUND_UP(m)], has_gaps = a.along_k && !of_a.solid, live = has_gaps ? 0 : m;
  for (i32 i = 0; !has_gaps && i < m; i += LANES) vput_i32(numbers + i, LANE_INDICES + i);
  for (i32 i = 0; has_gaps && i < m; i++) {
    numbers[live] = i;
    live += a.firsts[i] < a.stops[i];
  }
  for (i32 i = 0, count; i < live; i += count) {
    count = live - i == 8 && tallest == 6 ? 4 : live - i == 1 ? 1 : min_i32(tallest, (live - i) & ~1);
    const element *found[MOST_ROWS], *const *rows = found;
    element *results[MOST_ROWS];
    for (i32 r = 0; r < count; r++) results[r] = c + numbers[i + r] * c_stride;
    i64 step = slice ? MOST_ROWS : a_step;
    for (i32 at = 0; slice && at < k; at++)
      __builtin_memcpy(slice + at * MOST_ROWS, columns + at * a_step + i, MOST_ROWS * sizeof(element));
    if (!a.along_k) for (i32 r = 0; r < count; r++) found[r] = (slice ? slice : columns + i) + r;
    else if (in_place) rows = (const element *const *)a.starts + i;
    else WITH_FORMAT(a.format, find_rows, found, &a, numbers + i, count, k, copies);
    for (i32 j = 0; j < n; j += PANEL) {
      i32 vectors = min_i32(PANEL, ROUND_UP(n) - j) / LANES;
      if (thin) multiply_in_short_chains(count, vectors, results, j, rows, step, panels + (i64)j * k, k);
      else microkernels[count][vectors](results, j, rows, step, panels + (i64)j * k, k);
    }
  }
}
