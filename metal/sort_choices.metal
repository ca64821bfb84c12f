// Sorts the tokens' choices by expert, and cuts each expert's run into tiles of up to TILE rows.
//
// One threadgroup does a counting sort, with a thread for each expert and as many passes as that
// takes. Within an expert the order is arbitrary, which no row's result depends on. Skipped
// choices are sorted as expert -1. There are `choices` choices among `count` experts.
//
//   tiles[t]    expert, start and rows, as experts.h reads them
//   sources[p]  the token of the choice at sorted position p
//   places[c]   the sorted position of choice c, or -1 if it is skipped
#include "common.h"

// KERNEL
threadgroup atomic_int bins[THREADS];
threadgroup int2 totals[THREADS / LANES];
const int me = thread_index_in_threadgroup, simdgroup = simdgroup_index_in_threadgroup;
int2 done = int2(0);  // rows and tiles

for (int lowest = -1; lowest < count; lowest += THREADS) {
  atomic_store_explicit(bins + me, 0, memory_order_relaxed);
  threadgroup_barrier(mem_flags::mem_threadgroup);
  for (int c = me; c < choices; c += THREADS) {
    const uint bin = metal::max(int(experts[c]), -1) - lowest;
    if (bin < uint(THREADS)) atomic_fetch_add_explicit(bins + bin, 1, memory_order_relaxed);
  }
  threadgroup_barrier(mem_flags::mem_threadgroup);

  const int rows = atomic_load_explicit(bins + me, memory_order_relaxed);
  const int2 mine = int2(rows, (rows + TILE - 1) / TILE);
  int2 start = simd_prefix_exclusive_sum(mine);
  if (me % LANES == LANES - 1) totals[simdgroup] = start + mine;
  threadgroup_barrier(mem_flags::mem_threadgroup);
  for (int s = 0; s < THREADS / LANES; s++) {
    if (s == simdgroup) start += done;
    done += totals[s];
  }
  for (int t = 0; t < mine.y; t++) {
    device int* tile = tiles + 3 * (start.y + t);
    tile[0] = lowest + me;
    tile[1] = start.x + t * TILE;
    tile[2] = metal::min(int(TILE), rows - t * TILE);
  }
  atomic_store_explicit(bins + me, start.x, memory_order_relaxed);
  threadgroup_barrier(mem_flags::mem_threadgroup);

  for (int c = me; c < choices; c += THREADS) {
    const int expert = metal::max(int(experts[c]), -1);
    const uint bin = expert - lowest;
    if (bin >= uint(THREADS)) continue;
    const int place = atomic_fetch_add_explicit(bins + bin, 1, memory_order_relaxed);
    sources[place] = c / TOP_K;
    places[c] = expert < 0 ? -1 : place;
  }
  threadgroup_barrier(mem_flags::mem_threadgroup);
}
for (int i = 3 * done.y + me; i < 3 * tile_count; i += THREADS) tiles[i] = 0;
