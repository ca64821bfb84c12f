// Pools a finished group of tokens into one entry: a softmax over the tokens for each channel, an
// RMS norm, and RoPE.
//
// A threadgroup owns one entry (x) of one of the POOLS, and a thread one pair of its channels. The
// softmax is a running one, so each token's row is read once. With OVERLAP the group before counts
// too, by its first WIDTH channels, and the entry's own group by its last.
//
// With WRITES, the step's rows are not in the ring yet and are read where they lie. Further
// threadgroups each own one row of a new ring that has them.
#include "pair_norm.h"

// One sequence's ring, as it is once the `count` rows of `added` are written from `slot` on.
struct Ring {
  const device float *old, *added;
  int size, channels, slot, count;

  METAL_FUNC const device float* row(int index) const thread {
    const int nth = index >= slot ? index - slot : index - slot + size;
    return nth < count ? added + nth * channels : old + index * channels;
  }
};

// This thread's pair of the entry whose first position is `start`, before the norm.
template <int WIDTH, bool OVERLAP, int FIRST, typename Bias>
METAL_FUNC float2 pooled(Ring ring, int start, Bias position_bias, int at) {
  constexpr int VALUES = OVERLAP ? 2 * WIDTH : WIDTH;  // in a row, before as many gates
  if (at >= WIDTH) return float2(0.0f);
  float2 sum = float2(0.0f), top = float2(-FLT_MAX), total = float2(0.0f);
  const int earliest = OVERLAP && start > 0 ? -RATIO : 0;
  int row = (start + earliest) % ring.size;
  for (int n = earliest; n < RATIO; n++) {
    const int channel = n < 0 ? at : VALUES - WIDTH + at;
    const device float* from = ring.row(row) + FIRST + channel;
    const int place = (n < 0 ? n + RATIO : n) * VALUES + channel;
    const float2 gate = load_pair(from + VALUES) + load_pair(position_bias + place);
    const float2 higher = metal::max(top, gate);
    const float2 kept = metal::precise::exp(top - higher);
    const float2 share = metal::precise::exp(gate - higher);
    sum = sum * kept + load_pair(from) * share;
    total = total * kept + share;
    top = higher;
    row = row + 1 == ring.size ? 0 : row + 1;
  }
  return sum / total;
}

// KERNEL
threadgroup float sums[LANES];
const size_t batch = threadgroup_position_in_grid.y;
const int at = 2 * int(thread_index_in_threadgroup), groups = starts_shape[1];
const int size = kv_gate_shape[1], channels = kv_gate_shape[2];
const device float* old = kv_gate + batch * size * channels;
#if WRITES
const int count = added_shape[1];
const Ring ring = {old, added + batch * count * channels, size, channels, slots[batch * count], count};
#else
const Ring ring = {old, old, size, channels, 0, 0};
#endif
int index = threadgroup_position_in_grid.x;

#define POOL(WIDTH, OVERLAP, FIRST, EPS, position_bias, weight, Out, out)                   \
  if (index < groups) {                                                                     \
    const size_t entry = batch * groups + index;                                            \
    float2 pair = pooled<WIDTH, OVERLAP, FIRST>(ring, starts[entry], position_bias, at);    \
    pair = rms_normed<WIDTH>(pair, at, weight, EPS, sums);                                  \
    if (at >= WIDTH) return;                                                                \
    pair = rotated_pair<WIDTH, PAIRS>(pair, at, rotation + entry * 2 * PAIRS);              \
    store_pair<Out>(out + entry * WIDTH + at, pair);                                        \
    return;                                                                                 \
  }                                                                                         \
  index -= groups;
POOLS

#if WRITES
const device float* from = ring.row(index);
device float* to = written + (batch * size + index) * channels;
for (int channel = at / 2; channel < channels; channel += THREADS) to[channel] = from[channel];
#endif
