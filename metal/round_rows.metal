// Rounds rows to int8, for weights that Reader reads.
//
// A simdgroup owns one of the `count` groups of GROUP values.
#include "int8.h"
#include "weights.h"

constant constexpr int HELD = GROUP / LANES;

// KERNEL
const int lane = thread_index_in_simdgroup;
const size_t group = thread_position_in_grid.x / LANES;
if (group >= size_t(count)) return;

float values[HELD];
UNROLL for (int i = 0; i < HELD; i++) values[i] = float(x[group * GROUP + i * LANES + lane]);
store_rounded<HELD, Reader>(values, group * GROUP, lane, codes, scales);
