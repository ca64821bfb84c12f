// A few rows of a weight matrix times a few input rows, by one simdgroup.
//
// The layout is that of MLX's qmv_fast: the lanes take consecutive spans of a weight row, and a
// lane's inputs serve all OUTS weight rows. Each span is decoded once for all TILE input rows.
// An input row's sums are built in the same order whatever TILE, OUTS and the stage are, so it
// gets the same bits alone, in a batch, and among drafts.
#pragma once

#include "weights.h"

constant constexpr int SPAN = 16;  // the channels that a lane takes in one step

// Input rows that lie `stride` apart.
template <typename Value>
struct Inputs {
  const device Value* values;
  int stride;

  METAL_FUNC const device Value* row(int r) const thread { return values + r * stride; }
  METAL_FUNC float gain(uint) const thread { return 1.0f; }
};

// A span of one input row, as a reader's codes need it, and its sum for the bias to multiply.
struct Span {
  float4 values[SPAN / 4];
  float total;
};

template <typename Reader, typename Source>
METAL_FUNC Span prepare(Source inputs, int r, uint at) {
  const auto row = inputs.row(r) + at;
  Span span;
  float total = -0.0f;  // which adds nothing, so the first addition goes
  UNROLL for (int i = 0; i < SPAN; i++) {
    const float value = static_cast<float>(row[i]), gain = inputs.gain(at + i);
    span.values[i / 4][i % 4] = value * gain * Reader::place(i % Reader::CHUNK);
    total = metal::fma(value, gain, total);
  }
  span.total = total * (1.0f / Reader::unit());
  return span;
}

// One input row's spans for one step, laid out so that the lanes read neighbouring addresses.
struct StagedRow {
  uint4 values[SPAN / 4][LANES];
  float totals[LANES];
};

// Lets the SHARERS simdgroups of a threadgroup prepare each input once between them.
// With no SHARERS each simdgroup prepares its own, and there is no barrier.
//
// Loading its inputs is the dearest part of a further row. So inputs that are still bfloat16 once
// prepared, as those without a gain are, may be PACKED two to a word, in the first half of `values`.
template <int SHARERS, bool PACKED = false>
struct Stage {
  MEMBER_CONSTANT int WORDS = SPAN / (PACKED ? 8 : 4);
  MEMBER_CONSTANT uint TOP = 0xFFFF0000u;
  threadgroup StagedRow* memory;
  int simdgroup;

  template <typename Reader, typename Source>
  METAL_FUNC void fill(Source inputs, int rows, uint at, uint lane) const thread {
    if (SHARERS == 0) return;
    threadgroup_barrier(mem_flags::mem_threadgroup);
    for (int r = simdgroup; r < rows; r += SHARERS) {
      const Span span = prepare<Reader>(inputs, r, at);
      UNROLL for (int i = 0; i < WORDS; i++) {
        uint4 words = as_type<uint4>(span.values[i]);
        if (PACKED) words = (words >> 16u) | (as_type<uint4>(span.values[i + SPAN / 8]) & uint(TOP));
        memory[r].values[i][lane] = words;
      }
      if (Reader::BIASED) memory[r].totals[lane] = span.total;
    }
    threadgroup_barrier(mem_flags::mem_threadgroup);
  }

  template <typename Reader, typename Source>
  METAL_FUNC Span read(Source inputs, int r, uint at, uint lane) const thread {
    if (SHARERS == 0) return prepare<Reader>(inputs, r, at);
    Span span;
    UNROLL for (int i = 0; i < WORDS; i++) {
      const uint4 words = memory[r].values[i][lane];
      span.values[i] = as_type<float4>(words);
      if (PACKED) {
        span.values[i] = as_type<float4>(words << 16u);
        span.values[i + SPAN / 8] = as_type<float4>(words & uint(TOP));
      }
    }
    span.total = Reader::BIASED ? memory[r].totals[lane] : 0.0f;
    return span;
  }
};

// Adds up COUNT values over the COUNT lanes that lie `apart`, leaving the i-th sum in the i-th of
// them. That takes COUNT - 1 shuffles in all.
template <int COUNT>
METAL_FUNC float fold(thread float* values, uint apart, uint lane) {
  UNROLL for (int count = COUNT / 2; count > 0; count /= 2) {
    const bool odd = (lane & apart) != 0;
    UNROLL for (int i = 0; i < COUNT / 2; i++) {
      if (i >= count) continue;
      const float kept = odd ? values[2 * i + 1] : values[2 * i];
      const float sent = odd ? values[2 * i] : values[2 * i + 1];
      values[i] = kept + simd_shuffle_xor(sent, ushort(apart));
    }
    apart *= 2;
  }
  return values[0];
}

// A lane's share of the result: input row `row` times weight row `output`.
struct Product {
  float sum;
  int row, output;
  bool owned;  // whether it exists, and is this lane's to store
};

// The weight rows from `first` on, of the matrix's `count`, times the first `rows` inputs.
// `count` is at least OUTS. With a stage, all simdgroups must call this, even those past `count`.
template <int WIDTH, int TILE, int OUTS, typename Reader, typename Source, typename Staging>
METAL_FUNC Product matvec(
    Reader matrix, int first, int count, Source inputs, int rows, Staging stage, uint lane) {
  static_assert(TILE * OUTS <= LANES, "a lane takes one product");
  const int top = metal::min(first, count - OUTS);  // the last simdgroup overlaps its neighbour
  const Reader reader = matrix.skip(size_t(top) * WIDTH);
  if (TILE == 1) rows = 1;
  float sums[TILE][OUTS];
  UNROLL for (int i = 0; i < TILE * OUTS; i++) sums[i / OUTS][i % OUTS] = 0.0f;

  for (uint step = 0; step < uint(WIDTH); step += LANES * SPAN) {
    const uint at = step + lane * SPAN;
    const bool inside = WIDTH % (LANES * SPAN) == 0 || at < uint(WIDTH);
    stage.template fill<Reader>(inputs, inside ? rows : 0, at, lane);
    if (!inside || first >= count) continue;

    typename Reader::Code codes[OUTS][SPAN];
    float scales[OUTS], biases[OUTS];
    UNROLL for (int o = 0; o < OUTS; o++) {
      const Reader weights = reader.skip(o * WIDTH);
      UNROLL for (int i = 0; i < SPAN; i += Reader::CHUNK) weights.load(at + i, codes[o] + i);
      scales[o] = weights.scale(at);
      biases[o] = weights.bias(at);
    }
    UNROLL for (int r = 0; r < TILE; r++) {
      if (r > 0 && r >= rows) break;
      const Span x = stage.template read<Reader>(inputs, r, at, lane);
      UNROLL for (int o = 0; o < OUTS; o++) {
        float product = 0.0f;
        UNROLL for (int i = 0; i < SPAN; i++) {
          product = metal::fma(float(codes[o][i]), x.values[i / 4][i % 4], product);
        }
        sums[r][o] = metal::fma(product, scales[o], sums[r][o]);
        if (Reader::BIASED) sums[r][o] = metal::fma(biases[o], x.total, sums[r][o]);
      }
    }
  }

  // Lanes 1 apart are added first, then 2, 4, 8 and 16 apart, whatever TILE and OUTS are.
  float by_row[TILE];
  UNROLL for (int r = 0; r < TILE; r++) by_row[r] = r < rows ? fold<OUTS>(sums[r], 1, lane) : 0.0f;
  float sum = fold<TILE>(by_row, OUTS, lane);
  UNROLL for (int apart = TILE * OUTS; apart < LANES; apart *= 2) {
    sum += simd_shuffle_xor(sum, ushort(apart));
  }
  const int row = lane / OUTS, output = top + lane % OUTS;
  return {sum * Reader::unit(), row, output, row < rows && output >= first};
}
