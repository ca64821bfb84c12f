// The lightning indexer's scores: the sum over heads of weight x relu(query . key).
//
// A simdgroup owns 32 keys, which it keeps in registers, and walks `run` queries past them, 16
// heads at a time. So per-head scores never leave registers. A threadgroup is a few such
// simdgroups, which share nothing but the cache lines of the queries.
//
// Many queries come already rotated, by rope.metal, and PAIRS is 0. A few are rotated here, to the
// same bits, which spares a launch.
//
// With INT8, queries and keys are the codes of round_heads.metal. Their scales are positive, so
// they pass through the relu: a query's joins its head's weight, and a key's multiplies its score.
#include "rope.h"
#include "tiles.h"

constant constexpr int DEPTH = WIDTH / TILE;

#if INT8

using Dot = int;

// The 32 keys from `first` on. Those past `last` repeat it. Of a key or a query, each of the four
// lanes that share a row reads DEPTH consecutive words, and gives one to each tile.
struct Keys {
  Tile<int8_t> tiles[DEPTH][2];  // keys x channels

  static METAL_FUNC Tile<int8_t> tile_of(const device Value* upper, const device Value* lower, int t, int lane) {
    const int at = tile_column(lane) / 4 * DEPTH + t;
    return int8_tile(((const device uint*)upper)[at], ((const device uint*)lower)[at]);
  }

  METAL_FUNC void load(const device Value* keys, int first, int last, int lane) thread {
    UNROLL for (int k = 0; k < 2; k++) {
      const int top = first + k * TILE;
      const device Value* upper = keys + size_t(metal::min(top + tile_row(lane, 0), last)) * WIDTH;
      const device Value* lower = keys + size_t(metal::min(top + tile_row(lane, 1), last)) * WIDTH;
      UNROLL for (int t = 0; t < DEPTH; t++) tiles[t][k] = tile_of(upper, lower, t, lane);
    }
  }

  // Adds to `dots`, heads x keys. `upper` and `lower` are the lane's two heads.
  template <typename Floats>
  METAL_FUNC void multiply(
      const device Value* upper, const device Value* lower, Floats, int lane, thread Tile<Dot>* dots) const thread {
    UNROLL for (int t = 0; t < DEPTH; t++) multiply_add_transposed(dots, tile_of(upper, lower, t, lane), tiles[t]);
  }
};

#else

using Dot = float;

// The same for floats.
struct Keys {
  Tile<Value> tiles[DEPTH][2];  // channels x keys

  METAL_FUNC void load(const device Value* keys, int first, int last, int lane) thread {
    UNROLL for (int k = 0; k < 2; k++) {
      EACH_OF_TILE(i, j) {
        const size_t index = metal::min(first + k * TILE + tile_column(lane) + j, last);
        const device Value* key = keys + index * WIDTH + tile_row(lane, i);
        UNROLL for (int t = 0; t < DEPTH; t++) tiles[t][k].at[i][j] = key[t * TILE];
      }
    }
  }

  template <typename Floats>
  METAL_FUNC void multiply(
      const device Value* upper, const device Value* lower, Floats cos_sin, int lane, thread Tile<Dot>* dots) const thread {
    UNROLL for (int t = 0; t < DEPTH; t++) {
      Tile<Value> query;  // heads x channels
      const bool rotating = (t + 1) * TILE > WIDTH - 2 * PAIRS;
      EACH_OF_TILE(i, j) {
        const device Value* head = i == 0 ? upper : lower;
        const int at = t * TILE + tile_column(lane) + j;
        query.at[i][j] = head[at];
        if (rotating) query.at[i][j] = static_cast<Value>(rotated_channel<WIDTH, PAIRS>(head, at, cos_sin));
      }
      multiply_add(dots, query, tiles[t]);
    }
  }
};

#endif

// KERNEL
const size_t batch = threadgroup_position_in_grid.z;
const int lane = thread_index_in_simdgroup;
const int simd = threadgroup_position_in_grid.y * SIMDGROUPS + simdgroup_index_in_threadgroup;
const int first = simd * 2 * TILE, own = first + summed_column(lane);  // the key whose scores it stores
const int begin = threadgroup_position_in_grid.x * run, end = metal::min(begin + run, q_shape[1]);

int seen = 0;
for (int n = begin; n < end; n++) seen = metal::max(seen, int(visible[batch * q_shape[1] + n]));
seen = metal::min(seen, length);

Keys held;
if (first < seen) held.load(keys + batch * keys_shape[1] * WIDTH, first, seen - 1, lane);
#if INT8
const float key_scale = key_scales[batch * length + metal::min(own, length - 1)];
#else
const float key_scale = 1.0f;
#endif

for (int n = begin; n < end; n++) {
  const size_t token = batch * q_shape[1] + n;
  const int limit = metal::min(int(visible[token]), length);
  float4 sums[2] = {float4(0.0f), float4(0.0f)};

  for (int h = 0; h < HEADS && first < limit; h += TILE) {
    // Heads past the last repeat it, with a weight of zero.
    const device Value* heads[2];
    float weight[2];
    UNROLL for (int i = 0; i < 2; i++) {
      const int head = h + tile_row(lane, i);
      const bool real = HEADS % TILE == 0 || head < HEADS;
      const size_t place = token * HEADS + (real ? head : HEADS - 1);
      heads[i] = q + place * WIDTH;
      weight[i] = real ? static_cast<float>(weights[place]) : 0.0f;
#if INT8
      weight[i] *= q_scales[place];
#endif
    }
    Tile<Dot> dots[2] = {};  // heads x keys
    held.multiply(heads[0], heads[1], rotation + token * 2 * PAIRS, lane, dots);
    UNROLL for (int k = 0; k < 2; k++) {
      EACH_OF_TILE(i, j) {
        const float relu = float(metal::max(dots[k].at[i][j], Dot(0)));
        sums[k][j] = metal::fma(relu, weight[i], sums[k][j]);
      }
    }
  }

  const float score = sum_over_rows(sums[0], sums[1], lane) * key_scale;
  if (own < length) scores[token * length + own] = own < limit ? score : -INFINITY;
}
