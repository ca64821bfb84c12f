// RoPE on every head of a query, rounded once.
//
// A threadgroup owns one token, and a thread one pair of channels at a time.
#include "rope.h"

// KERNEL
const size_t token = threadgroup_position_in_grid.x, start = token * HEADS * WIDTH;
const auto cos_sin = rotation + token * 2 * PAIRS;
for (int at = 2 * int(thread_index_in_threadgroup); at < HEADS * WIDTH; at += 2 * THREADS) {
  const float2 pair = rotated_pair<WIDTH, PAIRS>(load_pair(q + start + at), at % WIDTH, cos_sin);
  store_pair<Value>(out + start + at, pair);
}
