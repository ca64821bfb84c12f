// Sparse attention, from the query's norm and RoPE to the inverse RoPE. All heads read the same
// keys, and a key's first VALUE_WIDTH channels are its value.
//
// A threadgroup owns 16 heads of one query, and each simdgroup 64 of the channels. A step loads 32
// keys into registers once, and uses them twice:
//   1. Each simdgroup multiplies the heads by the keys, over its own channels.
//   2. Those parts meet in threadgroup memory. One simdgroup takes each head's running softmax.
//   3. Each simdgroup adds weights x keys to its channels of the result.
//
// With QUERIES = 2, for calls without a choice, it owns those heads of two neighbouring queries,
// which share each step's keys. That saves loads, and costs half as many registers again.
//
// A few queries would leave most of the GPU idle, so with SPAN > 0 a threadgroup takes only that
// many slots, and attend_merge.metal joins the spans. A key's place in the sums depends on its
// slot alone, and an empty slot changes nothing. So a query gets the same bits in any company.
//
// With ROUNDED, the result is stored as the `Int8Rows` for weights that Reader reads. A GROUP lies
// within one simdgroup's channels.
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

// A simdgroup's channels of 16 heads. Heads past the last repeat it, and are not stored. Only the
// simdgroups that are ROTATING have channels that RoPE changes, or that lie past the end.
template <bool ROTATING, typename Floats>
METAL_FUNC void load_query(
    const device Value* heads, Floats cos_sin, int first_head, int simd, int lane, thread DotTile<Value>* query) {
  UNROLL for (int t = 0; t < 4; t++) {
    EACH_OF_TILE(i, j) {
      const device Value* head = heads + metal::min(first_head + query[t].row(lane, i, j), HEADS - 1) * WIDTH;
      const int channel = simd * CHANNELS + run_channel(t, query[t].column(lane, i, j));
      query[t].at[i][j] = !ROTATING ? head[channel] : static_cast<Value>(
          channel < WIDTH ? rotated_channel<WIDTH, PAIRS>(head, channel, cos_sin) : 0.0f);
    }
  }
}

// KERNEL
const int first_head = threadgroup_position_in_grid.x * TILE, span = threadgroup_position_in_grid.z;
const int length = q_shape[1], groups = (length + QUERIES - 1) / QUERIES;  // in a row of the batch
const size_t batch = threadgroup_position_in_grid.y / uint(groups);
const int first_query = threadgroup_position_in_grid.y % uint(groups) * QUERIES;
const int queries = metal::min(QUERIES, length - first_query);  // a missing one repeats the first
const size_t tokens[2] = {batch * length + first_query, batch * length + first_query + queries - 1};
const int lane = thread_index_in_simdgroup, simd = simdgroup_index_in_threadgroup;
const int at = simd * CHANNELS + 4 * tile_column(lane);  // this lane's 16 channels of a key
const bool has_values = simd * CHANNELS < VALUE_WIDTH;
const size_t ring_start = batch * ring_shape[1], entries_start = batch * entries_shape[1];
const auto slots = slots_of<WINDOW, QUERIES>(
    int2(last[tokens[0]], last[tokens[1]]),
    HAS_ENTRIES ? int2(visible[tokens[0]], visible[tokens[1]]) : int2(0, 0),
    ring_shape[1], chosen + tokens[0] * choices, choices);

threadgroup float parts[SIMDGROUPS][TILE][PITCH], rescales[TILE];
threadgroup Value weights[TILE][PITCH];

DotTile<Value> query[QUERIES][4];
float scale[QUERIES][SOFTMAXES], top[QUERIES][SOFTMAXES], total[QUERIES][SOFTMAXES];
UNROLL for (int m = 0; m < QUERIES; m++) {
  const auto cos_sin = rotation + tokens[m] * 2 * PAIRS;
  const device Value* heads = q + tokens[m] * HEADS * WIDTH;

  if ((simd + 1) * CHANNELS > WIDTH - 2 * PAIRS) {
    load_query<true>(heads, cos_sin, first_head, simd, lane, query[m]);
  } else {
    load_query<false>(heads, cos_sin, first_head, simd, lane, query[m]);
  }

  // The first span's softmax starts from the sink. Each lane totals the weights of its own slots.
  UNROLL for (int s = 0; s < SOFTMAXES; s++) {
    const int head = metal::min(first_head + simd + s * SIMDGROUPS, HEADS - 1);
    const float sink = span == 0 ? static_cast<float>(sinks[head]) : -INFINITY;
    scale[m][s] = NORMED ? SCALE * inverse_rms<WIDTH>(heads + head * WIDTH, lane, EPS) : SCALE;
    top[m][s] = metal::max(sink, -FLT_MAX);
    total[m][s] = lane == 0 && sink > -INFINITY ? 1.0f : 0.0f;
  }
}

Tile<float> mixed[QUERIES][4] = {};  // heads x channels
const int filled = metal::max(slots.end(0), slots.end(QUERIES - 1));
const int begin = span * SPAN, end = SPAN ? metal::min(begin + SPAN, filled) : filled;
int next[QUERIES], found[QUERIES];
UNROLL for (int m = 0; m < QUERIES; m++) next[m] = slots.find(begin + lane, m);
for (int first = begin; first < end; first += STEP) {
  UNROLL for (int m = 0; m < QUERIES; m++) {
    found[m] = next[m];
    next[m] = slots.find(first + STEP + lane, m);  // a step early, so no key waits for its index
  }
  const int wanted = metal::max(found[0], found[QUERIES - 1]);
  if (!simd_any(wanted >= 0)) continue;  // the same in every simdgroup

  // A branch around a load would make the next one wait. So an empty slot reads row 0, and
  // channels past the end read the last ones: they meet a query of zeros, and are never stored.
  Tile<Value> keys[2][4];  // keys x channels
  const int readable = metal::min(at, WIDTH - RUN);
  UNROLL for (int n = 0; n < 4; n++) {
    const int slot = n / 2 * TILE + tile_row(lane, n % 2);
    const int row = metal::max(simd_shuffle(wanted, ushort(slot)), 0);
    Value run[RUN];
    if (slots.in_window(first)) {
      load_run(ring, (ring_start + row) * WIDTH, readable, run);
    } else {
      load_run(ENTRIES, (entries_start + row) * WIDTH, readable, run);
    }
    UNROLL for (int c = 0; c < RUN; c++) keys[n / 2][c / 4].at[n % 2][c % 4] = run[c];
  }

  UNROLL for (int m = 0; m < QUERIES; m++) {
    if (QUERIES > 1 && !simd_any(found[m] >= 0)) continue;
    DotTile<float> dots[2] = {};  // heads x keys
    UNROLL for (int t = 0; t < 4; t++) {
      const Tile<Value> both[2] = {keys[0][t], keys[1][t]};
      multiply_add_transposed(dots, query[m][t], both, HEADS);
    }
    UNROLL for (int n = 0; n < 2; n++) {
      EACH_OF_TILE(i, j) {
        const int key = n * TILE + dots[n].column(lane, i, j);
        parts[simd][dots[n].row(lane, i, j)][key] = dots[n].at[i][j];
      }
    }
    threadgroup_barrier(mem_flags::mem_threadgroup);

    // All of a simdgroup's heads are loaded before any branch, and share one vote.
    float logits[SOFTMAXES];
    bool rising = false;
    UNROLL for (int s = 0; s < SOFTMAXES; s++) {
      const int head = simd + s * SIMDGROUPS;
      if (head >= TILE) break;
      float sum = parts[0][head][lane];
      UNROLL for (int other = 1; other < SIMDGROUPS; other++) sum += parts[other][head][lane];
      logits[s] = found[m] < 0 ? -INFINITY : sum * scale[m][s];
      rising |= logits[s] > top[m][s] + HEADROOM;
    }
    rising = simd_any(rising);
    UNROLL for (int s = 0; s < SOFTMAXES; s++) {
      const int head = simd + s * SIMDGROUPS;
      if (head >= TILE) break;
      float rescale = 1.0f;
      if (rising) {
        const float higher = simd_max(logits[s]);
        if (higher > top[m][s] + HEADROOM) {
          rescale = metal::fast::exp(top[m][s] - higher);
          top[m][s] = higher;
        }
      }
      // The total is of the rounded weights, so that the result stays a weighted mean.
      const Value weight = static_cast<Value>(metal::fast::exp(logits[s] - top[m][s]));
      total[m][s] = metal::fma(total[m][s], rescale, static_cast<float>(weight));
      weights[head][lane] = weight;
      if (lane == 0) rescales[head] = rescale;
    }
    threadgroup_barrier(mem_flags::mem_threadgroup);

    if (!has_values) continue;
    const float rescale[2] = {rescales[tile_row(lane, 0)], rescales[tile_row(lane, 1)]};
    if (rescale[0] != 1.0f || rescale[1] != 1.0f) {
      UNROLL for (int t = 0; t < 4; t++) {
        EACH_OF_TILE(i, j) mixed[m][t].at[i][j] *= rescale[i];
      }
    }
    UNROLL for (int n = 0; n < 2; n++) {
      Tile<Value> shares;  // heads x keys
      const int key = n * TILE + tile_column(lane);
      EACH_OF_TILE(i, j) shares.at[i][j] = weights[tile_row(lane, i)][key + j];
      multiply_add(mixed[m], shares, keys[n]);
      multiply_add(mixed[m] + 2, shares, keys[n] + 2);
    }
  }
}

threadgroup float2 softmaxes[QUERIES][TILE];  // each head's maximum and total
UNROLL for (int m = 0; m < QUERIES; m++) {
  UNROLL for (int s = 0; s < SOFTMAXES; s++) {
    const int head = simd + s * SIMDGROUPS;
    const float sum = simd_sum(total[m][s]);
    if (head < TILE && lane == 0) softmaxes[m][head] = float2(top[m][s], sum);
  }
}
threadgroup_barrier(mem_flags::mem_threadgroup);

// A span leaves float32 sums that are not yet divided, and after them its maximum and total.
UNROLL for (int m = 0; m < QUERIES; m++) {
  if (m >= queries) break;
  const auto cos_sin = rotation + tokens[m] * 2 * PAIRS;
  UNROLL for (int i = 0; i < 2; i++) {
    const int head = first_head + tile_row(lane, i);
    const bool inside = head < HEADS && at < VALUE_WIDTH;
    const float2 softmax = softmaxes[m][tile_row(lane, i)];
    const float share = SPAN ? 1.0f : softmax.y == 0.0f ? 0.0f : 1.0f / softmax.y;
    float values[RUN];
    UNROLL for (int c = 0; c < RUN; c++) values[c] = mixed[m][c / 4].at[i][c % 4] * share;
    if (UNROTATE && inside && at + RUN > VALUE_WIDTH - 2 * PAIRS) {
      UNROLL for (int c = 0; c < RUN; c += 2) {
        const float2 pair = rotated_pair<VALUE_WIDTH, PAIRS, true>(load_pair(values + c), at + c, cos_sin);
        values[c] = pair.x;
        values[c + 1] = pair.y;
      }
    }
    const size_t place = (tokens[m] * HEADS + head) * threadgroups_per_grid.z + span;
#if ROUNDED
    // To the bits of round_rows.metal. The lanes of a row differ as in `tile_column`.
    UNROLL for (int c = 0; c < RUN; c++) values[c] = rounded<Value>(values[c]);
    store_int8<Reader, GROUP, RUN, GROUP == CHANNELS ? 9 : 1>(values, place * VALUE_WIDTH + at, inside, out, scales);
#else
    if (!inside) continue;
    const auto to = out + place * (SPAN ? VALUE_WIDTH + 2 : VALUE_WIDTH);
    UNROLL for (int c = 0; c < RUN; c += 2) store_pair(to + at + c, load_pair(values + c));
    if (SPAN && at == 0) store_pair(to + VALUE_WIDTH, softmax);
#endif
  }
}
