// A linear layer with a matrix for each group of channels, on a few rows.
//
// A threadgroup owns SIMDGROUPS x OUTS outputs (y) of one group (z) for a tile of rows (x), and
// reads its inputs where they lie. A group's first simdgroup also carries over the BYPASS
// channels. `sizes` holds the number of rows, of groups, and of outputs per group.
#include "matvec.h"

// KERNEL
threadgroup StagedRow staged[TILE];
const uint lane = thread_index_in_simdgroup;
const int simdgroup = simdgroup_index_in_threadgroup;
const int top = threadgroup_position_in_grid.x * TILE;
const int first = (threadgroup_position_in_grid.y * SIMDGROUPS + simdgroup) * OUTS;
const int group = threadgroup_position_in_grid.z;
const int rows = metal::min(int(TILE), sizes[0] - top), groups = sizes[1], count = sizes[2];

#if GATED
#define STORE(at, value) \
  out[at] = static_cast<T>(rounded<T>(value) * sigmoid(static_cast<float>(gate[at])))
#else
#define STORE(at, value) out[at] = static_cast<T>(value)
#endif

const int corner = top * groups + group;
const Inputs<T> inputs = {x + corner * (WIDTH + BYPASS), groups * (WIDTH + BYPASS)};
const Product product = matvec<WIDTH, TILE, OUTS>(
    MATRICES.skip(size_t(group) * count * WIDTH), first, count, inputs, rows,
    Stage<SHARERS, PACKED>{staged, simdgroup}, lane);
if (product.owned) {
  STORE((corner + product.row * groups) * (count + BYPASS) + product.output, product.sum);
}

if (first > 0) return;
for (int r = 0; r < rows; r++) {
  const int start = (corner + r * groups) * (count + BYPASS) + count;
  for (int i = lane; i < BYPASS; i += LANES) {
    STORE(start + i, static_cast<float>(inputs.row(r)[WIDTH + i]));
  }
}
