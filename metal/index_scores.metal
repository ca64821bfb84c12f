// The lightning indexer's scores: the sum over heads of weight x relu(query . key).
//
// A simdgroup owns 32 keys, which it keeps in registers, and walks `run` queries past them, 16
// heads at a time. So per-head scores never leave registers. A threadgroup is a few such
// simdgroups, which share nothing but the cache lines of the queries.
//
// Many queries come already rotated, by rope.metal, and PAIRS is 0. A few are rotated here, to the
// same bits, which spares a launch.
#include "rope.h"
#include "tiles.h"

constant constexpr int DEPTH = WIDTH / TILE;

// KERNEL
const size_t batch = threadgroup_position_in_grid.z;
const int lane = thread_index_in_simdgroup, column = tile_column(lane);
const int simd = threadgroup_position_in_grid.y * SIMDGROUPS + simdgroup_index_in_threadgroup;
const int first = simd * 2 * TILE;
const int begin = threadgroup_position_in_grid.x * run, end = metal::min(begin + run, q_shape[1]);

int seen = 0;
for (int n = begin; n < end; n++) seen = metal::max(seen, int(visible[batch * q_shape[1] + n]));
seen = metal::min(seen, length);

Tile<Value> held[DEPTH][2];  // channels x keys
if (first < seen) {
  UNROLL for (int k = 0; k < 2; k++) {
    EACH_OF_TILE(i, j) {
      const int index = metal::min(first + k * TILE + column + j, seen - 1);
      const device Value* key = keys + (batch * keys_shape[1] + index) * WIDTH + tile_row(lane, i);
      UNROLL for (int t = 0; t < DEPTH; t++) held[t][k].at[i][j] = key[t * TILE];
    }
  }
}

for (int n = begin; n < end; n++) {
  const size_t token = batch * q_shape[1] + n;
  const auto cos_sin = rotation + token * 2 * PAIRS;
  const int limit = metal::min(int(visible[token]), length);
  float4 sums[2] = {float4(0.0f), float4(0.0f)};

  for (int h = 0; h < HEADS && first < limit; h += TILE) {
    // Heads past the last repeat it, with a weight of zero.
    const device Value* rows[2];
    float weight[2];
    UNROLL for (int i = 0; i < 2; i++) {
      const int head = h + tile_row(lane, i);
      const size_t place = token * HEADS + metal::min(head, HEADS - 1);
      rows[i] = q + place * WIDTH;
      weight[i] = head < HEADS ? static_cast<float>(weights[place]) : 0.0f;
    }
    Tile<float> dots[2] = {};  // heads x keys
    UNROLL for (int t = 0; t < DEPTH; t++) {
      Tile<Value> query;  // heads x channels
      const bool rotating = (t + 1) * TILE > WIDTH - 2 * PAIRS;
      EACH_OF_TILE(i, j) {
        const int at = t * TILE + column + j;
        query.at[i][j] = rows[i][at];
        if (rotating) {
          query.at[i][j] = static_cast<Value>(rotated_channel<WIDTH, PAIRS>(rows[i], at, cos_sin));
        }
      }
      multiply_add(dots, query, held[t]);
    }
    UNROLL for (int k = 0; k < 2; k++) {
      EACH_OF_TILE(i, j) {
        sums[k][j] = metal::fma(metal::max(dots[k].at[i][j], 0.0f), weight[i], sums[k][j]);
      }
    }
  }

  UNROLL for (int k = 0; k < 2; k++) {
    const float4 sum = first < limit ? sum_over_rows(sums[k]) : sums[k];
    UNROLL for (int j = 0; j < 4; j++) {
      const int index = first + k * TILE + column + j;
      if (tile_row(lane, 0) == 0 && index < length) {
        scores[token * length + index] = index < limit ? sum[j] : -INFINITY;
      }
    }
  }
}
