/* The multiply instruction of this library alone, with no memory behind it: the benchmark's ceiling. */
#pragma once

/* Returns the number of multiply-adds that it did. `out` takes a vector, so that the compiler keeps the work. */
i64 peak(i64 turns, element *out) {
#if HAS_AMX
  static const element block[LANES * LANES] = {[0 ... LANES * LANES - 1] = 0x1.0040p0f};
  if (!may_use_tiles) return 0;
  claim_tiles();
  LOAD_TILE(4, block, LANES);
  LOAD_TILE(6, block, LANES);
  for (i64 turn = 0; turn < turns; turn += LANES) {
    MULTIPLY_TILES(0, 4, 6);
    MULTIPLY_TILES(1, 4, 6);
    MULTIPLY_TILES(2, 4, 6);
    MULTIPLY_TILES(3, 4, 6);
  }
  release_tiles();
  return ROUND_UP(turns) * 4 * LANES * 2 * LANES;
#else
  enum { CHAINS = REGISTERS >= 32 ? 16 : 12 };
  vector sums[CHAINS], factor = get(out), total = {0};
  UNROLLED for (int chain = 0; chain < CHAINS; chain++) sums[chain] = factor + (element)chain;
  for (i64 turn = 0; turn < turns; turn++)
    UNROLLED for (int chain = 0; chain < CHAINS; chain++) {
#if IS_PAIRED
      sums[chain] = multiply_pairs(sums[chain], factor, factor);
#else
      sums[chain] += sums[chain] * factor;
#endif
    }
  UNROLLED for (int chain = 0; chain < CHAINS; chain++) total += sums[chain];
  put(out, total);
  return turns * CHAINS * LANES * (IS_PAIRED ? 2 : 1);
#endif
}
