// The rows of a chunk times a matrix, or times a matrix for each group of heads.
//
// A simdgroup owns 32 outputs (x) of ROWS rows (y) of one group (z). `sizes` has the numbers of
// rows, groups and outputs. INPUTS is x, or x with its scales if it is int8.
#include "gemm.h"

// Rows that lie `apart`.
struct Strided {
  uint apart;

  METAL_FUNC uint operator()(int row) const thread { return row * apart; }
};

// KERNEL
const int lane = thread_index_in_simdgroup, groups = sizes[1], outputs = sizes[2];
const int first = thread_position_in_grid.x / LANES * 2 * TILE;
const int top = threadgroup_position_in_grid.y * ROWS, group = threadgroup_position_in_grid.z;
const int rows = metal::min(int(ROWS), sizes[0] - top);
if (first >= outputs) return;

const size_t place = size_t(top) * groups + group;
const auto matrix = MATRICES.skip(size_t(group) * outputs * WIDTH);
DotTile<float> sums[2 * ROWS / TILE];
gemm<WIDTH, ROWS, T>(
    weight_rows<WIDTH>(matrix, first, outputs, lane),
    weight_rows<WIDTH>(matrix, first + TILE, outputs, lane),
    INPUTS + place * WIDTH, Strided{uint(groups * WIDTH)}, rows, lane, sums);
store_sums<ROWS, T>(sums, rows, lane, out + place * outputs + first, groups * outputs);
