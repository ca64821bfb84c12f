// The first half of the experts: gate, up and clamp.
//
// Rows come in tiles (z). A simdgroup owns OUTS hidden channels (x) of one choice in its tile (y),
// the shared expert being the last. If an earlier row made the same choice it has nothing to do.
// Gate, up and their product are rounded to T, as in the definition.
#include "experts.h"
#include "swiglu.h"

// Writes the hidden channels from `first` on to out[targets[r]], for the rows that have a target.
template <int COUNT, typename Gate, typename Up>
METAL_FUNC void expand(
    Gate gate, Up up, float limit, int first, Inputs<T> inputs, thread const int* targets,
    uint lane, device T* out) {
  int starts[TILE];
  UNROLL for (int r = 0; r < TILE; r++) starts[r] = targets[r] == ABSENT ? ABSENT : r * DIMS;
  float gates[TILE * OUTS], ups[TILE * OUTS];
  matvec<DIMS, TILE, OUTS>(gate, first, COUNT, inputs, starts, lane, gates);
  matvec<DIMS, TILE, OUTS>(up, first, COUNT, inputs, starts, lane, ups);

  // Lane i finishes sum i.
  float my_gate = 0.0f, my_up = 0.0f;
  int target = ABSENT;
  UNROLL for (int i = 0; i < TILE * OUTS; i++) {
    if (int(lane) == i && targets[i / OUTS] != ABSENT) {
      my_gate = rounded<T>(gates[i]);
      my_up = rounded<T>(ups[i]);
      target = targets[i / OUTS] + first + i % OUTS;
    }
  }
  if (target != ABSENT) out[target] = static_cast<T>(clamped_swiglu(my_gate, my_up, limit));
}

// KERNEL
const uint lane = thread_index_in_simdgroup;
const int first =
    (threadgroup_position_in_grid.x * SIMDGROUPS + simdgroup_index_in_threadgroup) * OUTS;
const int choice = threadgroup_position_in_grid.y;
const int top = threadgroup_position_in_grid.z * TILE;
const int rows = metal::min(int(TILE), tokens - top);
const Inputs<T> inputs = {x + top * DIMS};
int targets[TILE];

#if SHARED
if (choice == int(threadgroups_per_grid.y) - 1) {
  if (first >= SHARED_HIDDEN) return;
  consecutive<TILE>(rows, SHARED_HIDDEN, targets);
  expand<SHARED_HIDDEN>(
      SHARED_GATE, SHARED_UP, SHARED_LIMIT, first, inputs, targets, lane,
      shared_hidden + top * SHARED_HIDDEN);
  return;
}
#endif

const int row = choice / TOP_K, slot = choice % TOP_K;
if (row >= rows || first >= HIDDEN) return;
const auto ids = experts + top * TOP_K;
const int expert = int(ids[choice]);
device T* out = hidden + size_t(top) * TOP_K * HIDDEN;
if (expert < 0) {
  if (int(lane) < OUTS) out[choice * HIDDEN + first + lane] = static_cast<T>(0.0f);
  return;
}

int slots[TILE];
if (!claim<TILE, TOP_K>(ids, rows, row, slot, lane, slots)) return;
UNROLL for (int r = 0; r < TILE; r++) {
  targets[r] = slots[r] == ABSENT ? ABSENT : (r * TOP_K + slots[r]) * HIDDEN;
}
const size_t offset = size_t(expert) * HIDDEN * DIMS;
expand<HIDDEN>(GATE.skip(offset), UP.skip(offset), LIMIT, first, inputs, targets, lane, out);
