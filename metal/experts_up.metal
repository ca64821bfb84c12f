// The first half of the experts, for a few rows each: gate, up and clamp.
//
// A simdgroup owns OUTS hidden channels (x) of one tile of rows (y). The shared expert's tiles come
// first, then those of the sorted choices, whose order `hidden` keeps. Gate, up and their product
// are rounded to T, as in the definition. Trellis experts read `rotated`, a row for each choice.
#include "experts.h"
#include "matvec.h"
#include "swiglu.h"

struct GatheredInputs {
  const device T* values;
  int starts[TILE];

  METAL_FUNC const device T* row(int r) const thread { return values + starts[r]; }
  METAL_FUNC float gain(uint) const thread { return 1.0f; }
};

// Writes the hidden channels from `first` on, of the COUNT that each row of `out` has.
template <int COUNT, typename Gate, typename Up, typename Source>
METAL_FUNC void expand(
    Gate gate, Up up, float limit, int first, Source inputs, int rows, uint lane, device T* out) {
  if (first >= COUNT) return;
  const Product g = matvec<DIMS, TILE, OUTS>(gate, first, COUNT, inputs, rows, Stage<0>{}, lane);
  const Product u = matvec<DIMS, TILE, OUTS>(up, first, COUNT, inputs, rows, Stage<0>{}, lane);
  const float value = clamped_swiglu(rounded<T>(g.sum), rounded<T>(u.sum), limit);
  if (g.owned) out[g.row * COUNT + g.output] = static_cast<T>(value);
}

// KERNEL
const uint lane = thread_index_in_simdgroup;
const int first =
    (threadgroup_position_in_grid.x * SIMDGROUPS + simdgroup_index_in_threadgroup) * OUTS;
const int shared_tiles = SHARED * (tokens + TILE - 1) / TILE;
const int tile = threadgroup_position_in_grid.y;

#if SHARED
if (tile < shared_tiles) {
  const int top = tile * TILE;
  expand<SHARED_HIDDEN>(
      SHARED_GATE, SHARED_UP, SHARED_LIMIT, first, Inputs<T>{x + top * DIMS, DIMS},
      metal::min(int(TILE), tokens - top), lane, shared_hidden + top * SHARED_HIDDEN);
  return;
}
#endif

const Choices choices = choices_of<(TILE > 1)>(tiles, tile - shared_tiles);
if (choices.rows == 0 || first >= HIDDEN) return;
device T* out = hidden + choices.start * HIDDEN;
if (choices.expert < 0) {
  const int row = lane / OUTS;
  if (row < choices.rows) out[row * HIDDEN + first + lane % OUTS] = static_cast<T>(0.0f);
  return;
}

#if ROTATED
const Inputs<T> inputs = {rotated + choices.start * DIMS, DIMS};
#else
GatheredInputs inputs;
inputs.values = x;
UNROLL for (int r = 0; r < TILE; r++) {
  inputs.starts[r] = TILE > 1 && r < choices.rows ? int(sources[choices.start + r]) * DIMS : 0;
}
#endif
const size_t offset = size_t(choices.expert) * HIDDEN * DIMS;
expand<HIDDEN>(GATE.skip(offset), UP.skip(offset), LIMIT, first, inputs, choices.rows, lane, out);
