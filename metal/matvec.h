// A few rows of a weight matrix times a few input rows, by one simdgroup.
//
// The layout is that of MLX's qmv_fast: the lanes take consecutive chunks of a weight row, and a
// lane's inputs serve all OUTS weight rows. Each chunk is decoded once for all TILE input rows.
// An input row's sums are built in the same order whatever TILE and OUTS are, so it gets the same
// bits alone, in a batch, and among drafts.
#pragma once

#include "weights.h"

constant constexpr int ABSENT = -1;

template <typename Value>
struct Inputs {
  const device Value* values;

  METAL_FUNC float read(int start, uint channel) const thread {
    return static_cast<float>((values + start)[channel]);
  }
};

// Where the rows start, `stride` apart, if only the first `rows` of the tile exist.
template <int TILE>
METAL_FUNC void consecutive(int rows, int stride, thread int* starts) {
  UNROLL for (int r = 0; r < TILE; r++) starts[r] = r < rows ? r * stride : ABSENT;
}

// Reads a chunk of one input row, and returns its sum for the bias to multiply.
template <int CHUNK, typename Source>
METAL_FUNC float read_chunk(Source inputs, int start, uint at, thread float* x) {
  float total = 0.0f;
  UNROLL for (int i = 0; i < CHUNK; i++) {
    x[i] = inputs.read(start, at + i);
    total += x[i];
  }
  return total;
}

template <typename Reader>
METAL_FUNC float add_chunk(
    float sum, thread const float* codes, float scale, float bias, thread const float* x,
    float x_total) {
  float product = 0.0f;
  UNROLL for (int i = 0; i < Reader::CHUNK; i++) product = metal::fma(codes[i], x[i], product);
  sum = metal::fma(product, scale, sum);
  return Reader::BIASED ? metal::fma(bias, x_total, sum) : sum;
}

// sums[r * OUTS + o], in every lane, is weight row `first + o` times the input at `starts[r]`.
// Past the matrix's `count` rows the last one stands in, and callers drop those sums.
template <int WIDTH, int TILE, int OUTS, typename Reader, typename Source>
METAL_FUNC void matvec(
    Reader matrix, int first, int count, Source inputs, thread const int* starts, uint lane,
    thread float* sums) {
  constexpr int CHUNK = Reader::CHUNK;
  const Reader reader = matrix.skip(size_t(first) * WIDTH);
  uint rows[OUTS];
  UNROLL for (int o = 0; o < OUTS; o++) rows[o] = metal::min(o, count - 1 - first) * WIDTH;
  UNROLL for (int i = 0; i < TILE * OUTS; i++) sums[i] = 0.0f;

  for (uint at = lane * CHUNK; at < uint(WIDTH); at += LANES * CHUNK) {
    // Whichever of inputs and codes is used more often stays in registers and takes the factor
    // `place`. It is a power of two, so the products are the same either way.
    float x[CHUNK];
    if (TILE == 1) {
      const float x_total = read_chunk<CHUNK>(inputs, starts[0], at, x);
      UNROLL for (int i = 0; i < CHUNK; i++) x[i] *= Reader::place(i);
      UNROLL for (int o = 0; o < OUTS; o++) {
        float codes[CHUNK];
        reader.load(rows[o] + at, codes);
        const float scale = reader.scale(rows[o] + at), bias = reader.bias(rows[o] + at);
        sums[o] = add_chunk<Reader>(sums[o], codes, scale, bias, x, x_total);
      }
    } else {
      float codes[OUTS][CHUNK], scales[OUTS], biases[OUTS];
      UNROLL for (int o = 0; o < OUTS; o++) {
        reader.load(rows[o] + at, codes[o]);
        UNROLL for (int i = 0; i < CHUNK; i++) codes[o][i] *= Reader::place(i);
        scales[o] = reader.scale(rows[o] + at);
        biases[o] = reader.bias(rows[o] + at);
      }
      UNROLL for (int r = 0; r < TILE; r++) {
        if (starts[r] == ABSENT) continue;
        const float x_total = read_chunk<CHUNK>(inputs, starts[r], at, x);
        UNROLL for (int o = 0; o < OUTS; o++) {
          const int i = r * OUTS + o;
          sums[i] = add_chunk<Reader>(sums[i], codes[o], scales[o], biases[o], x, x_total);
        }
      }
    }
  }

  UNROLL for (int r = 0; r < TILE; r++) {
    if (starts[r] == ABSENT) continue;
    UNROLL for (int o = 0; o < OUTS; o++) {
      sums[r * OUTS + o] = simd_sum(sums[r * OUTS + o]) * Reader::unit();
    }
  }
}
