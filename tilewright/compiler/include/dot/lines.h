/* Reading an operand's lines, and what their masks and addresses have in common. */
#pragma once
#include "memory.h"
#include "support.h"
#include "transpose.h"

#define ROUND_UP(x) (((x) + LANES - 1) & -LANES)

/* Calls a function with `format` as a constant, so that its loops hold no switch. */
#if WIDENS
#define WITH_FORMAT(format, function, ...)                      \
  (format == FORMAT_F16    ? function(FORMAT_F16, __VA_ARGS__)  \
   : format == FORMAT_BF16 ? function(FORMAT_BF16, __VA_ARGS__) \
                           : function(FORMAT_REGISTER, __VA_ARGS__))
#else
#define WITH_FORMAT(format, function, ...) function(IS_PAIRED ? FORMAT_PAIRS : FORMAT_REGISTER, __VA_ARGS__)
#endif
/* The same, for an operand that is not taken in pairs. */
#if IS_PAIRED
#define WITH_STORED_FORMAT(format, function, ...) function(FORMAT_BF16, __VA_ARGS__)
#else
#define WITH_STORED_FORMAT WITH_FORMAT
#endif

typedef struct line {
  i64 start;
  i32 first, stop;
} line;

INLINE line line_of(const operand *x, i32 i) { return (line){x->starts[i], x->firsts[i], x->stops[i]}; }
INLINE int is_narrow(enum format format) { return format == FORMAT_F16 || format == FORMAT_BF16; }
INLINE i64 size_of(enum format format) { return is_narrow(format) ? 2 : sizeof(element); }
/* The masks of a line of pairs still count their halves. */
INLINE i32 masks_per_element(enum format format) { return format == FORMAT_PAIRS ? 2 : 1; }

INLINE int covers(enum format format, line line, i32 first, i32 stop) {
  return line.first <= first * masks_per_element(format) && line.stop >= stop * masks_per_element(format);
}

INLINE vector fetch_whole(enum format format, i64 start, i32 at) {
  i64 address = start + at * size_of(format);
#if IS_FLOAT32
  if (is_narrow(format)) return format == FORMAT_F16 ? vload_f16(address) : vload_bf16(address);
#endif
  return get((void *)address);
}

#if IS_PAIRED
INLINE vector some_halves(const u16 *halves, i32 first, i32 stop) {
#ifdef AVX512
  vector pairs;
  u32 mask = (1ull << min_i32(stop, 2 * LANES)) - 1 & -(1ull << min_i32(max_i32(first, 0), 2 * LANES));
  __asm__("vmovdqu16 %1, %0%{%2%}%{z%}" : "=v"(pairs) : "m"(*(const unaligned_u32 *)halves), "Yk"(mask));
  return pairs;
#else
  vu16 parts[] = {get_some_u16(halves, first, stop), get_some_u16(halves + LANES, first - LANES, stop - LANES)};
  return get(parts);
#endif
}
#endif

INLINE vector fetch(enum format format, line line, i32 at) {
  if (covers(format, line, at, at + LANES)) return fetch_whole(format, line.start, at);
  i32 first = line.first - at * masks_per_element(format), stop = line.stop - at * masks_per_element(format);
  if (stop <= max_i32(0, first)) return (vector){0};
  i64 address = line.start + at * size_of(format);
#if IS_PAIRED
  if (format == FORMAT_PAIRS) return some_halves((const u16 *)address, first, stop);
#endif
#if IS_FLOAT32
  if (is_narrow(format))
    return format == FORMAT_F16 ? vload_some_f16(address, first, stop) : vload_some_bf16(address, first, stop);
#endif
  return JOIN(vload_some_, ELEMENT)(address, first, stop);
}

INLINE void copy_line(enum format format, element *to, line line, i32 first, i32 stop) {
  if (covers(format, line, first, ROUND_UP(stop)))
    for (i32 j = first; j < stop; j += LANES) put(to + j - first, fetch_whole(format, line.start, j));
  else
    for (i32 j = first; j < stop; j += LANES) put(to + j - first, fetch(format, line, j));
}

/* A bit for each lane of a mask, among the first `count`. */
INLINE u32 bits_of(vi32 mask, i32 count) { return count < LANES ? lane_bits(mask) & ((1u << count) - 1) : lane_bits(mask); }

/* The smallest corner of an operand that holds all that is not masked, and whether it holds nothing else. */
typedef struct {
  i32 lines, length, unmasked;
} corner;

static corner measure(const operand *x, i32 lines) {
  while (lines && x->firsts[lines - 1] >= x->stops[lines - 1]) lines--;
  if (!lines) return (corner){0};
  i32 i = 0, length = x->stops[0], differs = 0;
  vi32 differences = {0}, longest = {0};
  for (; i + LANES <= lines; i += LANES) {
    differences |= vget_i32(x->firsts + i) | (vget_i32(x->stops + i) ^ x->stops[0]);
    longest = vmax_i32(longest, vget_i32(x->stops + i));
  }
  for (; i < lines; i++) differs |= x->firsts[i] | (x->stops[i] ^ x->stops[0]), length = max_i32(length, x->stops[i]);
  differs |= bits_of(differences != 0, LANES);
  if (differs) FOR_LANES length = max_i32(length, longest[l]);
  return (corner){lines, length, !differs};
}

/* Whether each line of `length` elements starts where the one before ends. */
static i32 are_adjacent(const operand *x, i32 lines, i32 length) {
  i64 bytes = length * sizeof(element), differs = 0;
  if (x->starts[lines - 1] - x->starts[0] != bytes * (lines - 1)) return 0;
  for (i32 i = 1; i < lines; i++) differs |= (x->starts[i] - x->starts[i - 1]) ^ bytes;
  return !differs;
}
