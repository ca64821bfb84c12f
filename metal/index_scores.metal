// The indexer's scores: RoPE on the query, then the sum over heads of weight x relu(query . key).
//
// A simdgroup keeps HELD_KEYS keys in registers as 8x8 matrices, and walks `run` queries' heads
// past them by 8, so per-head scores never leave registers. A threadgroup is a few such
// simdgroups, which share nothing but the cache lines of the queries.
//
// Of each 32 channels, tile t holds channels t, 4 + t, 8 + t and so on.
#include "rope.h"
#include "tiles8.h"

constant constexpr int KEY_TILES = HELD_KEYS / 8;

// KERNEL
const size_t batch = threadgroup_position_in_grid.z;
const int lane = thread_index_in_simdgroup, row = tile_row(lane), column = tile_column(lane);
const int simd = threadgroup_position_in_grid.y * SIMDGROUPS + simdgroup_index_in_threadgroup;
const int first = simd * HELD_KEYS;
const int begin = threadgroup_position_in_grid.x * run, end = metal::min(begin + run, q_shape[1]);

int seen = 0;
for (int n = begin; n < end; n++) seen = metal::max(seen, int(visible[batch * q_shape[1] + n]));
seen = metal::min(seen, length);

float held[KEY_TILES][2][WIDTH / 8];  // channels x keys
if (first < seen) {
  UNROLL for (int k = 0; k < KEY_TILES; k++) {
    UNROLL for (int side = 0; side < 2; side++) {
      const int index = metal::min(first + k * 8 + column + side, seen - 1);
      const auto key = keys + (batch * keys_shape[1] + index) * WIDTH + row * 4;
      UNROLL for (int t = 0; t < WIDTH / 8; t++) {
        held[k][side][t] = static_cast<float>(key[t / 4 * 32 + t % 4]);
      }
    }
  }
}

for (int n = begin; n < end; n++) {
  const size_t token = batch * q_shape[1] + n;
  const int limit = metal::min(int(visible[token]), length);
  float2 sums[KEY_TILES];
  UNROLL for (int k = 0; k < KEY_TILES; k++) sums[k] = float2(0.0f);

  for (int h = 0; h < HEADS && first < limit; h += 8) {
    const size_t head = token * HEADS + metal::min(h + row, HEADS - 1);
    float2 dots[KEY_TILES];  // heads x keys
    UNROLL for (int k = 0; k < KEY_TILES; k++) dots[k] = float2(0.0f);
    UNROLL for (int block = 0; block < WIDTH / 32; block++) {
      float query[8];
      load_turned<WIDTH, PAIRS, 8, Value>(
          q + head * WIDTH, block * 32 + column * 4, rotation + token * 2 * PAIRS, query);
      UNROLL for (int t = 0; t < 4; t++) {
        UNROLL for (int k = 0; k < KEY_TILES; k++) {
          const float2 key = float2(held[k][0][block * 4 + t], held[k][1][block * 4 + t]);
          dots[k] = multiply_add(float2(query[t], query[4 + t]), key, dots[k]);
        }
      }
    }
    const float weight = h + row < HEADS ? static_cast<float>(weights[head]) : 0.0f;
    UNROLL for (int k = 0; k < KEY_TILES; k++) {
      sums[k] += metal::max(dots[k], float2(0.0f)) * weight;
    }
  }

  UNROLL for (int k = 0; k < KEY_TILES; k++) {
    const float2 sum = sums_of_columns(sums[k]);
    // Every row of the tile now has the sums. The first two store one each.
    const int index = first + k * 8 + column + row;
    if (row < 2 && index < length) {
      scores[token * length + index] = index >= limit ? -INFINITY : row == 0 ? sum.x : sum.y;
    }
  }
}
