/* B is packed once for all the programs of a thread that read the same. They ask for their steps in the same order, so
   an entry is looked for only where the last one ended, and one that differs takes the place of all that follow. */
#pragma once
#include "lines.h"

/* What, beside its tables, decides the panels of an operand. */
typedef struct {
  i32 lines, n, k, along_k, format, element_bytes, is_paired, is_interleaved;
} label;

INLINE int is_same(const void *a, const void *b, i64 bytes) { return !__builtin_memcmp(a, b, bytes); }

/* Where the panels are, or should be put, or nothing if they are not worth keeping. */
static element *shelved(shelf *shelf, const operand *b, label wanted, int *is_packed) {
  i64 lines = wanted.lines, header = (sizeof(label) + 16 * lines + 63) & -64;
  i64 bytes = header + (((i64)ROUND_UP(wanted.n) * wanted.k * sizeof(element) + 63) & -64);
  char *entry = shelf->entries + shelf->next, *starts = entry + sizeof(label), *firsts = starts + 8 * lines, *stops = firsts + 4 * lines;
  *is_packed = shelf->next < shelf->used && is_same(entry, &wanted, sizeof(label)) && is_same(starts, b->starts, 8 * lines) &&
               is_same(firsts, b->firsts, 4 * lines) && is_same(stops, b->stops, 4 * lines);
  if (*is_packed) {
    shelf->debt -= 2 * bytes;
  } else {
    /* Entries that are never found only push other data out of the cache. */
    if (shelf->next + bytes > SHELF_BYTES || shelf->debt > SHELF_BYTES) return 0;
    __builtin_memcpy(entry, &wanted, sizeof(label)), __builtin_memcpy(starts, b->starts, 8 * lines);
    __builtin_memcpy(firsts, b->firsts, 4 * lines), __builtin_memcpy(stops, b->stops, 4 * lines);
    shelf->debt += bytes, shelf->used = shelf->next + bytes;
  }
  shelf->next += bytes;
  return (element *)(entry + header);
}
