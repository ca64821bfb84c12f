// Norms over a row that is spread across a threadgroup, a pair of channels to each thread.
#pragma once

#include "rope.h"

// The mean over the first COUNT channels. Every thread calls it, and `sums` serves one call only.
template <int COUNT>
METAL_FUNC float row_mean(float2 pair, int at, threadgroup float* sums) {
  constexpr int SIMDGROUPS = (COUNT + 2 * LANES - 1) / (2 * LANES);
  const float mine = simd_sum(at < COUNT ? pair.x + pair.y : 0.0f);
  if (at < COUNT && at % (2 * LANES) == 0) sums[at / (2 * LANES)] = mine;
  threadgroup_barrier(mem_flags::mem_threadgroup);
  float sum = 0.0f;
  UNROLL for (int s = 0; s < SIMDGROUPS; s++) sum += sums[s];
  return sum / float(COUNT);
}

// An RMS norm of the first COUNT channels. The others pass.
template <int COUNT, typename Weight>
METAL_FUNC float2 rms_normed(
    float2 pair, int at, Weight weight, float eps, threadgroup float* sums) {
  const float factor = metal::precise::rsqrt(row_mean<COUNT>(pair * pair, at, sums) + eps);
  if (at >= COUNT) return pair;
  return pair * factor * load_pair(weight + at);
}
