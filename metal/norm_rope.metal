// A norm of the first NORMED channels, then RoPE on the last ones, rounded once.
//
// A threadgroup owns one token's vector, and a thread one pair of its channels.
#include "pair_norm.h"

// KERNEL
const size_t token = threadgroup_position_in_grid.x;
const device Value* row = x + token * WIDTH;
const int at = 2 * int(thread_index_in_threadgroup);
threadgroup float sums[2][LANES];

float2 pair = float2(0.0f);
if (at < WIDTH) pair = load_pair(row + at);
if (CENTRED) {
  const float mean = row_mean<NORMED>(pair, at, sums[0]);
  if (at < NORMED) pair -= float2(mean);
}
pair = rms_normed<NORMED>(pair, at, weight, EPS, sums[1]);
if (BIASED && at < NORMED) pair += load_pair(bias + at);
if (at < WIDTH) {
  pair = rotated_pair<WIDTH, PAIRS>(pair, at, rotation + token * 2 * PAIRS);
  store_pair(out + token * WIDTH + at, pair);
}
