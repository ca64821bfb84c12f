// Several linear layers on the same few rows, with the RMS norm before them folded in.
//
// A threadgroup owns SIMDGROUPS x OUTS outputs of one layer (y) for a tile of rows (x). The norm's
// weights multiply the inputs as they are prepared and its divisor multiplies the sums, so the
// normed input is neither stored nor rounded.
//
// `sizes` holds three numbers for each layer: its outputs, and the first column and the width of
// the result that they go to.
#include "matvec.h"

constant constexpr int OWNED = SIMDGROUPS * OUTS;

template <typename Value>
struct GainedInputs {
  Inputs<T> inputs;
  const device Value* gains;

  METAL_FUNC const device T* row(int r) const thread { return inputs.row(r); }
  METAL_FUNC float gain(uint channel) const thread { return static_cast<float>(gains[channel]); }
};

METAL_FUNC float inverse_rms(const device T* row, uint lane) {
  float squares = 0.0f;
  for (uint at = lane * SPAN; at < uint(WIDTH); at += LANES * SPAN) {
    UNROLL for (int i = 0; i < SPAN; i++) {
      const float value = static_cast<float>((row + at)[i]);
      squares = metal::fma(value, value, squares);
    }
  }
  return metal::precise::rsqrt(simd_sum(squares) / WIDTH + EPS);
}

template <typename Out>
METAL_FUNC void store(Product product, const threadgroup float* factors, device Out* out, int stride) {
  if (NORMED) threadgroup_barrier(mem_flags::mem_threadgroup);
  if (!product.owned) return;
  const float factor = NORMED ? factors[product.row] : 1.0f;
  out[product.row * stride + product.output] = static_cast<Out>(product.sum * factor);
}

// KERNEL
threadgroup StagedRow staged[TILE];
threadgroup float factors[TILE];
const uint lane = thread_index_in_simdgroup;
const int simdgroup = simdgroup_index_in_threadgroup;
const int top = threadgroup_position_in_grid.x * TILE;
const int rows = metal::min(int(TILE), tokens - top);
const Stage<SHARERS, PACKED> stage = {staged, simdgroup};
int corner = threadgroup_position_in_grid.y * OWNED;

#if NORMED
const GainedInputs<Gain> inputs = {{x + top * WIDTH, WIDTH}, gains};
for (int r = simdgroup; r < rows; r += SIMDGROUPS) {
  const float factor = inverse_rms(inputs.row(r), lane);
  if (lane == 0) factors[r] = factor;
}
#else
const Inputs<T> inputs = {x + top * WIDTH, WIDTH};
#endif

#define LAYER(index, matrix, out)                                                        \
  {                                                                                      \
    const int count = sizes[3 * index], stride = sizes[3 * index + 2];                   \
    if (corner < count) {                                                                \
      const Product product = matvec<WIDTH, TILE, OUTS>(                                 \
          matrix, corner + simdgroup * OUTS, count, inputs, rows, stage, lane);          \
      store(product, factors, out + top * stride + sizes[3 * index + 1], stride);        \
      return;                                                                            \
    }                                                                                    \
    corner -= (count + OWNED - 1) / OWNED * OWNED;                                       \
  }
LAYERS
