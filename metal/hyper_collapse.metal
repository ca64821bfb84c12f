// The second half of a hyper-connection. Each token (x) gets two threadgroups (y), which run side
// by side: one collapses the streams into the next branch's input and norms it, and one simdgroup
// of the other works out how that branch is to be written back, Sinkhorn included.
#include "common.h"

constant constexpr int THREADS = SIMDGROUPS * LANES, PER_THREAD = (DIMS + THREADS - 1) / THREADS;

// The sum of one row of a token's partials, in every lane.
template <typename Partials>
METAL_FUNC float total(Partials partials, int mix, int lane) {
  float sum = 0.0f;
  for (int slice = lane; slice < SLICES; slice += LANES) sum += partials[mix * SLICES + slice];
  return simd_sum(sum);
}

// Lanes 4j + k hold a 4 x 4 matrix, padded with zeros.
constant constexpr int ALONG_ROW = 1, ALONG_COLUMN = 4;

METAL_FUNC float sum_along(float value, ushort step) {
  value += simd_shuffle_xor(value, step);
  return value + simd_shuffle_xor(value, ushort(2 * step));
}

METAL_FUNC float sinkhorn(float logit, bool inside) {
  float top = inside ? logit : -FLT_MAX;
  top = metal::max(top, simd_shuffle_xor(top, ushort(1)));
  top = metal::max(top, simd_shuffle_xor(top, ushort(2)));
  float value = inside ? metal::precise::exp(logit - top) : 0.0f;
  const float row = sum_along(value, ALONG_ROW);
  value = inside ? value / row + EPS : 0.0f;
  value /= sum_along(value, ALONG_COLUMN) + EPS;
  for (int done = 1; done < ROUNDS; done++) {
    value /= sum_along(value, ALONG_ROW) + EPS;
    value /= sum_along(value, ALONG_COLUMN) + EPS;
  }
  return value;
}

// KERNEL
threadgroup float squares[SIMDGROUPS];
const size_t token = threadgroup_position_in_grid.x;
const int lane = thread_index_in_simdgroup, simd = simdgroup_index_in_threadgroup;
const bool writes_back = threadgroup_position_in_grid.y == 1;
if (writes_back && simd > 0) return;

const auto sums = partials + token * (MIXES + 1) * SLICES;
const float inverse = metal::precise::rsqrt(total(sums, MIXES, lane) / (STREAMS * DIMS) + MIX_EPS);
#define LOGIT(part, mix) \
  (total(sums, mix, lane) * inverse * static_cast<float>(scale[part]) + static_cast<float>(base[mix]))

if (writes_back) {
#if PARTS > 1
  UNROLL for (int k = 0; k < STREAMS; k++) {
    const float logit = LOGIT(1, STREAMS + k);
    if (lane == 0) post[token * STREAMS + k] = POST_GAIN * sigmoid(logit) + POST_EPS;
  }
#endif
#if PARTS > 2
  const bool inside = lane / 4 < STREAMS && lane % 4 < STREAMS;
  const int element = inside ? lane / 4 * STREAMS + lane % 4 : -1;
  float mine = 0.0f;
  UNROLL for (int i = 0; i < STREAMS * STREAMS; i++) {
    const float logit = LOGIT(2, 2 * STREAMS + i);
    if (i == element) mine = logit;
  }
  mine = sinkhorn(mine, inside);
  if (inside) comb[token * STREAMS * STREAMS + element] = mine;
#endif
  return;
}

float pre[STREAMS];
UNROLL for (int j = 0; j < STREAMS; j++) pre[j] = sigmoid(LOGIT(0, j)) + EPS;
float collapsed[PER_THREAD], square = 0.0f;
UNROLL for (int n = 0; n < PER_THREAD; n++) {
  const int channel = n * THREADS + simd * LANES + lane;
  collapsed[n] = 0.0f;
  if (channel >= DIMS) continue;
  UNROLL for (int j = 0; j < STREAMS; j++) {
    const float value = static_cast<float>(values[(token * STREAMS + j) * DIMS + channel]);
    collapsed[n] = metal::fma(pre[j], value, collapsed[n]);
  }
  square = metal::fma(collapsed[n], collapsed[n], square);
}

#if NORMED
square = simd_sum(square);
if (lane == 0) squares[simd] = square;
threadgroup_barrier(mem_flags::mem_threadgroup);
square = simd_sum(lane < SIMDGROUPS ? squares[lane] : 0.0f);
const float factor = metal::precise::rsqrt(square / DIMS + NORM_EPS);
#endif
UNROLL for (int n = 0; n < PER_THREAD; n++) {
  const int channel = n * THREADS + simd * LANES + lane;
  if (channel >= DIMS) continue;
#if NORMED
  collapsed[n] = collapsed[n] * factor * static_cast<float>(gains[channel]);
#endif
  x[token * DIMS + channel] = static_cast<T>(collapsed[n]);
}
