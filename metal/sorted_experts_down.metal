// The second half of the experts, for many rows: down. `sum_experts` then weights and sums them.
//
// A simdgroup owns 32 output channels (x) of one tile of sorted choices (y). A launch makes the
// `columns` channels from `first_column` on.
#include "experts.h"
#include "gemm.h"

// KERNEL
const int lane = thread_index_in_simdgroup;
const int first = thread_position_in_grid.x / LANES * 2 * TILE;
const Choices choices = choices_of<true>(tiles, threadgroup_position_in_grid.y);
if (choices.rows == 0 || first >= columns) return;

const size_t offset = (size_t(metal::max(choices.expert, 0)) * DIMS + first_column + first) * HIDDEN;
DotTile<float> sums[2 * ROWS / TILE];
gemm<HIDDEN, ROWS, T>(
    DOWN.skip(offset), DOWN.skip(offset + TILE * HIDDEN), hidden + size_t(choices.start) * HIDDEN,
    Consecutive<HIDDEN>{}, choices.expert < 0 ? 0 : choices.rows, lane, sums);
store_sums<ROWS>(sums, choices.rows, lane, outputs + size_t(choices.start) * columns + first, columns);
