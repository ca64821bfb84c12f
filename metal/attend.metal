// Sparse attention, from the query's norm and RoPE to the inverse RoPE. All heads read the same
// keys, and a key's first VALUE_WIDTH channels are its value.
//
// A threadgroup owns 16 heads of one query, and each simdgroup 64 of the channels. A step loads 32
// keys into registers once, and uses them twice:
//   1. Each simdgroup multiplies the heads by the keys, over its own channels.
//   2. Those parts meet in threadgroup memory. One simdgroup takes each head's running softmax.
//   3. Each simdgroup adds weights x keys to its channels of the result.
//
// A few queries would leave most of the GPU idle, so with SPAN > 0 a threadgroup takes only that
// many slots, and attend_merge.metal joins the spans. A key's place in the sums depends on its
// slot alone, and an empty slot changes nothing. So a query gets the same bits in any company.
#include "attention.h"
#include "rope.h"
#include "tiles.h"

constant constexpr int CHANNELS = 4 * TILE;  // of a simdgroup
constant constexpr int SIMDGROUPS = (WIDTH + CHANNELS - 1) / CHANNELS;
constant constexpr int SOFTMAXES = (TILE + SIMDGROUPS - 1) / SIMDGROUPS;  // of a simdgroup
constant constexpr int PITCH = STEP + 4;  // spreads a column over the banks of threadgroup memory
// A running maximum moves only when a logit passes it by this much, so rescaling is rare. No
// weight exceeds e^4, which a half holds.
constant constexpr float HEADROOM = 4.0f;

// KERNEL
const int first_head = threadgroup_position_in_grid.x * TILE, span = threadgroup_position_in_grid.z;
const size_t token = threadgroup_position_in_grid.y;
const int lane = thread_index_in_simdgroup, simd = simdgroup_index_in_threadgroup;
const int at = simd * CHANNELS + 4 * tile_column(lane);  // this lane's 16 channels of a key
const bool has_values = simd * CHANNELS < VALUE_WIDTH;
const auto turns = rotation + token * 2 * PAIRS;
const device Value* heads = q + token * HEADS * WIDTH;
const size_t batch = uint(token) / uint(q_shape[1]);
const size_t ring_start = batch * ring_shape[1], entries_start = batch * entries_shape[1];
const auto slots = slots_of<WINDOW>(
    last[token], ring_shape[1], chosen + token * choices, choices, HAS_ENTRIES ? visible[token] : 0);

threadgroup float parts[SIMDGROUPS][TILE][PITCH], rescales[TILE];
threadgroup Value weights[TILE][PITCH];

// Heads past the last repeat it, and are not stored.
DotTile<Value> query[4];
UNROLL for (int t = 0; t < 4; t++) {
  EACH_OF_TILE(i, j) {
    const int head = metal::min(first_head + query[t].row(lane, i, j), HEADS - 1);
    const int channel = simd * CHANNELS + run_channel(t, query[t].column(lane, i, j));
    query[t].at[i][j] = static_cast<Value>(
        channel < WIDTH ? turned_channel<WIDTH, PAIRS>(heads + head * WIDTH, channel, turns) : 0.0f);
  }
}

// The first span's softmax starts from the sink. Each lane totals the weights of its own slots.
float scale[SOFTMAXES], top[SOFTMAXES], total[SOFTMAXES];
UNROLL for (int s = 0; s < SOFTMAXES; s++) {
  const int head = metal::min(first_head + simd + s * SIMDGROUPS, HEADS - 1);
  const float sink = span == 0 ? static_cast<float>(sinks[head]) : -INFINITY;
  scale[s] = NORMED ? SCALE * inverse_rms<WIDTH>(heads + head * WIDTH, lane, EPS) : SCALE;
  top[s] = metal::max(sink, -FLT_MAX);
  total[s] = lane == 0 && sink > -INFINITY ? 1.0f : 0.0f;
}

Tile<float> mixed[4] = {};  // heads x channels
const int begin = span * SPAN, end = SPAN ? metal::min(begin + SPAN, slots.end()) : slots.end();
int next = slots.find(begin + lane);
for (int first = begin; first < end; first += STEP) {
  const int found = next;
  next = slots.find(first + STEP + lane);  // a step early, so that no key waits for its index
  if (!simd_any(found >= 0)) continue;  // the same in every simdgroup

  // A branch around a load would make the next one wait. So an empty slot reads row 0, and
  // channels past the end read the last ones: they meet a query of zeros, and are never stored.
  Tile<Value> keys[2][4];  // keys x channels
  const int readable = metal::min(at, WIDTH - RUN);
  UNROLL for (int n = 0; n < 4; n++) {
    const int slot = n / 2 * TILE + tile_row(lane, n % 2);
    const int row = metal::max(simd_shuffle(found, ushort(slot)), 0);
    Value run[RUN];
    if (slots.in_window(first)) {
      load_run(ring, (ring_start + row) * WIDTH, readable, run);
    } else {
      load_run(ENTRIES, (entries_start + row) * WIDTH, readable, run);
    }
    UNROLL for (int c = 0; c < RUN; c++) keys[n / 2][c / 4].at[n % 2][c % 4] = run[c];
  }

  DotTile<float> dots[2] = {};  // heads x keys
  UNROLL for (int t = 0; t < 4; t++) {
    const Tile<Value> both[2] = {keys[0][t], keys[1][t]};
    multiply_add_transposed(dots, query[t], both, HEADS);
  }
  UNROLL for (int n = 0; n < 2; n++) {
    EACH_OF_TILE(i, j) {
      parts[simd][dots[n].row(lane, i, j)][n * TILE + dots[n].column(lane, i, j)] = dots[n].at[i][j];
    }
  }
  threadgroup_barrier(mem_flags::mem_threadgroup);

  UNROLL for (int s = 0; s < SOFTMAXES; s++) {
    const int head = simd + s * SIMDGROUPS;
    if (head >= TILE) break;
    float logit = parts[0][head][lane], rescale = 1.0f;
    UNROLL for (int other = 1; other < SIMDGROUPS; other++) logit += parts[other][head][lane];
    logit = found < 0 ? -INFINITY : logit * scale[s];
    if (simd_any(logit > top[s] + HEADROOM)) {
      const float higher = simd_max(logit);
      rescale = metal::fast::exp(top[s] - higher);
      top[s] = higher;
    }
    // The total is of the rounded weights, so that the result stays a weighted mean.
    const Value weight = static_cast<Value>(metal::fast::exp(logit - top[s]));
    total[s] = metal::fma(total[s], rescale, static_cast<float>(weight));
    weights[head][lane] = weight;
    if (lane == 0) rescales[head] = rescale;
  }
  threadgroup_barrier(mem_flags::mem_threadgroup);

  if (!has_values) continue;
  const float rescale[2] = {rescales[tile_row(lane, 0)], rescales[tile_row(lane, 1)]};
  if (rescale[0] != 1.0f || rescale[1] != 1.0f) {
    UNROLL for (int t = 0; t < 4; t++) {
      EACH_OF_TILE(i, j) mixed[t].at[i][j] *= rescale[i];
    }
  }
  UNROLL for (int n = 0; n < 2; n++) {
    Tile<Value> shares;  // heads x keys
    EACH_OF_TILE(i, j) shares.at[i][j] = weights[tile_row(lane, i)][n * TILE + tile_column(lane) + j];
    multiply_add(mixed, shares, keys[n]);
    multiply_add(mixed + 2, shares, keys[n] + 2);
  }
}

threadgroup float2 softmaxes[TILE];  // each head's maximum and total
UNROLL for (int s = 0; s < SOFTMAXES; s++) {
  const int head = simd + s * SIMDGROUPS;
  const float sum = simd_sum(total[s]);
  if (head < TILE && lane == 0) softmaxes[head] = float2(top[s], sum);
}
threadgroup_barrier(mem_flags::mem_threadgroup);

// A span leaves float32 sums that are not yet divided, and after them its maximum and total.
UNROLL for (int i = 0; i < 2; i++) {
  const int head = first_head + tile_row(lane, i);
  if (head >= HEADS || at >= VALUE_WIDTH) continue;
  const float2 softmax = softmaxes[tile_row(lane, i)];
  const float share = SPAN ? 1.0f : softmax.y == 0.0f ? 0.0f : 1.0f / softmax.y;
  const size_t place = (token * HEADS + head) * threadgroups_per_grid.z + span;
  const auto to = out + place * (SPAN ? VALUE_WIDTH + 2 : VALUE_WIDTH);
  UNROLL for (int c = 0; c < RUN; c += 2) {
    const float2 pair = load_pair(mixed[c / 4].at[i] + c % 4) * share;
    store_pair(to + at + c, turned<VALUE_WIDTH, UNROTATE ? PAIRS : 0, true>(pair, at + c, turns));
  }
  if (SPAN && at == 0) store_pair(to + VALUE_WIDTH, softmax);
}
