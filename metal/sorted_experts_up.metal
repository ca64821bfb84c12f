// The first half of the experts, for many rows: gate, up and clamp.
//
// A simdgroup owns 16 hidden channels (x) of one tile of sorted choices (y), whose inputs it reads
// where they lie. A launch makes the `columns` channels from `first_column` on. Gate, up and their
// product are rounded to T, as in the definition. If HADAMARD, x has a row for each choice.
// INPUTS is x, or x with its scales if it is int8.
#include "experts.h"
#include "gemm.h"
#include "swiglu.h"

template <typename Sources>
struct Gathered {
  Sources sources;

  METAL_FUNC uint operator()(int row) const thread { return uint(sources[row]) * DIMS; }
};

// KERNEL
const int lane = thread_index_in_simdgroup;
const int first = thread_position_in_grid.x / LANES * TILE;
const Choices choices = choices_of<true>(tiles, threadgroup_position_in_grid.y);
if (choices.rows == 0 || first >= columns) return;

const size_t offset = size_t(metal::max(choices.expert, 0)) * HIDDEN * DIMS;
#if HADAMARD
const Consecutive<DIMS> starts = {};
#else
const Gathered<decltype(sources + 0)> starts = {sources + choices.start};
#endif
const auto inputs = INPUTS + size_t(HADAMARD * choices.start) * DIMS;
DotTile<float> sums[2 * ROWS / TILE];
gemm<DIMS, ROWS, T>(
    weight_rows<DIMS>(GATE.skip(offset), first_column + first, HIDDEN, lane),
    weight_rows<DIMS>(UP.skip(offset), first_column + first, HIDDEN, lane),
    inputs, starts, choices.expert < 0 ? 0 : choices.rows, lane, sums);

device T* out = hidden + size_t(choices.start) * columns + first;
UNROLL for (int n = 0; n < ROWS / TILE * 8; n++) {
  const int b = n / 8, i = n / 4 % 2, j = n % 4, row = b * TILE + DotTile<float>::row(lane, i, j);
  if (row >= choices.rows) continue;
  const float gate = rounded<T>(sums[2 * b].at[i][j]), up = rounded<T>(sums[2 * b + 1].at[i][j]);
  out[row * columns + DotTile<float>::column(lane, i, j)] =
      static_cast<T>(clamped_swiglu(gate, up, LIMIT));
}
