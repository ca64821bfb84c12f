// The second half of the experts: down, weight and sum.
//
// A threadgroup owns OUTS output channels (x) of one tile of rows (y). It has a simdgroup for each
// slot, and one more for the shared expert. They leave each choice's output, rounded to T as in
// the definition, in threadgroup memory; each row then adds its own up in the order of its slots.
#include "experts.h"

constant constexpr int SLOTS = TOP_K + SHARED;

template <int WIDTH, typename Reader>
METAL_FUNC void contract(
    Reader matrix, int first, Inputs<T> inputs, thread const int* starts, thread const int* slots,
    uint lane, threadgroup float* outputs) {
  float sums[TILE * OUTS];
  matvec<WIDTH, TILE, OUTS>(matrix, first, DIMS, inputs, starts, lane, sums);
  UNROLL for (int r = 0; r < TILE; r++) {
    UNROLL for (int o = 0; o < OUTS; o++) {
      if (lane == 0 && starts[r] != ABSENT) {
        outputs[(r * SLOTS + slots[r]) * OUTS + o] = rounded<T>(sums[r * OUTS + o]);
      }
    }
  }
}

// KERNEL
threadgroup float outputs[TILE * SLOTS * OUTS];
const uint lane = thread_index_in_simdgroup;
const int slot = simdgroup_index_in_threadgroup;
const int first = threadgroup_position_in_grid.x * OUTS;
const int top = threadgroup_position_in_grid.y * TILE;
const int rows = metal::min(int(TILE), tokens - top);
const auto ids = experts + top * TOP_K;
int starts[TILE], slots[TILE];

if (slot < TOP_K) {
  const Inputs<T> inputs = {hidden + size_t(top) * TOP_K * HIDDEN};
  for (int row = 0; row < rows; row++) {
    const int expert = int(ids[row * TOP_K + slot]);
    if (expert < 0 || !claim<TILE, TOP_K>(ids, rows, row, slot, lane, slots)) continue;
    UNROLL for (int r = 0; r < TILE; r++) {
      starts[r] = slots[r] == ABSENT ? ABSENT : (r * TOP_K + slots[r]) * HIDDEN;
    }
    const size_t offset = size_t(expert) * DIMS * HIDDEN;
    contract<HIDDEN>(DOWN.skip(offset), first, inputs, starts, slots, lane, outputs);
  }
} else {
#if SHARED
  const Inputs<T> inputs = {shared_hidden + top * SHARED_HIDDEN};
  consecutive<TILE>(rows, SHARED_HIDDEN, starts);
  UNROLL for (int r = 0; r < TILE; r++) slots[r] = TOP_K;
  contract<SHARED_HIDDEN>(SHARED_DOWN, first, inputs, starts, slots, lane, outputs);
#endif
}
threadgroup_barrier(mem_flags::mem_threadgroup);

const int row = lane / OUTS, o = lane % OUTS;
if (slot > 0 || row >= rows) return;
float total = 0.0f;
for (int s = 0; s < SLOTS; s++) {
  if (s < TOP_K && int(ids[row * TOP_K + s]) < 0) continue;
  const float weight = s < TOP_K ? float(weights[(top + row) * TOP_K + s]) : 1.0f;
  total = metal::fma(weight, outputs[(row * SLOTS + s) * OUTS + o], total);
}
out[(top + row) * DIMS + first + o] = static_cast<T>(total);
