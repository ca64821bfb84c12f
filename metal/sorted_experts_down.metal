// The second half of the experts, for many rows: down. `sum_experts` then weights and sums them.
//
// A simdgroup owns 32 output channels (x) of one tile of sorted choices (y). A launch makes the
// `columns` channels from `first_column` on. INPUTS is x, or x with its scales if it is int8.
#include "experts.h"
#include "gemm.h"

// KERNEL
const int lane = thread_index_in_simdgroup;
const int first = thread_position_in_grid.x / LANES * 2 * TILE;
const Choices choices = choices_of<true>(tiles, threadgroup_position_in_grid.y);
if (choices.rows == 0 || first >= columns) return;

const auto matrix = DOWN.skip(size_t(metal::max(choices.expert, 0)) * DIMS * HIDDEN);
DotTile<float> sums[2 * ROWS / TILE];
gemm<HIDDEN, ROWS, T>(
    weight_rows<HIDDEN>(matrix, first_column + first, DIMS, lane),
    weight_rows<HIDDEN>(matrix, first_column + first + TILE, DIMS, lane),
    INPUTS + size_t(choices.start) * HIDDEN, Consecutive<HIDDEN>{},
    choices.expert < 0 ? 0 : choices.rows, lane, sums);
device T* out = outputs + size_t(choices.start) * columns + first;
store_sums<ROWS, T>(sums, choices.rows, lane, out, columns);
