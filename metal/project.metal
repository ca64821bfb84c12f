// Several linear layers on the same few rows, with the RMS norm before them folded in.
//
// The layers' outputs are laid end to end, and a simdgroup owns OUTS of them (x) for a tile of
// rows (y). The norm's weights multiply the inputs as they are read and its divisor multiplies the
// sums, so the normed input is neither stored nor rounded.
//
// `sizes` holds the number of rows, then three numbers for each layer: its outputs, and the first
// column and the width of the result that they go to.
#include "matvec.h"

template <typename Value>
struct GainedInputs {
  Inputs<T> inputs;
  const device Value* gains;

  METAL_FUNC float read(int start, uint channel) const thread {
    return inputs.read(start, channel) * static_cast<float>(gains[channel]);
  }
};

METAL_FUNC float inverse_rms(Inputs<T> inputs, int start, uint lane) {
  float squares = 0.0f;
  for (uint at = lane * 8; at < uint(WIDTH); at += LANES * 8) {
    UNROLL for (int i = 0; i < 8; i++) {
      const float value = inputs.read(start, at + i);
      squares = metal::fma(value, value, squares);
    }
  }
  return metal::precise::rsqrt(simd_sum(squares) / WIDTH + EPS);
}

template <typename Reader, typename Source, typename Out>
METAL_FUNC void apply(
    Reader matrix, int first, int count, Source inputs, thread const int* starts,
    thread const float* factors, uint lane, device Out* out, int stride) {
  float sums[TILE * OUTS];
  matvec<WIDTH, TILE, OUTS>(matrix, first, count, inputs, starts, lane, sums);
  UNROLL for (int r = 0; r < TILE; r++) {
    UNROLL for (int o = 0; o < OUTS; o++) {
      if (lane == 0 && starts[r] != ABSENT && first + o < count) {
        out[r * stride + first + o] = static_cast<Out>(sums[r * OUTS + o] * factors[r]);
      }
    }
  }
}

// KERNEL
const uint lane = thread_index_in_simdgroup;
int first = (threadgroup_position_in_grid.x * SIMDGROUPS + simdgroup_index_in_threadgroup) * OUTS;
const int top = threadgroup_position_in_grid.y * TILE;
int starts[TILE];
consecutive<TILE>(sizes[0] - top, WIDTH, starts);

const Inputs<T> raw = {x + top * WIDTH};
float factors[TILE];
UNROLL for (int r = 0; r < TILE; r++) {
  factors[r] = NORMED && starts[r] != ABSENT ? inverse_rms(raw, starts[r], lane) : 1.0f;
}
#if NORMED
const GainedInputs<Gain> inputs = {raw, gains};
#else
const Inputs<T> inputs = raw;
#endif

#define LAYER(index, matrix, out)                                                       \
  {                                                                                     \
    const int count = sizes[3 * index + 1], stride = sizes[3 * index + 3];              \
    if (first < count) {                                                                \
      const int corner = top * stride + sizes[3 * index + 2];                           \
      apply(matrix, first, count, inputs, starts, factors, lane, out + corner, stride); \
      return;                                                                           \
    }                                                                                   \
    first -= (count + OUTS - 1) / OUTS * OUTS;                                          \
  }
LAYERS
