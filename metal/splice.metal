// A ring's rows in a new order, with new rows among them. With NORMED, each new row gets an RMS
// norm and RoPE on the way, rounded once as in norm_rope.metal.
//
// A threadgroup owns one row (x) of the result, for one sequence (y).
#include "pair_norm.h"

// KERNEL
threadgroup float sums[LANES];
const size_t batch = threadgroup_position_in_grid.y;
const size_t place = batch * threadgroups_per_grid.x + threadgroup_position_in_grid.x;
const int source = sources[place], held = ring_shape[1];
const size_t token = batch * added_shape[1] + metal::max(source - held, 0);
const device Value* from =
    source < held ? ring + (batch * held + source) * WIDTH : added + token * WIDTH;
device Value* to = out + place * WIDTH;

#if NORMED
if (source >= held) {
  const int at = 2 * int(thread_index_in_threadgroup);
  float2 pair = at < WIDTH ? load_pair(from + at) : float2(0.0f);
  pair = rms_normed<WIDTH>(pair, at, weight, EPS, sums);
  if (at < WIDTH) {
    store_pair(to + at, rotated_pair<WIDTH, PAIRS>(pair, at, rotation + token * 2 * PAIRS));
  }
  return;
}
#endif
for (int at = thread_index_in_threadgroup; at < WIDTH; at += THREADS) to[at] = from[at];
