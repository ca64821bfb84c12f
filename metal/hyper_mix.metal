// The first half of a hyper-connection: adds the pending branch to the streams, and takes their
// dot products with the rows of `fn`, and with themselves for the norm.
//
// A threadgroup owns SLICE channels (x) of every stream, for a tile of tokens (y), so `fn` is
// spread over the whole GPU and read once per tile. Each simdgroup takes some of its rows.
// `partials` is [token, MIXES + 1, SLICES + 2], the sum of squares last. A mix's partial sums are
// followed by its scale and its base, since hyper_collapse.metal has no buffers to spare.
#include "common.h"

constant constexpr int OWNED = STREAMS * SLICE, PER_LANE = OWNED / LANES;

// KERNEL
threadgroup float held[TILE * OWNED];
const int lane = thread_index_in_simdgroup, slice = threadgroup_position_in_grid.x;
const int top = threadgroup_position_in_grid.y * TILE;
const int rows = metal::min(int(TILE), tokens - top);

for (int i = thread_position_in_threadgroup.x; i < rows * SLICE; i += SIMDGROUPS * LANES) {
  const int row = i / SLICE, channel = slice * SLICE + i % SLICE;
  const size_t token = top + row;
  float old[STREAMS];
  UNROLL for (int j = 0; j < STREAMS; j++) {
    old[j] = static_cast<float>(values[(token * STREAMS + j) * DIMS + channel]);
  }
#if PENDING
  const float added = static_cast<float>(branch[token * DIMS + channel]);
#endif
  UNROLL for (int k = 0; k < STREAMS; k++) {
    float value = old[k];
#if COMBINED
    value = 0.0f;
    UNROLL for (int j = 0; j < STREAMS; j++) {
      value = metal::fma(comb[(token * STREAMS + j) * STREAMS + k], old[j], value);
    }
#endif
#if PENDING
    value = rounded<T>(metal::fma(post[token * STREAMS + k], added, value));
    merged[(token * STREAMS + k) * DIMS + channel] = static_cast<T>(value);
#endif
    held[row * OWNED + k * SLICE + i % SLICE] = value;
  }
}
threadgroup_barrier(mem_flags::mem_threadgroup);

for (int mix = simdgroup_index_in_threadgroup; mix <= MIXES; mix += SIMDGROUPS) {
  float factors[PER_LANE];
  UNROLL for (int n = 0; n < PER_LANE; n++) {
    const int i = n * LANES + lane;
    const int at = (mix * STREAMS + i / SLICE) * DIMS + slice * SLICE + i % SLICE;
    factors[n] = mix < MIXES ? static_cast<float>(fn[at]) : 0.0f;
  }
  const int index = metal::min(mix, MIXES - 1), part = metal::min(index / STREAMS, 2);
  const float passed = lane == 0 ? static_cast<float>(scale[part]) : static_cast<float>(base[index]);
  for (int row = 0; row < rows; row++) {
    float sum = 0.0f;
    UNROLL for (int n = 0; n < PER_LANE; n++) {
      const float value = held[row * OWNED + n * LANES + lane];
      sum = metal::fma(mix < MIXES ? factors[n] : value, value, sum);
    }
    sum = simd_sum(sum);
    device float* to = partials + (size_t(top + row) * (MIXES + 1) + mix) * (SLICES + 2);
    if (lane == 0) to[slice] = sum;
    if (slice == 0 && lane < 2) to[SLICES + lane] = passed;
  }
}
