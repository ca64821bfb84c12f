// `gemm` for inputs that are rounded to int8, on tensor units.
//
// Weights are read as whole numbers, exactly. The products of a group of channels are summed as
// integers, and that sum is added to the float sums times the scales of both factors. A group has
// at most 512 channels, so its sum stays below 2^23 whatever the matrix's width.
#pragma once

#include "gemm.h"

// Rows of codes, with each 32 in the order of Reader's `slot`. A GROUP has a scale and, if Reader
// has biases, then the sum of its values. Like a pointer, this moves by whole rows with `+`.
template <typename Reader, int GROUP>
struct Int8Rows {
  const device int8_t* codes;
  const device float* scales;

  METAL_FUNC const device float* group(size_t at) const thread {
    return scales + at / GROUP * (1 + Reader::BIASED);
  }
  METAL_FUNC Int8Rows operator+(size_t n) const thread { return {codes + n, group(n)}; }
};

// Adds the products of the SIZE channels from `start` on. `groups` are those of the lane's four
// weight rows, and `offsets` are where its input rows begin.
template <int SIZE, int ROWS, typename A, typename B, typename Inputs>
METAL_FUNC void add_group(
    WeightRows<A> first, WeightRows<B> second, const thread IntegerGroup* groups, Inputs x,
    const thread uint* offsets, uint start, int rows, int lane, thread Tile<float>* sums) {
  // The four lanes that share a row read SPAN consecutive channels each, and give one word to each
  // tile. If the group is smaller than such a step, the lanes past its end multiply by zero.
  constexpr int SPAN = A::SPAN;
  const uint nearest = tile_column(lane) / 4 * SPAN;
  const bool inside = SIZE >= 4 * SPAN || nearest < uint(SIZE);
  Tile<int> products[2 * ROWS / TILE] = {};
  for (uint step = 0; step < uint(SIZE); step += 4 * SPAN) {
    const uint at = start + step + nearest % SIZE;
    uint weights[4][SPAN / 4];
    UNROLL for (int i = 0; i < 2; i++) {
      first.at[i].load_integers(at, groups[i], weights[i]);
      second.at[i].load_integers(at, groups[2 + i], weights[2 + i]);
    }
    UNROLL for (int b = 0; b < ROWS / TILE; b++) {
      if (b > 0 && b * TILE >= rows) break;
      const device uint* upper = (const device uint*)(x.codes + (offsets[2 * b] + at));
      const device uint* lower = (const device uint*)(x.codes + (offsets[2 * b + 1] + at));
      UNROLL for (int t = 0; t < SPAN / 4; t++) {
        const Tile<int8_t> left = int8_tile(inside ? upper[t] : 0u, inside ? lower[t] : 0u);
        const Tile<int8_t> right[2] = {
            int8_tile(weights[0][t], weights[1][t]), int8_tile(weights[2][t], weights[3][t])};
        multiply_add_transposed(products + 2 * b, left, right);
      }
    }
  }

  float4 scales[2], biases[2];
  UNROLL for (int n = 0; n < 2; n++) {
    scales[n] = rows_to_columns(groups[2 * n].scale, groups[2 * n + 1].scale, lane);
    if (A::BIASED) biases[n] = rows_to_columns(groups[2 * n].bias, groups[2 * n + 1].bias, lane);
  }
  UNROLL for (int b = 0; b < ROWS / TILE; b++) {
    if (b > 0 && b * TILE >= rows) break;
    UNROLL for (int i = 0; i < 2; i++) {
      const device float* group = x.group(offsets[2 * b + i] + start);
      const float scale = group[0], total = group[A::BIASED];
      UNROLL for (int n = 0; n < 8; n++) {
        const int s = 2 * b + n / 4, j = n % 4;
        const float sum = sums[s].at[i][j], product = float(products[s].at[i][j]) * scale;
        const float biased = A::BIASED ? metal::fma(total, biases[n / 4][j], sum) : sum;
        sums[s].at[i][j] = metal::fma(product, scales[n / 4][j], biased);
      }
    }
  }
}

// The groups of SIZE channels from `start` on in the lane's four rows, and whether all are exact.
template <int SIZE, typename A, typename B>
METAL_FUNC bool read_groups(
    WeightRows<A> first, WeightRows<B> second, uint start, thread IntegerGroup* groups) {
  UNROLL for (int i = 0; i < 2; i++) {
    groups[i] = first.at[i].template integer_group<SIZE>(start);
    groups[2 + i] = second.at[i].template integer_group<SIZE>(start);
  }
  return groups[0].exact && groups[1].exact && groups[2].exact && groups[3].exact;
}

// As the `gemm` of gemm.h. Both readers must order their integers alike.
template <int WIDTH, int ROWS, typename Factor, typename A, typename B, int GROUP, typename Starts>
METAL_FUNC void gemm(
    WeightRows<A> first, WeightRows<B> second, Int8Rows<A, GROUP> x, Starts starts, int rows,
    int lane, thread Tile<float>* sums) {
  UNROLL for (int n = 0; n < 2 * ROWS / TILE; n++) sums[n] = {};
  if (rows == 0) return;

  uint offsets[2 * ROWS / TILE];
  UNROLL for (int n = 0; n < 2 * ROWS / TILE; n++) {
    offsets[n] = starts(metal::min(n / 2 * TILE + tile_row(lane, n % 2), rows - 1));
  }
  for (uint start = 0; start < uint(WIDTH); start += GROUP) {
    IntegerGroup groups[4];
    const bool exact = read_groups<GROUP>(first, second, start, groups);
    if (A::ALWAYS_EXACT || simd_all(exact)) {
      add_group<GROUP, ROWS>(first, second, groups, x, offsets, start, rows, lane, sums);
      continue;
    }
    for (uint part = start; part < start + GROUP; part += 32) {  // any 32 channels are exact
      read_groups<32>(first, second, part, groups);
      add_group<32, ROWS>(first, second, groups, x, offsets, part, rows, lane, sums);
    }
  }
}
