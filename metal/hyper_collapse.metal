// The second half of a hyper-connection. Each token (x) gets two threadgroups (y), which run side
// by side: one collapses the streams into the next branch's input and norms it, and one simdgroup
// of the other works out how that branch is to be written back, Sinkhorn included.
//
// With LAYERS, further threadgroups multiply that input by the branch's first linear layers. None
// can wait for another, so each collapses the streams for itself, into threadgroup memory. It then
// owns PER_SIMDGROUP outputs for each simdgroup. The bits are those of project.metal, which
// describes SIZES.
#include "common.h"

constant constexpr int THREADS = SIMDGROUPS * LANES, PER_THREAD = (DIMS + THREADS - 1) / THREADS;
constant constexpr bool RAGGED = DIMS % THREADS != 0;
constant constexpr int PITCH = SLICES + 2;  // a mix's partial sums, then its scale and base

// The sum of JOINED neighbouring slices, in the order in which hyper_mix.metal adds a wide one.
template <typename Partials>
METAL_FUNC float joined(Partials slices) {
  static_assert(JOINED == 1 || JOINED == 4, "slices are wide or narrow");
  return JOINED == 1 ? slices[0] : (slices[0] + slices[1]) + (slices[2] + slices[3]);
}

// COUNT of a token's normed mixes from FIRST on, in every lane. Everything else waits for these,
// so all their loads are issued together, with no branch or sum across lanes between them.
template <int FIRST, int COUNT, typename Partials>
METAL_FUNC void load_mixes(Partials partials, int lane, thread float* mixes) {
  float sums[COUNT + 1];
  UNROLL for (int i = 0; i <= COUNT; i++) {
    const auto row = partials + (i < COUNT ? FIRST + i : int(MIXES)) * PITCH;
    sums[i] = 0.0f;
    UNROLL for (int first = 0; first < SLICES; first += LANES * JOINED) {
      const int at = first + lane * JOINED;
      const float part = joined(row + metal::min(at, SLICES - JOINED));
      sums[i] += at < SLICES ? part : 0.0f;
    }
  }
  const float inverse = metal::precise::rsqrt(simd_sum(sums[COUNT]) / (STREAMS * DIMS) + MIX_EPS);
  UNROLL for (int i = 0; i < COUNT; i++) mixes[i] = simd_sum(sums[i]) * inverse;
}

template <typename Partials>
METAL_FUNC float logit_of(Partials partials, int index, float mix) {
  return mix * partials[index * PITCH + SLICES] + partials[index * PITCH + SLICES + 1];
}

// values[index]. Indexing by a variable would move them from registers to memory.
template <int COUNT>
METAL_FUNC float picked(thread const float* values, int index) {
  float value = 0.0f;
  UNROLL for (int i = 0; i < COUNT; i++) value = i == index ? values[i] : value;
  return value;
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

#ifdef LAYERS
constant constexpr int OWNED = SIMDGROUPS * PER_SIMDGROUP;
constant constexpr int sizes[] = {SIZES};

struct HeldInput {
  const threadgroup T* values;

  METAL_FUNC const threadgroup T* row(int) const thread { return values; }
  METAL_FUNC float gain(uint) const thread { return 1.0f; }
};

template <typename Out>
METAL_FUNC void store(Product product, device Out* out) {
  if (product.owned) out[product.output] = static_cast<Out>(product.sum);
}
#endif

// KERNEL
threadgroup float squares[SIMDGROUPS];
const size_t token = threadgroup_position_in_grid.x;
const int lane = thread_index_in_simdgroup, simd = simdgroup_index_in_threadgroup;
const bool writes_back = threadgroup_position_in_grid.y == 1;
if (writes_back && simd > 0) return;

const auto sums = partials + token * (MIXES + 1) * PITCH;

#if PARTS > 1
if (writes_back) {
  float mixes[MIXES - STREAMS];
  load_mixes<STREAMS, MIXES - STREAMS>(sums, lane, mixes);
  const int k = lane % STREAMS;
  const float logit = logit_of(sums, STREAMS + k, picked<STREAMS>(mixes, k));
  const float taken = POST_GAIN * sigmoid(logit) + POST_EPS;
#if PARTS > 2
  const bool inside = lane / 4 < STREAMS && lane % 4 < STREAMS;
  const int element = inside ? lane / 4 * STREAMS + lane % 4 : 0;
  const float mix = picked<STREAMS * STREAMS>(mixes + STREAMS, element);
  const float share = sinkhorn(logit_of(sums, 2 * STREAMS + element, mix), inside);
  if (inside) comb[token * STREAMS * STREAMS + element] = share;
#endif
  if (lane < STREAMS) post[token * STREAMS + lane] = taken;
  return;
}
#endif

float pre[STREAMS];
load_mixes<0, STREAMS>(sums, lane, pre);
UNROLL for (int j = 0; j < STREAMS; j++) pre[j] = sigmoid(logit_of(sums, j, pre[j])) + EPS;
float collapsed[PER_THREAD], gain[PER_THREAD], square = 0.0f;
UNROLL for (int n = 0; n < PER_THREAD; n++) {
  const int channel = n * THREADS + simd * LANES + lane;
  collapsed[n] = gain[n] = 0.0f;
  if (RAGGED && channel >= DIMS) continue;
  UNROLL for (int j = 0; j < STREAMS; j++) {
    const float value = static_cast<float>(values[(token * STREAMS + j) * DIMS + channel]);
    collapsed[n] = metal::fma(pre[j], value, collapsed[n]);
  }
  square = metal::fma(collapsed[n], collapsed[n], square);
#if NORMED
  gain[n] = static_cast<float>(gains[channel]);  // among the stores, each load would wait
#endif
}

#if NORMED
square = simd_sum(square);
if (lane == 0) squares[simd] = square;
threadgroup_barrier(mem_flags::mem_threadgroup);
square = simd_sum(lane < SIMDGROUPS ? squares[lane] : 0.0f);
const float factor = metal::precise::rsqrt(square / DIMS + NORM_EPS);
UNROLL for (int n = 0; n < PER_THREAD; n++) collapsed[n] = collapsed[n] * factor * gain[n];
#endif

#ifdef LAYERS
threadgroup T held[DIMS];
if (threadgroup_position_in_grid.y > 1) {
  UNROLL for (int n = 0; n < PER_THREAD; n++) {
    const int channel = n * THREADS + simd * LANES + lane;
    if (!RAGGED || channel < DIMS) held[channel] = static_cast<T>(collapsed[n]);
  }
  threadgroup_barrier(mem_flags::mem_threadgroup);
  int corner = (threadgroup_position_in_grid.y - 2) * OWNED;
#define LAYER(index, matrix, out)                                                           \
  {                                                                                         \
    const int count = sizes[3 * index], first = corner + simd * PER_SIMDGROUP;              \
    if (corner < count) {                                                                   \
      const Product product = matvec<DIMS, 1, PER_SIMDGROUP>(                               \
          matrix, first, count, HeldInput{held}, 1, Stage<0>{}, uint(lane));                \
      store(product, out + token * sizes[3 * index + 2] + sizes[3 * index + 1]);            \
      return;                                                                               \
    }                                                                                       \
    corner -= (count + OWNED - 1) / OWNED * OWNED;                                          \
  }
  LAYERS
}
#endif

UNROLL for (int n = 0; n < PER_THREAD; n++) {
  const int channel = n * THREADS + simd * LANES + lane;
  if (!RAGGED || channel < DIMS) x[token * DIMS + channel] = static_cast<T>(collapsed[n]);
}
