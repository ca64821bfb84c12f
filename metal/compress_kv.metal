// Pools a finished group of tokens into one entry: a softmax over the tokens for each channel, an
// RMS norm, and RoPE.
//
// A threadgroup owns one entry, and a thread one pair of its channels. The softmax is a running
// one, so each token's row is read once. With OVERLAP the group before counts too, by its first WIDTH
// channels, and the entry's own group by its last.
#include "pair_norm.h"

constant constexpr int VALUES = OVERLAP ? 2 * WIDTH : WIDTH;  // in a row, before as many gates

// KERNEL
const size_t batch = threadgroup_position_in_grid.y;
const size_t entry = batch * threadgroups_per_grid.x + threadgroup_position_in_grid.x;
const int at = 2 * int(thread_index_in_threadgroup);
const int start = starts[entry], ring_rows = kv_gate_shape[1];
threadgroup float sums[LANES];

float2 pooled = float2(0.0f);
if (at < WIDTH) {
  float2 top = float2(-FLT_MAX), total = float2(0.0f);
  const int earliest = OVERLAP && start > 0 ? -RATIO : 0;
  int row = (start + earliest) % ring_rows;
  for (int n = earliest; n < RATIO; n++) {
    const int channel = n < 0 ? at : VALUES - WIDTH + at;
    const device float* from =
        kv_gate + (batch * ring_rows + row) * kv_gate_shape[2] + FIRST + channel;
    const int place = (n < 0 ? n + RATIO : n) * VALUES + channel;
    const float2 gate = load_pair(from + VALUES) + load_pair(position_bias + place);
    const float2 higher = metal::max(top, gate);
    const float2 kept = metal::precise::exp(top - higher);
    const float2 share = metal::precise::exp(gate - higher);
    pooled = pooled * kept + load_pair(from) * share;
    total = total * kept + share;
    top = higher;
    row = row + 1 == ring_rows ? 0 : row + 1;
  }
  pooled /= total;
}
pooled = rms_normed<WIDTH>(pooled, at, weight, EPS, sums);
if (at < WIDTH) {
  pooled = rotated_pair<WIDTH, PAIRS>(pooled, at, rotation + entry * 2 * PAIRS);
  store_pair<Out>(out + entry * WIDTH + at, pooled);
}
