// Sparse attention for a few queries, from the query's norm and RoPE to the inverse RoPE.
//
// A threadgroup owns SHARING heads of one query, and up to SPAN of its entries. Its simdgroups
// take the slots in turn, each with a running softmax, and merge on chip. A lane holds runs of RUN
// channels. The first span also has the window and the sink. With SPLIT there are several spans:
// each writes float32 values and then the log of its softmax's total, for attend_merge.metal.
//
// A key's place in the sums depends on its slot alone, and an empty slot changes nothing. So a
// query's result is the same, bit for bit, whatever it is launched with.
#include "attention.h"
#include "rope.h"

constant constexpr int HELD = (WIDTH + LANES * RUN - 1) / (LANES * RUN);
constant constexpr int MIXED = (VALUE_WIDTH + LANES * RUN - 1) / (LANES * RUN);
constant constexpr int AT_ONCE = 2 / SHARING;  // keys in flight: more would spill registers
constant constexpr int OUT_WIDTH = SPLIT ? VALUE_WIDTH + 1 : VALUE_WIDTH;

// KERNEL
const int head = threadgroup_position_in_grid.x * SHARING, span = threadgroup_position_in_grid.z;
const size_t token = threadgroup_position_in_grid.y;
const int lane = thread_index_in_simdgroup, simd = simdgroup_index_in_threadgroup;
const auto turns = rotation + token * 2 * PAIRS;
const auto keys = keys_of<WIDTH, WINDOW>(
    uint(token) / uint(q_shape[1]), RING, ring_shape[1], last[token],
    ENTRIES, entries_shape[1], chosen + token * choices, choices, HAS_ENTRIES ? visible[token] : 0);

float query[SHARING][HELD * RUN], mixed[SHARING][MIXED * RUN], top[SHARING], total[SHARING];
UNROLL for (int h = 0; h < SHARING; h++) {
  const device Value* source = q + (token * HEADS + head + h) * WIDTH;
  UNROLL for (int i = 0; i < HELD * RUN; i++) query[h][i] = 0.0f;
  UNROLL for (int i = 0; i < HELD; i++) {
    const int at = (i * LANES + lane) * RUN;
    if (at < WIDTH) load_turned<WIDTH, PAIRS, RUN>(source, at, turns, query[h] + i * RUN);
  }
  const float scale = NORMED ? SCALE * inverse_rms<WIDTH>(source, lane, EPS) : SCALE;
  UNROLL for (int i = 0; i < HELD * RUN; i++) query[h][i] *= scale;
  UNROLL for (int i = 0; i < MIXED * RUN; i++) mixed[h][i] = 0.0f;
  const float sink = span == 0 && simd == 0 ? static_cast<float>(sinks[head + h]) : -INFINITY;
  top[h] = metal::max(sink, -FLT_MAX);
  total[h] = sink > -INFINITY ? 1.0f : 0.0f;
}

UNROLL for (int part = IN_WINDOW; part <= IN_ENTRIES; part++) {
  const int begin = part == IN_WINDOW ? (span == 0 ? 0 : WINDOW) : span * SPAN;
  const int end = part == IN_WINDOW ? WINDOW : metal::min(keys.slots(part), begin + SPAN);
  // The lanes look up 32 slots together, so that a key does not wait for its own index.
  for (int first = begin + simd; first < end; first += LANES * SIMDGROUPS) {
    const int found = keys.find(part, first + lane * SIMDGROUPS);
    for (int n = 0; n < LANES && first + n * SIMDGROUPS < end; n += AT_ONCE) {
      int rows[AT_ONCE];
      float key[AT_ONCE][HELD * RUN];
      UNROLL for (int k = 0; k < AT_ONCE; k++) {
        rows[k] = simd_shuffle(found, ushort(n + k));
        UNROLL for (int i = 0; i < HELD; i++) {
          keys.template load<RUN>(part, rows[k], (i * LANES + lane) * RUN, key[k] + i * RUN);
        }
      }
      UNROLL for (int k = 0; k < AT_ONCE; k++) {
        UNROLL for (int h = 0; h < SHARING; h++) {
          float logit = 0.0f;
          UNROLL for (int i = 0; i < HELD * RUN; i++) {
            logit = metal::fma(query[h][i], key[k][i], logit);
          }
          logit = simd_sum(logit);
          if (rows[k] < 0) logit = -INFINITY;
          if (logit > top[h]) {  // rare after the first few keys
            const float kept = metal::fast::exp(top[h] - logit);
            UNROLL for (int i = 0; i < MIXED * RUN; i++) mixed[h][i] *= kept;
            total[h] *= kept;
            top[h] = logit;
          }
          const float weight = metal::fast::exp(logit - top[h]);
          total[h] += weight;
          UNROLL for (int i = 0; i < MIXED * RUN; i++) {
            mixed[h][i] = metal::fma(weight, key[k][i], mixed[h][i]);
          }
        }
      }
    }
  }
}

threadgroup float tops[SHARING][SIMDGROUPS], totals[SHARING][SIMDGROUPS];
threadgroup float shares[SIMDGROUPS][LANES * RUN];
if (lane == 0) {
  UNROLL for (int h = 0; h < SHARING; h++) {
    tops[h][simd] = top[h];
    totals[h][simd] = total[h];
  }
}
threadgroup_barrier(mem_flags::mem_threadgroup);

const int pair_at = 2 * int(thread_index_in_threadgroup);
UNROLL for (int h = 0; h < SHARING; h++) {
  float highest = -FLT_MAX, sum = 0.0f;
  UNROLL for (int s = 0; s < SIMDGROUPS; s++) highest = metal::max(highest, tops[h][s]);
  UNROLL for (int s = 0; s < SIMDGROUPS; s++) {
    sum = metal::fma(totals[h][s], metal::fast::exp(tops[h][s] - highest), sum);
  }
  const float share = sum == 0.0f ? 0.0f : metal::fast::exp(top[h] - highest) / sum;
  const auto to = out + ((token * HEADS + head + h) * threadgroups_per_grid.z + span) * OUT_WIDTH;
  if (SPLIT && pair_at == 0) to[VALUE_WIDTH] = static_cast<Out>(highest + metal::precise::log(sum));

  UNROLL for (int i = 0; i < MIXED; i++) {
    UNROLL for (int j = 0; j < RUN; j++) {
      shares[simd][lane * RUN + j] = mixed[h][i * RUN + j] * share;
    }
    threadgroup_barrier(mem_flags::mem_threadgroup);
    const int at = i * LANES * RUN + pair_at;
    if (pair_at < LANES * RUN && at < VALUE_WIDTH) {
      float2 pair = float2(0.0f);
      UNROLL for (int s = 0; s < SIMDGROUPS; s++) pair += load_pair(shares[s] + pair_at);
      store_pair(to + at, turned<VALUE_WIDTH, UNROTATE ? PAIRS : 0, true>(pair, at, turns));
    }
    threadgroup_barrier(mem_flags::mem_threadgroup);
  }
}
