/* Checked mode: runs programs one at a time, and judges each access. checked/layout.py repeats these structures,
   and checked/report.py the kinds of fault. */
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#include "support.h"

#define OUT_OF_MEMORY (-1)
#define NONE (-1)

enum kind { OUT_OF_BOUNDS = 1, OVERFLOW, SECOND_STORE, LOAD_AFTER_STORE, STORE_AFTER_LOAD, UNWRITTEN };

/* The access that stored a cell, or else the first that loaded it. No two programs run at once, so if the running
   one was the first to load it, no other has. Turns count from 1, and an untouched cell is all zero. A store
   `is_pending` until its program reaches a barrier, after which all of that program's threads would see it. An access
   `is_released` once its program has signalled with an atomic, and then races with none that has waited for one. */
typedef struct {
  u64 is_store : 1, is_pending : 1, is_released : 1, site : 21, turn : 40;
} mark;

typedef struct {
  mark *first, *last;
} marks;

typedef struct {
  marks *items;
  i64 count, room;
} list;

/* Memory that the launch may store to, with a mark for each cell of 2^shift bytes. */
typedef struct {
  i64 first, stop, shift;
  mark *marks;
} shadow;

/* An element of `blank_size` bytes that nothing has written holds the bits `blank`. A size of 0 says that none does. */
typedef struct {
  i64 first, stop, shadow, blank_size, blank;
} storage;

typedef struct {
  i64 kind, turn, argument, address, size, intended, other_turn, other_site;
} fault;

typedef struct {
  const storage *storages;
  const shadow *shadows;
  i64 arguments;
  fault *fault;
  /* The running program's stores since its last barrier, and its accesses since its last signal. */
  list pending, unreleased;
  i32 signals, has_acquired;
} checker;

static __thread checker running;

static i32 refuse(enum kind kind, i64 argument, i64 address, i64 size, mark other) {
  *running.fault = (fault){kind, running.fault->turn, argument, address, size, 0, other.turn, other.site};
  return 1;
}

static i64 argument_holding(i64 address) {
  /* Storages may nest, as those made from one NumPy array do. */
  i64 found = NONE;
  for (i64 i = 0; i < running.arguments; i++) {
    const storage *each = &running.storages[i];
    if (each->first <= address && address < each->stop && (found == NONE || each->stop > running.storages[found].stop))
      found = i;
  }
  return found;
}

void note_overflow(i32 argument, i64 address, i64 intended, i32 size) {
  refuse(OVERFLOW, argument, address, size, (mark){0});
  running.fault->intended = intended;
}

/* Without memory for the note, the marks stay as they are. */
static void note(list *list, marks made) {
  if (list->count == list->room) {
    marks *more = realloc(list->items, (2 * list->room + 64) * sizeof(marks));
    if (!more) return;
    list->items = more, list->room = 2 * list->room + 64;
  }
  list->items[list->count++] = made;
}

#define TAKE_EACH(list) \
  while (list.count)    \
    for (mark *each = list.items[--list.count].first; each <= list.items[list.count].last; each++)

void note_barrier(void) { TAKE_EACH(running.pending) each->is_pending = 0; }

void note_signal(i32 releases, i32 acquires) {
  if (releases) TAKE_EACH(running.unreleased) each->is_released |= each->turn == running.fault->turn;
  running.has_acquired |= acquires;
}

i32 is_deadlocked(i32 is_new) { return 1; }

static i32 races(mark last, mark own) {
  if (!last.turn || !(last.is_store || own.is_store)) return 0;
  return last.turn == own.turn ? !own.is_store && last.is_pending : !(last.is_released && running.has_acquired);
}

i32 check_row(enum access access, i32 site, i32 argument, i64 address, i32 count, i32 size) {
  if (argument == NONE) argument = argument_holding(address);
  if (argument == NONE) return refuse(OUT_OF_BOUNDS, NONE, address, size, (mark){0});
  const storage *storage = &running.storages[argument];
  if (address < storage->first || address >= storage->stop)
    return refuse(OUT_OF_BOUNDS, argument, address, size, (mark){0});
  i64 room = storage->stop - address, bytes = (i64)count * size;
  if (bytes > room) return refuse(OUT_OF_BOUNDS, argument, address + room / size * size, size, (mark){0});
  for (i64 at = address; size == storage->blank_size && (access == LOAD || access == ATOMIC) && at < address + bytes; at += size)
    if (!memcmp((void *)at, &storage->blank, size)) return refuse(UNWRITTEN, argument, at, size, (mark){0});
  if (access == ATOMIC || access == EXCHANGE || storage->shadow == NONE) return 0;

  const shadow shadow = running.shadows[storage->shadow];
  const mark own = {access == STORE, access == STORE, 0, site, running.fault->turn};
  i64 offset = address - shadow.first, first_cell = offset >> shadow.shift, last_cell = (offset + bytes - 1) >> shadow.shift;
  const marks made = {shadow.marks + first_cell, shadow.marks + last_cell};
  if (own.is_store) note(&running.pending, made);
  if (running.signals) note(&running.unreleased, made);
  for (i64 cell = first_cell; cell <= last_cell; cell++) {
    mark last = shadow.marks[cell];
    if (races(last, own)) {
      enum kind kind = !own.is_store ? LOAD_AFTER_STORE : last.is_store ? SECOND_STORE : STORE_AFTER_LOAD;
      return refuse(kind, argument, shadow.first + (cell << shadow.shift), size, last);
    }
    if (own.is_store || !last.turn) shadow.marks[cell] = own;
  }
  return 0;
}

static size_t bytes_of_marks(const shadow *shadow) {
  return (((shadow->stop - shadow->first) >> shadow->shift) + 1) * sizeof(mark);
}

static i32 run_in_order(const launch *launch, const i64 *order, fault *fault) {
  char *arena = aligned_alloc(4096, (launch->arena_bytes / 4096 + 1) * 4096);
  const i64 *grid = launch->grid;
  i32 failure = arena ? 0 : OUT_OF_MEMORY;
  if (arena) *(shelf *)arena = (shelf){0};
  while (!failure && fault->turn < grid[0] * grid[1] * grid[2]) {
    i64 program = order[fault->turn++], row = program / grid[0];
    running.pending.count = running.unreleased.count = running.has_acquired = 0;
    failure = launch->program(launch, arena, program % grid[0], row % grid[1], row / grid[1]);
  }
  free(arena), free(running.pending.items), free(running.unreleased.items);
  return failure;
}

i32 run_checked(const launch *launch, const i64 *order, const storage *storages, i64 arguments, shadow *shadows,
                i64 shadow_count, i64 signals, fault *fault) {
  i64 mapped = 0;
  for (; mapped < shadow_count; mapped++) {
    /* Only the pages that are touched take memory. */
    int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
    shadows[mapped].marks = mmap(0, bytes_of_marks(&shadows[mapped]), PROT_READ | PROT_WRITE, flags, -1, 0);
    if (shadows[mapped].marks == MAP_FAILED) break;
  }
  running = (checker){storages, shadows, arguments, fault, .signals = signals};
  i32 failure = mapped == shadow_count ? run_in_order(launch, order, fault) : OUT_OF_MEMORY;
  while (mapped--) munmap(shadows[mapped].marks, bytes_of_marks(&shadows[mapped]));
  return failure;
}
