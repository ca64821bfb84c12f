// Up to ROWS input rows times twice 16 weight rows, by one simdgroup, on the tile product.
//
// Weights go from memory through their reader straight into a tile's registers, so there is no
// threadgroup memory and no barrier. Each is decoded once for all the rows, and rounded to the
// factors' type as in MLX's matmuls. Rows that are absent cost nothing, in steps of 16, or of 8
// on simdgroup matrices.
#pragma once

#include "tiles.h"
#include "weights.h"

constant constexpr int STEP = 4 * TILE;  // channels

// Which of a step's channels tile `t` has in `column`. Any order would do. In this one a lane's
// weights are 16 consecutive ones, and its inputs 8 or 16, on either back end.
METAL_FUNC int step_channel(int t, int column) {
  return 4 * (column & 12) + 8 * (column & 1) + 2 * t + (column >> 1 & 1);
}

// A lane's two of 16 weight rows.
template <typename Reader>
struct WeightRows {
  Reader at[2];
};

// The 16 rows from `first` on. Past the matrix's `count` rows, the last one stands in.
template <int WIDTH, typename Reader>
METAL_FUNC WeightRows<Reader> weight_rows(Reader matrix, int first, int count, int lane) {
  const size_t upper = metal::min(first + tile_row(lane, 0), count - 1);
  const size_t lower = metal::min(first + tile_row(lane, 1), count - 1);
  return {{matrix.skip(upper * WIDTH), matrix.skip(lower * WIDTH)}};
}

// Fills right[0], right[2], right[4] and right[6] with the channels from `step` on.
template <int WIDTH, typename Factor, typename Reader>
METAL_FUNC void decode_step(WeightRows<Reader> rows, uint step, int lane, thread Tile<Factor>* right) {
  const uint at = step + step_channel(0, tile_column(lane));
  UNROLL for (int i = 0; i < 2; i++) {
    float values[TILE] = {};
    if (WIDTH % STEP == 0 || at < uint(WIDTH)) {
      UNROLL for (int c = 0; c < TILE; c += Reader::CHUNK) decode(rows.at[i], at + c, values + c);
    }
    UNROLL for (int n = 0; n < TILE; n++) {
      right[n / 4 * 2].at[i][n % 4] = static_cast<Factor>(values[step_channel(n / 4, n % 4)]);
    }
  }
}

// sums[2 * b] and sums[2 * b + 1] become the b-th 16 rows times the weight rows `first` and
// `second`. Input row r starts at `x + starts(r)`. With `parts`, only every so many steps count,
// from step `part` on.
template <int WIDTH, int ROWS, typename Factor, typename A, typename B, typename X, typename Starts>
METAL_FUNC void gemm(
    A first, B second, const device X* x, Starts starts, int rows, int lane,
    thread DotTile<float>* sums, int part = 0, int parts = 1) {
  using Left = DotTile<Factor>;
  UNROLL for (int n = 0; n < 2 * ROWS / TILE; n++) sums[n] = {};
  if (rows == 0) return;

  // A lane's columns lie at the same distances from its first as lane 0's do.
  const uint nearest = step_channel(0, Left::column(lane, 0, 0));
  uint offsets[ROWS / TILE][8];
  UNROLL for (int n = 0; n < ROWS / TILE * 8; n++) {
    const int row = n / 8 * TILE + Left::row(lane, n / 4 % 2, n % 4);
    offsets[n / 8][n % 8] = starts(metal::min(row, rows - 1)) + nearest;
  }

  for (uint step = part * STEP; step < uint(WIDTH); step += parts * STEP) {
    Tile<Factor> right[8];
    decode_step<WIDTH>(first, step, lane, right);
    decode_step<WIDTH>(second, step, lane, right + 1);
    const bool inside = WIDTH % STEP == 0 || step + nearest < uint(WIDTH);
    UNROLL for (int b = 0; b < ROWS / TILE; b++) {
      if (b > 0 && b * TILE >= rows) break;
      Left left[4] = {};
      UNROLL for (int n = 0; n < 32; n++) {
        const int t = n / 8, i = n / 4 % 2, j = n % 4;
        const int channel = step_channel(t, Left::column(0, i, j));
        if (inside) left[t].at[i][j] = static_cast<Factor>((x + step + offsets[b][n % 8])[channel]);
      }
      UNROLL for (int t = 0; t < 4; t++) {
        multiply_add_transposed(sums + 2 * b, left[t], right + 2 * t, rows - b * TILE);
      }
    }
  }
}

// Rows that follow each other, WIDTH apart.
template <int WIDTH>
struct Consecutive {
  METAL_FUNC uint operator()(int row) const thread { return row * WIDTH; }
};

// Stores the first `rows` rows of `sums`, 32 columns each, `stride` apart.
template <int ROWS, typename Out, typename Pointer>
METAL_FUNC void store_sums(
    const thread DotTile<float>* sums, int rows, int lane, Pointer out, int stride) {
  UNROLL for (int n = 0; n < ROWS; n++) {
    const int s = n / 8, i = n / 4 % 2, j = n % 4;
    const int row = s / 2 * TILE + DotTile<float>::row(lane, i, j);
    const int column = s % 2 * TILE + DotTile<float>::column(lane, i, j);
    if (row < rows) out[row * stride + column] = static_cast<Out>(sums[s].at[i][j]);
  }
}
