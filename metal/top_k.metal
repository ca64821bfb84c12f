// The K highest scores of a segment of a row, exactly, in the order in which they lie.
//
// A threadgroup owns one segment, and each simdgroup a stretch of it. Three histograms of 11 bits
// each find the K-th highest score. Then all that are higher are written, and as many of its ties
// as still fit, first come first. A long row takes two launches: the second, LABELLED, chooses
// among the segments' winners and reports the `labels` that came with them.
#include "common.h"

constant constexpr int BINS = 2048, SIMDGROUPS = THREADS / LANES, OWNED_BINS = BINS / THREADS;
constant constexpr int RUN = 4;  // neighbours that a lane takes at a time

// Integers in the order of the scores. Zero is for what is never chosen: -inf, NaN, past the end.
template <typename Scores>
METAL_FUNC void load_ranks(Scores scores, int at, int end, thread uint* ranks) {
  UNROLL for (int i = 0; i < RUN; i++) {
    const float score = at + i < end ? scores[at + i] : -INFINITY;
    const uint bits = as_type<uint>(score);
    // Negating, rather than inverting, gives -0.0 the rank of 0.0.
    const uint rank = bits >= 0x80000000u ? 0u - bits : bits | 0x80000000u;
    ranks[i] = score > -INFINITY ? rank : 0u;
  }
}

// The sum of `count` over the simdgroups before this one, and over all. Every thread calls it.
METAL_FUNC int2 count_before(int count, int simd, int lane, threadgroup int* counts) {
  const int mine = simd_sum(count);
  if (lane == 0) counts[simd] = mine;
  threadgroup_barrier(mem_flags::mem_threadgroup);
  const int theirs = lane < SIMDGROUPS ? counts[lane] : 0;
  return int2(simd_sum(lane < simd ? theirs : 0), simd_sum(theirs));
}

// KERNEL
const int segments = threadgroups_per_grid.x, segment = threadgroup_position_in_grid.x;
const int lane = thread_index_in_simdgroup, simd = simdgroup_index_in_threadgroup;
const int me = thread_index_in_threadgroup, length = scores_shape[2];
const size_t token = threadgroup_position_in_grid.y, first_out = (token * segments + segment) * K;
const auto row = scores + token * length;
const int stretch = ceildiv(length, segments * SIMDGROUPS * LANES * RUN) * LANES * RUN;
const int begin = (segment * SIMDGROUPS + simd) * stretch;
const int end = metal::min(begin + stretch, length);

threadgroup metal::atomic_uint bins[BINS];
threadgroup int counts[2][SIMDGROUPS];
threadgroup int verdict[2];

// `threshold` is the K-th highest rank, as far as its bits are `known`. Of the ranks that share
// those bits, `wanted` more are to be taken.
uint threshold = 0, known = 0, ranks[RUN];
int wanted = K, taken = 0;
for (int pass = 0; pass < 3; pass++) {
  const int shift = metal::max(21 - 11 * pass, 0), top_bin = BINS - 1 - me * OWNED_BINS;
  UNROLL for (int i = 0; i < OWNED_BINS; i++) {
    atomic_store_explicit(&bins[top_bin - i], 0u, memory_order_relaxed);
  }
  threadgroup_barrier(mem_flags::mem_threadgroup);
  for (int at = begin + lane * RUN; at < end; at += LANES * RUN) {
    load_ranks(row, at, end, ranks);
    UNROLL for (int i = 0; i < RUN; i++) {
      if (ranks[i] != 0 && (ranks[i] & known) == threshold) {
        atomic_fetch_add_explicit(&bins[(ranks[i] >> shift) % BINS], 1u, memory_order_relaxed);
      }
    }
  }
  threadgroup_barrier(mem_flags::mem_threadgroup);

  int sizes[OWNED_BINS], owned = 0;
  UNROLL for (int i = 0; i < OWNED_BINS; i++) {
    sizes[i] = int(atomic_load_explicit(&bins[top_bin - i], memory_order_relaxed));
    owned += sizes[i];
  }
  const int2 counted = count_before(owned, simd, lane, counts[0]);
  if (pass == 0) wanted = taken = metal::min(K, counted.y);
  if (taken == 0) break;
  int higher = counted.x + simd_prefix_exclusive_sum(owned);
  UNROLL for (int i = 0; i < OWNED_BINS; i++) {
    if (higher < wanted && wanted <= higher + sizes[i]) {
      verdict[0] = top_bin - i;
      verdict[1] = wanted - higher;
    }
    higher += sizes[i];
  }
  threadgroup_barrier(mem_flags::mem_threadgroup);
  threshold |= uint(verdict[0]) << shift;
  known |= uint(BINS - 1) << shift;
  wanted = verdict[1];
}

for (int place = taken + me; place < K; place += THREADS) {
  indices[first_out + place] = -1;
  best[first_out + place] = -INFINITY;
}
if (taken == 0) return;

int above = 0, tied = 0;
for (int at = begin + lane * RUN; at < end; at += LANES * RUN) {
  load_ranks(row, at, end, ranks);
  UNROLL for (int i = 0; i < RUN; i++) {
    above += int(ranks[i] > threshold);
    tied += int(ranks[i] == threshold);
  }
}
above = count_before(above, simd, lane, counts[0]).x;
tied = count_before(tied, simd, lane, counts[1]).x;

for (int first = begin; first < end; first += LANES * RUN) {
  const int at = first + lane * RUN;
  load_ranks(row, at, end, ranks);
  int both = 0;  // those above in the low half, ties in the high one
  UNROLL for (int i = 0; i < RUN; i++) {
    both += int(ranks[i] > threshold) + (int(ranks[i] == threshold) << 16);
  }
  const int earlier = simd_prefix_exclusive_sum(both), overall = simd_sum(both);
  int my_above = above + (earlier & 0xFFFF), my_tied = tied + (earlier >> 16);
  UNROLL for (int i = 0; i < RUN; i++) {
    if (ranks[i] > threshold || (ranks[i] == threshold && my_tied < wanted)) {
      const size_t place = first_out + my_above + metal::min(my_tied, wanted);
      indices[place] = LABELLED ? int(labels[token * length + at + i]) : at + i;
      best[place] = row[at + i];
    }
    my_above += int(ranks[i] > threshold);
    my_tied += int(ranks[i] == threshold);
  }
  above += overall & 0xFFFF;
  tied += overall >> 16;
}
