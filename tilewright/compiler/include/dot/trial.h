/* The bfloat16 library against a plain loop, for instructions that a machine is about to use for the first time.
   The operands are small integers, so every order of summation gives the same bits. */
#pragma once

#define TRIAL_SIDE 128

typedef struct {
  u16 values[TRIAL_SIDE][TRIAL_SIDE];
  i64 starts[TRIAL_SIDE + LANES];
  i32 firsts[TRIAL_SIDE + LANES], stops[TRIAL_SIDE + LANES];
} trial_matrix;

static f32 trial_value(i32 outer, i32 k, i32 seed) { return (outer * 31 + k * 17 + outer * k + seed) % 7 - 3; }

/* What its masks hide is NaN. */
static operand trial_operand(trial_matrix *x, i32 outer, i32 k, i32 along_k, i32 seed) {
  for (i32 i = 0; i < TRIAL_SIDE; i++) {
    x->starts[i] = (i64)x->values[i];
    x->stops[i] = along_k ? (i < outer) * k : (i < k) * outer;
    for (i32 j = 0; j < TRIAL_SIDE; j++) {
      f32 value = along_k ? trial_value(i, j, seed) : trial_value(j, i, seed);
      x->values[i][j] = j < x->stops[i] ? bitcast_f32(value) >> 16 : 0x7fc0;
    }
  }
  return (operand){x->starts, x->firsts, x->stops, FORMAT_BF16, along_k};
}

/* The number of wrong results. */
i32 trial(void) {
  static const i32 sizes[][3] = {{128, 128, 128}, {1, 5, 3}, {16, 16, 32}, {17, 33, 35}, {47, 100, 66}, {100, 47, 127}};
  static trial_matrix a, b;
  static _Alignas(64) f32 c[TRIAL_SIDE][TRIAL_SIDE], scratch[4 * TRIAL_SIDE * TRIAL_SIDE];
  i32 wrong = 0;
  for (i32 size = 0; size < sizeof sizes / sizeof *sizes; size++)
    for (i32 layout = 0; layout < 4; layout++) {
      i32 m = sizes[size][0], n = sizes[size][1], k = sizes[size][2];
      for (i32 i = 0; i < TRIAL_SIDE; i++)
        for (i32 j = 0; j < TRIAL_SIDE; j++) c[i][j] = i - j;
      dot(&(dot_call){*c, TRIAL_SIDE, trial_operand(&a, m, k, layout / 2, 0), trial_operand(&b, n, k, layout % 2, 1),
                      TRIAL_SIDE, TRIAL_SIDE, TRIAL_SIDE, .steps = 1, .scratch = scratch});
      for (i32 i = 0; i < TRIAL_SIDE; i++)
        for (i32 j = 0; j < TRIAL_SIDE; j++) {
          f32 expected = i - j;
          for (i32 at = 0; at < k && i < m && j < n; at++) expected += trial_value(i, at, 0) * trial_value(j, at, 1);
          wrong += c[i][j] != expected;
        }
    }
  return wrong;
}
