// The Hadamard transform of each choice's row times its expert's channel scales.
//
// A threadgroup is one simdgroup, and owns one GROUP of channels (x) of one row (y) of a tile of
// choices (z). `transformed` is in the choices' order. So is `x`, unless it is BY_TOKEN.
// With INT8, it is rounded to the `Int8Rows` for weights that Reader reads.
#include "experts.h"
#include "hadamard.h"

constant constexpr int HELD = GROUP / LANES;

// KERNEL
const uint lane = thread_index_in_simdgroup;
const int channel = threadgroup_position_in_grid.x * GROUP + lane;
const int row = threadgroup_position_in_grid.y;
const Choices choices = choices_of<SORTED>(tiles, threadgroup_position_in_grid.z);
if (row >= choices.rows) return;

const int place = choices.start + row;
const size_t source = !BY_TOKEN ? place : SORTED ? int(sources[place]) : 0;
const size_t expert = metal::max(choices.expert, 0);
float values[HELD];
UNROLL for (int i = 0; i < HELD; i++) {
  const int at = channel + i * LANES;
  values[i] = float(x[source * WIDTH + at]) * float(channel_scales[expert * WIDTH + at]);
}

hadamard<HELD>(values, lane);
UNROLL for (int i = 0; i < HELD; i++) values[i] *= NORM;

const size_t start = size_t(place) * WIDTH + threadgroup_position_in_grid.x * GROUP;
#if INT8
const float scale = round_to_int8<HELD, LANES - 1>(values);
if (lane == 0) transformed_scales[start / GROUP] = scale;
device int8_t* codes = transformed + start + Reader::slot(lane);
UNROLL for (int i = 0; i < HELD; i++) codes[i * LANES] = static_cast<int8_t>(values[i]);
#else
UNROLL for (int i = 0; i < HELD; i++) transformed[start + i * LANES + lane] = static_cast<T>(values[i]);
#endif
