/* Intel's AMX. It has eight registers of 16 x 16 pairs or sums: here four hold sums, two A and two B. */
#pragma once
#include "pairs.h"

#if EMULATED
static __thread vector tile_registers[8][LANES];
#define LOAD_TILE(t, from, stride) FOR_LANES tile_registers[t][l] = get((from) + l * (stride))
#define STORE_TILE(t, to, stride) FOR_LANES put((to) + l * (stride), tile_registers[t][l])
#define MULTIPLY_TILES(c, a, b)                \
  for (int r = 0; r < LANES; r++) FOR_LANES    \
    tile_registers[c][r] = multiply_pairs(tile_registers[c][r], splat_f32(tile_registers[a][r][l]), tile_registers[b][l])
static const int may_use_tiles = 1;
INLINE void claim_tiles(void) {}
INLINE void release_tiles(void) {}
#else
#define LOAD_TILE(t, from, stride) \
  __asm__ volatile("tileloadd (%0,%1,1), %%tmm" #t : : "r"(from), "r"((i64)(stride) * 4) : "memory")
#define STORE_TILE(t, to, stride) \
  __asm__ volatile("tilestored %%tmm" #t ", (%0,%1,1)" : : "r"(to), "r"((i64)(stride) * 4) : "memory")
#define MULTIPLY_TILES(c, a, b) __asm__ volatile("tdpbf16ps %%tmm" #b ", %%tmm" #a ", %%tmm" #c : :)

/* Other libraries on the same thread load shapes of their own, so each product states ours. */
INLINE void claim_tiles(void) {
  static const struct {
    u8 palette, first_row, reserved[14];
    u16 row_bytes[16];
    u8 rows[16];
  } shapes = {.palette = 1, .row_bytes = {[0 ... 7] = 64}, .rows = {[0 ... 7] = 16}};
  __asm__ volatile("ldtilecfg %0" : : "m"(shapes));
}
INLINE void release_tiles(void) { __asm__ volatile("tilerelease" : :); }

/* Linux kills a process that uses the registers without having asked for them. */
long syscall(long, ...);
static int may_use_tiles;
__attribute__((constructor)) static void ask_for_tiles(void) {
  enum { SYS_ARCH_PRCTL = 158, ARCH_REQ_XCOMP_PERM = 0x1023, XFEATURE_XTILEDATA = 18 };
  may_use_tiles = !syscall(SYS_ARCH_PRCTL, (long)ARCH_REQ_XCOMP_PERM, (long)XFEATURE_XTILEDATA);
}
#endif

/* Sixteen rows of A, from row i on, as one block for each sixteen pairs. */
static void pack_blocks(element *blocks, const operand *a, i32 i, i32 k) {
  if (a->along_k) {
    FOR_LANES for (i32 at = 0; at < k; at += LANES)
      put(blocks + at * LANES + l * LANES, fetch(FORMAT_PAIRS, line_of(a, i + l), at));
    return;
  }
  for (i32 at = 0; at < k; at += LANES) {
    vector block[LANES];
    FOR_LANES block[l] = fetch_pairs(a, at + l, i);
    transpose_block(block);
    FOR_LANES put(blocks + at * LANES + l * LANES, block[l]);
  }
}

/* Adds one or two blocks of A's rows, times one or two vectors of a panel that is `width` wide, to c. */
static void multiply_blocks(element *c, i64 c_stride, const element *blocks, const element *panel, i64 width, i32 k,
                            int is_tall, int is_wide) {
  element *lower = c + LANES * c_stride;
  LOAD_TILE(0, c, c_stride);
  if (is_wide) LOAD_TILE(1, c + LANES, c_stride);
  if (is_tall) LOAD_TILE(2, lower, c_stride);
  if (is_tall && is_wide) LOAD_TILE(3, lower + LANES, c_stride);
  for (i32 at = 0; at < k; at += LANES) {
    LOAD_TILE(4, blocks + at * LANES, LANES);
    LOAD_TILE(6, panel + at * width, width);
    MULTIPLY_TILES(0, 4, 6);
    if (is_wide) {
      LOAD_TILE(7, panel + at * width + LANES, width);
      MULTIPLY_TILES(1, 4, 7);
    }
    if (is_tall) {
      LOAD_TILE(5, blocks + (k + at) * LANES, LANES);
      MULTIPLY_TILES(2, 5, 6);
      if (is_wide) MULTIPLY_TILES(3, 5, 7);
    }
  }
  STORE_TILE(0, c, c_stride);
  if (is_wide) STORE_TILE(1, c + LANES, c_stride);
  if (is_tall) STORE_TILE(2, lower, c_stride);
  if (is_tall && is_wide) STORE_TILE(3, lower + LANES, c_stride);
}
