/* Runs the programs of a launch on PyTorch's own OpenMP threads. */
#include <pthread.h>
#include <sched.h>
#include <stdlib.h>

#include "arithmetic.h"
#include "support.h"

#define OUT_OF_MEMORY (-1)
#define FINISHED (-1)
#define CHUNKS_PER_THREAD 16

/* Set by the loader. A second OpenMP runtime would fight PyTorch's for the cores. */
void (*GOMP_parallel_pointer)(void (*work)(void *), void *data, unsigned threads, unsigned flags);
int (*omp_get_thread_num_pointer)(void);

static __thread char *arena;
static __thread i64 arena_bytes;
static pthread_key_t arena_owner;

__attribute__((constructor)) static void free_arenas_with_their_threads(void) {
  pthread_key_create(&arena_owner, free);
}

static char *arena_of_at_least(i64 bytes) {
  if (bytes > arena_bytes || !arena) {
    free(arena);
    arena_bytes = (bytes / 4096 + 1) * 4096;
    arena = aligned_alloc(4096, arena_bytes);
    pthread_setspecific(arena_owner, arena);
  }
  return arena;
}

typedef struct {
  _Alignas(128) i64 next;
  /* `polls` counts the calls of `is_deadlocked` by the share's thread, or is FINISHED. */
  i64 stop, polls;
} share;

typedef struct {
  const launch *launch;
  share *shares;
  /* `changes` counts the waits that have begun, and the threads that have finished. */
  i64 threads, chunk, changes;
  i32 failure;
} job;

/* What a waiting thread saw when `changes` last moved. */
typedef struct {
  job *job;
  i64 self, changes, *polls;
} waiter;

static __thread waiter *waiting;

/* No thread has written since the last change, if each has finished or gone on polling in the wait that it was in. */
i32 is_deadlocked(i32 is_new) {
  if (!waiting) return 1;
  job *job = waiting->job;
  if (is_new) __atomic_fetch_add(&job->changes, 1, __ATOMIC_SEQ_CST);
  __atomic_fetch_add(&job->shares[waiting->self].polls, 1, __ATOMIC_SEQ_CST);
  sched_yield();
  i64 polls[job->threads];
  i32 all_wait = 1;
  for (i64 t = 0; t < job->threads; t++) {
    polls[t] = __atomic_load_n(&job->shares[t].polls, __ATOMIC_SEQ_CST);
    all_wait &= polls[t] == FINISHED || polls[t] > waiting->polls[t] + 2;
  }
  i64 changes = __atomic_load_n(&job->changes, __ATOMIC_SEQ_CST);
  if (changes == waiting->changes) return all_wait || __atomic_load_n(&job->failure, __ATOMIC_RELAXED);
  waiting->changes = changes;
  for (i64 t = 0; t < job->threads; t++) waiting->polls[t] = __atomic_load_n(&job->shares[t].polls, __ATOMIC_SEQ_CST);
  return 0;
}

static char *arena_for(const launch *launch) {
  char *memory = arena_of_at_least(launch->arena_bytes);
  if (memory) *(shelf *)memory = (shelf){0};
  return memory;
}

static i32 run_programs(const launch *launch, char *memory, i64 first, i64 stop) {
  if (!memory) return OUT_OF_MEMORY;
  const i64 *grid = launch->grid;
  i64 x = first % grid[0], y = first / grid[0] % grid[1], z = first / grid[0] / grid[1];
  for (i64 program = first; program < stop; program++) {
    i32 failure = launch->program(launch, memory, x, y, z);
    if (failure) return failure;
    if (++x < grid[0]) continue;
    x = 0;
    if (++y == grid[1]) y = 0, z++;
  }
  return 0;
}

/* A thread starts on its own share, so successive kernels find their data in its cache. Then it helps the others. */
static void take_shares(job *job, i64 self) {
  char *memory = arena_for(job->launch);
  for (i64 turn = 0; turn < job->threads; turn++) {
    share *share = &job->shares[(self + turn) % job->threads];
    while (__atomic_load_n(&share->next, __ATOMIC_RELAXED) < share->stop) {
      i64 first = __atomic_fetch_add(&share->next, job->chunk, __ATOMIC_RELAXED);
      i32 failure = run_programs(job->launch, memory, first, min_i64(first + job->chunk, share->stop));
      if (failure) __atomic_compare_exchange_n(&job->failure, &(i32){0}, failure, 0, __ATOMIC_RELAXED, __ATOMIC_RELAXED);
      if (__atomic_load_n(&job->failure, __ATOMIC_RELAXED)) return;
    }
  }
}

static void work(void *data) {
  job *job = data;
  i64 self = omp_get_thread_num_pointer(), polls[job->threads];
  if (self >= job->threads) return;
  waiting = &(waiter){job, self, 0, polls};
  take_shares(job, self);
  waiting = 0;
  __atomic_fetch_add(&job->changes, 1, __ATOMIC_SEQ_CST);
  __atomic_store_n(&job->shares[self].polls, FINISHED, __ATOMIC_SEQ_CST);
}

i32 run_grid(const launch *launch) {
  i64 programs = launch->grid[0] * launch->grid[1] * launch->grid[2], threads = min_i64(launch->threads, programs);
  if (threads <= 1 || !GOMP_parallel_pointer) return run_programs(launch, arena_for(launch), 0, programs);
  share shares[threads];
  for (i64 t = 0; t < threads; t++) shares[t] = (share){programs * t / threads, programs * (t + 1) / threads};
  job job = {launch, shares, threads, max_i64(1, programs / threads / CHUNKS_PER_THREAD)};
  /* Asking for a smaller team than PyTorch's would make OpenMP end threads and start them again. */
  GOMP_parallel_pointer(work, &job, launch->threads, 0);
  return job.failure;
}
