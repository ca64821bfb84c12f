// The first half of a hyper-connection: adds the pending branch to the streams, and takes their
// dot products with the rows of `fn`, and with themselves for the norm.
//
// A threadgroup owns SLICE channels (y) of every stream, for a tile of tokens (x + z), so `fn` is
// spread over the whole GPU and read once per tile. A lane takes two of those channels, for some
// of its rows. `partials` is [token, MIXES + 1, SLICES + 2], the sum of squares last. A mix's
// partial sums are followed by its scale and its base, since hyper_collapse.metal has no buffers
// to spare.
//
// With LAST_LAYER, `branch` is that linear layer's input, and the threadgroup first computes its
// own channels of the output, with the bits of project.metal. Its slice is then narrow. Lanes are
// added in a fixed order, so four slices of 16 sum to the bits of one of 64.
#include "common.h"

constant constexpr int THREADS = SIMDGROUPS * LANES, PER_MIX = SLICE / 2;  // lanes

// KERNEL
threadgroup float held[TILE][STREAMS][SLICE];
const int index = thread_index_in_threadgroup, slice = threadgroup_position_in_grid.y;
const int top = (threadgroup_position_in_grid.x + threadgroup_position_in_grid.z) * TILE;
const int rows = metal::min(int(TILE), tokens - top);

#ifdef LAST_LAYER
threadgroup StagedRow staged[TILE];
threadgroup float outputs[TILE * SLICE];
const int simdgroup = simdgroup_index_in_threadgroup;
const Product product = matvec<WIDTH, TILE, OUTS>(
    LAST_LAYER, slice * SLICE + simdgroup * OUTS, DIMS, Inputs<T>{branch + top * WIDTH, WIDTH},
    rows, Stage<SHARERS, PACKED>{staged, simdgroup}, thread_index_in_simdgroup);
if (product.owned) outputs[product.row * SLICE + product.output % SLICE] = rounded<T>(product.sum);
threadgroup_barrier(mem_flags::mem_threadgroup);
#endif

for (int i = index; i < rows * SLICE; i += THREADS) {
  const int row = i / SLICE, channel = slice * SLICE + i % SLICE;
  const size_t token = top + row;
  float old[STREAMS];
  UNROLL for (int j = 0; j < STREAMS; j++) {
    old[j] = static_cast<float>(values[(token * STREAMS + j) * DIMS + channel]);
  }
#ifdef LAST_LAYER
  const float added = outputs[i];
#elif PENDING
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
    held[row][k][i % SLICE] = value;
  }
}
threadgroup_barrier(mem_flags::mem_threadgroup);

// A simdgroup's lanes stay together. Those past the sum of squares store nothing.
const int pair = index % PER_MIX, own = index % LANES / PER_MIX;
for (int first = index / PER_MIX - own; first <= MIXES; first += THREADS / PER_MIX) {
  const int mix = first + own, of_fn = metal::min(mix, MIXES - 1);
  float factors[2 * STREAMS];
  UNROLL for (int n = 0; n < 2 * STREAMS; n++) {
    const int channel = slice * SLICE + 2 * pair + n % 2;
    factors[n] = mix < MIXES ? static_cast<float>(fn[(mix * STREAMS + n / 2) * DIMS + channel]) : 0.0f;
  }
  const int part = metal::min(of_fn / STREAMS, 2);
  const float passed = pair == 0 ? static_cast<float>(scale[part]) : static_cast<float>(base[of_fn]);
  for (int row = 0; row < rows; row++) {
    float sum = 0.0f;
    UNROLL for (int n = 0; n < 2 * STREAMS; n++) {
      const float value = held[row][n / 2][2 * pair + n % 2];
      sum = metal::fma(mix < MIXES ? factors[n] : value, value, sum);
    }
    UNROLL for (int apart = 1; apart < PER_MIX; apart *= 2) sum += simd_shuffle_xor(sum, ushort(apart));
    if (mix > MIXES) continue;
    device float* to = partials + (size_t(top + row) * (MIXES + 1) + mix) * (SLICES + 2);
    if (pair == 0) to[slice] = sum;
    if (slice == 0 && pair < 2) to[SLICES + pair] = passed;
  }
}
