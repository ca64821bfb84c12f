// The first half of the LoRA adapters on one input: each row times each A, in float32.
//
// A threadgroup owns one column of one adapter's A (x), for one row (y) of a tile of choices (z).
// Without STACKED experts a tile is one row. SHARING consecutive choices read one row of `x`.
// mlx-lm keeps one layer's A as [WIDTH, rank], and experts' as [experts, rank, WIDTH].
#include "experts.h"

constant constexpr int THREADS = SIMDGROUPS * LANES;

// KERNEL
threadgroup float2 parts[SIMDGROUPS];
const int tile = threadgroup_position_in_grid.z, row = threadgroup_position_in_grid.y;
const int lane = thread_index_in_simdgroup, simdgroup = simdgroup_index_in_threadgroup;
int column = threadgroup_position_in_grid.x;
#if STACKED
const Choices choices = choices_of<SORTED>(tiles, tile);
#else
const Choices choices = {0, tile, 1};
#endif
if (row >= choices.rows) return;
const int place = choices.start + row;
const size_t expert = metal::max(choices.expert, 0);
const device T* input = x + place / SHARING * WIDTH;

#if NORMED
#define GAIN(at) static_cast<float>(gains[at])
#else
#define GAIN(at) 1.0f
#endif

// `sums` are the product, and the squares for the norm.
#define ADAPTER(rank, a, reduced)                                                             \
  if (column < rank) {                                                                        \
    float2 sums = float2(0.0f);                                                               \
    UNROLL for (int first = 0; first < WIDTH; first += THREADS) {                             \
      const int at = first + simdgroup * LANES + lane;                                        \
      if (WIDTH % THREADS != 0 && at >= WIDTH) break;                                         \
      const size_t index = STACKED ? (expert * rank + column) * WIDTH + at : size_t(at * rank + column); \
      const float value = static_cast<float>(input[at]);                                      \
      sums.x = metal::fma(value * GAIN(at), static_cast<float>(a[index]), sums.x);            \
      if (NORMED) sums.y = metal::fma(value, value, sums.y);                                  \
    }                                                                                         \
    sums = float2(simd_sum(sums.x), NORMED ? simd_sum(sums.y) : 0.0f);                        \
    if (lane == 0) parts[simdgroup] = sums;                                                   \
    threadgroup_barrier(mem_flags::mem_threadgroup);                                          \
    if (simdgroup > 0 || lane > 0) return;                                                    \
    UNROLL for (int other = 1; other < SIMDGROUPS; other++) {                                 \
      const float2 part = parts[other];                                                       \
      sums += part;                                                                           \
    }                                                                                         \
    const float factor = NORMED ? metal::precise::rsqrt(sums.y / WIDTH + EPS) : 1.0f;         \
    reduced[place * rank + column] = sums.x * factor;                                         \
    return;                                                                                   \
  }                                                                                           \
  column -= rank;
ADAPTERS
