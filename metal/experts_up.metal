// The first half of the experts, for a few rows each: gate, up and clamp.
//
// A simdgroup owns OUTS hidden channels (x) of one tile of rows (y). The shared expert's tiles come
// first, then one for each choice, which is unused unless that choice leads it. `hidden` is in
// order of expert. With GROUPING, the tiles and places go to `experts_down`, as sort_choices.metal
// would leave them. Gate, up and their product are rounded to T, as in the definition.
//
// Trellis experts are sorted beforehand, and read `transformed`, a row for each choice.
#include "experts.h"
#include "lora.h"
#include "matvec.h"
#include "swiglu.h"

struct GatheredInputs {
  const device T* values;
  int starts[TILE];

  METAL_FUNC const device T* row(int r) const thread { return values + starts[r]; }
  METAL_FUNC float gain(uint) const thread { return 1.0f; }
};

// The tile that `choice` leads, if every TILE-th choice of an expert leads one, and in lane r the
// choice that is its row r. So few choices are ranked by votes faster than a launch could sort them.
template <typename Ids>
METAL_FUNC Choices tile_led_by(Ids ids, int count, int choice, uint lane, thread int& held) {
  const int expert = metal::max(int(ids[choice]), -1);
  int lower = 0, earlier = 0, rows = 0;
  for (int base = 0; base < count; base += LANES) {
    const int c = base + int(lane), id = c < count ? metal::max(int(ids[c]), -1) : INT_MAX;
    lower += popcount(votes(id < expert));
    earlier += popcount(votes(id == expert && c < choice));
    for (uint later = votes(id == expert && c >= choice); later && rows < TILE; later &= later - 1) {
      if (int(lane) == rows) held = base + int(ctz(later));
      rows++;
    }
  }
  return {expert, lower + earlier, earlier % TILE == 0 ? rows : 0};
}

// Writes the hidden channels from `first` on, of the COUNT that each row of `out` has. `reduced` is
// the row that the adapters have for this lane's product.
template <int COUNT, typename Gate, typename Up, typename GateLora, typename UpLora, typename Source>
METAL_FUNC void expand(
    Gate gate, Up up, GateLora gate_lora, UpLora up_lora, int reduced, float limit, int first,
    Source inputs, int rows, uint lane, device T* out) {
  if (first >= COUNT) return;
  const Product g = matvec<DIMS, TILE, OUTS>(gate, first, COUNT, inputs, rows, Stage<0>{}, lane);
  const Product u = matvec<DIMS, TILE, OUTS>(up, first, COUNT, inputs, rows, Stage<0>{}, lane);
  if (!g.owned) return;
  const float value = clamped_swiglu(
      gate_lora.template added<T>(g.sum, reduced, g.output, COUNT),
      up_lora.template added<T>(u.sum, reduced, g.output, COUNT), limit);
  out[g.row * COUNT + g.output] = static_cast<T>(value);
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
      SHARED_GATE, SHARED_UP, SHARED_GATE_LORA, SHARED_UP_LORA, top + lane / OUTS, SHARED_LIMIT,
      first, Inputs<T>{x + top * DIMS, DIMS}, metal::min(int(TILE), tokens - top), lane,
      shared_hidden + top * SHARED_HIDDEN);
  return;
}
#endif

int choice = tile - shared_tiles;
#if HADAMARD
const Choices choices = choices_of<(TILE > 1)>(chosen, choice);
const Inputs<T> inputs = {transformed + choices.start * DIMS, DIMS};
#elif GROUPING
int held = 0;
const Choices choices = tile_led_by(chosen, tokens * TOP_K, choice, lane, held);
if (first == 0 && lane == 0) {
  device int* entry = tiles + 3 * choices.start;
  entry[0] = choices.expert;
  entry[1] = choices.start;
  entry[2] = choices.rows;
  places[choice] = choices.expert < 0 ? -1 : choices.start;
}
if (choices.rows == 0) return;
GatheredInputs inputs;
inputs.values = x;
const int start = held / TOP_K * DIMS;
UNROLL for (int r = 0; r < TILE; r++) inputs.starts[r] = simd_shuffle(start, ushort(r));
choice = simd_shuffle(held, ushort(lane / OUTS));
#else
const Choices choices = choices_of<false>(chosen, choice);
const Inputs<T> inputs = {x, DIMS};
#endif

if (choices.rows == 0 || first >= HIDDEN) return;
device T* out = hidden + choices.start * HIDDEN;
if (choices.expert < 0) {
  const int row = lane / OUTS;
  if (row < choices.rows) out[row * HIDDEN + first + lane % OUTS] = static_cast<T>(0.0f);
  return;
}

const size_t before = size_t(choices.expert) * HIDDEN;
const auto gate_lora = GATE_LORA;
const auto up_lora = UP_LORA;
expand<HIDDEN>(
    GATE.skip(before * DIMS), UP.skip(before * DIMS), gate_lora.skip(before), up_lora.skip(before),
    choice, LIMIT, first, inputs, choices.rows, lane, out);
