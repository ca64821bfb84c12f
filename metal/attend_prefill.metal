// Sparse attention for many queries, on simdgroup matrices. Only a query's own keys are read.
//
// A threadgroup owns SHARING heads of one query, and each simdgroup 64 of the channels. A step stages
// 8 keys in registers, where all the heads use them twice: as keys x channels they are the left
// factor of the logits and the right factor of the values. Only the simdgroups' parts of the
// logits pass through threadgroup memory, which also transposes them.
//
// Tile t of a simdgroup holds its channels t, 8 + t, 16 + t and so on.
#include "attention.h"
#include "rope.h"
#include "tiles8.h"

constant constexpr int HEAD_TILES = SHARING / 8;

// KERNEL
const int head = threadgroup_position_in_grid.x * SHARING;
const size_t token = threadgroup_position_in_grid.y;
const int lane = thread_index_in_simdgroup, simd = simdgroup_index_in_threadgroup;
const int row = tile_row(lane), column = tile_column(lane);
const int at = simd * 64 + column * 8;  // of this lane's 16 channels of keys and values
const auto turns = rotation + token * 2 * PAIRS;
const device Value* heads = q + token * HEADS * WIDTH;
const auto keys = keys_of<WIDTH, WINDOW>(
    uint(token) / uint(q_shape[1]), RING, ring_shape[1], last[token],
    ENTRIES, entries_shape[1], chosen + token * choices, choices, HAS_ENTRIES ? visible[token] : 0);

threadgroup float scales[SHARING];
// Steps alternate between two halves, so that one barrier a step is enough.
threadgroup float parts[2][SIMDGROUPS][SHARING][8];

// Heads past the last repeat it, and are not stored.
for (int h = simd; h < SHARING; h += SIMDGROUPS) {
  const auto source = heads + metal::min(head + h, HEADS - 1) * WIDTH;
  const float scale = NORMED ? SCALE * inverse_rms<WIDTH>(source, lane, EPS) : SCALE;
  if (lane == 0) scales[h] = scale;
}
threadgroup_barrier(mem_flags::mem_threadgroup);

float query[HEAD_TILES][2][8];  // channels x heads
float2 mixed[HEAD_TILES][8];  // heads x channels
float2 total[HEAD_TILES];
float top[HEAD_TILES];
UNROLL for (int h = 0; h < HEAD_TILES; h++) {
  UNROLL for (int side = 0; side < 2; side++) {
    const int owned = h * 8 + column + side, from = simd * 64 + row * 8;
    const auto source = heads + metal::min(head + owned, HEADS - 1) * WIDTH;
    UNROLL for (int t = 0; t < 8; t++) query[h][side][t] = 0.0f;
    if (from < WIDTH) load_turned<WIDTH, PAIRS, 8>(source, from, turns, query[h][side]);
    UNROLL for (int t = 0; t < 8; t++) query[h][side][t] *= scales[owned];
  }
  UNROLL for (int t = 0; t < 8; t++) mixed[h][t] = float2(0.0f);
  const float sink = static_cast<float>(sinks[metal::min(head + h * 8 + row, HEADS - 1)]);
  top[h] = metal::max(sink, -FLT_MAX);
  total[h] = float2(column == 0 && sink > -INFINITY ? 1.0f : 0.0f, 0.0f);
}

int side = 0;
UNROLL for (int part = IN_WINDOW; part <= IN_ENTRIES; part++) {
  int next = keys.find(part, row);
  for (int slot = 0; slot < keys.slots(part); slot += 8) {
    const int found = next;
    next = keys.find(part, slot + 8 + row);
    if (simd_max(found) < 0) continue;  // the same in every simdgroup
    float key[16];
    keys.template load<16>(part, found, at, key);

    UNROLL for (int h = 0; h < HEAD_TILES; h++) {
      float2 logits = float2(0.0f);  // keys x heads
      UNROLL for (int t = 0; t < 8; t++) {
        const float2 queries = float2(query[h][0][t], query[h][1][t]);
        logits = multiply_add(float2(key[t], key[8 + t]), queries, logits);
      }
      parts[side][simd][h * 8 + column][row] = found < 0 ? -INFINITY : logits.x;
      parts[side][simd][h * 8 + column + 1][row] = found < 0 ? -INFINITY : logits.y;
    }
    threadgroup_barrier(mem_flags::mem_threadgroup);

    if (simd * 64 < VALUE_WIDTH) {
      UNROLL for (int h = 0; h < HEAD_TILES; h++) {
        float2 logits = float2(0.0f);  // heads x keys
        UNROLL for (int s = 0; s < SIMDGROUPS; s++) {
          logits += load_pair(parts[side][s][h * 8 + row] + column);
        }
        const float higher = metal::max(top[h], max_of_row(logits));
        const float kept = metal::fast::exp(top[h] - higher);
        const float2 weights = metal::fast::exp(logits - higher);
        top[h] = higher;
        total[h] = total[h] * kept + weights;
        UNROLL for (int t = 0; t < 8; t++) {
          mixed[h][t] = multiply_add(weights, float2(key[t], key[8 + t]), mixed[h][t] * kept);
        }
      }
    }
    side ^= 1;
  }
}

UNROLL for (int h = 0; h < HEAD_TILES; h++) {
  const float sum = sum_of_row(total[h]), share = sum == 0.0f ? 0.0f : 1.0f / sum;
  const int mine = head + h * 8 + row;
  if (mine >= HEADS || at >= VALUE_WIDTH) continue;
  const auto to = out + (token * HEADS + mine) * VALUE_WIDTH;
  UNROLL for (int i = 0; i < 16; i += 2) {
    const float2 pair = float2(mixed[h][i % 8][i / 8], mixed[h][i % 8 + 1][i / 8]) * share;
    store_pair(to + at + i, turned<VALUE_WIDTH, UNROTATE ? PAIRS : 0, true>(pair, at + i, turns));
  }
}
