// A linear layer with a matrix for each group of channels, on a few rows.
//
// A simdgroup owns OUTS outputs of one group for all rows, and reads its inputs where they lie.
// A group's first simdgroup also carries over the BYPASS channels. `sizes` holds the number of
// rows, of groups, and of outputs per group.
#include "matvec.h"

// KERNEL
const uint lane = thread_index_in_simdgroup;
const int first =
    (threadgroup_position_in_grid.x * SIMDGROUPS + simdgroup_index_in_threadgroup) * OUTS;
const int group = threadgroup_position_in_grid.y;
const int rows = sizes[0], groups = sizes[1], count = sizes[2];
if (first >= count) return;

#if GATED
#define STORE(at, value) \
  out[at] = static_cast<T>(rounded<T>(value) * sigmoid(static_cast<float>(gate[at])))
#else
#define STORE(at, value) out[at] = static_cast<T>(value)
#endif

int starts[TILE];
consecutive<TILE>(rows, groups * (WIDTH + BYPASS), starts);
const Inputs<T> inputs = {x + group * (WIDTH + BYPASS)};
float sums[TILE * OUTS];
matvec<WIDTH, TILE, OUTS>(
    MATRICES.skip(size_t(group) * count * WIDTH), first, count, inputs, starts, lane, sums);

UNROLL for (int r = 0; r < TILE; r++) {
  if (starts[r] == ABSENT) continue;
  const int start = (r * groups + group) * (count + BYPASS);
  UNROLL for (int o = 0; o < OUTS; o++) {
    if (lane == 0 && first + o < count) STORE(start + first + o, sums[r * OUTS + o]);
  }
  if (first == 0) {
    for (int i = lane; i < BYPASS; i += LANES) {
      STORE(start + count + i, inputs.read(starts[r], WIDTH + i));
    }
  }
}
