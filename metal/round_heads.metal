// Rounds the indexer's queries or keys to int8, after RoPE and a Hadamard transform.
//
// A simdgroup owns one vector (x) of one row of the batch (y), and gives it one scale. Of keys, it
// takes the first `count` in the buffer. They are already rotated, so there PAIRS is 0.
#include "hadamard.h"
#include "int8.h"
#include "rope.h"

constant constexpr int HELD = WIDTH / LANES;

// KERNEL
const int lane = thread_index_in_simdgroup, index = thread_position_in_grid.x / LANES;
if (index >= count) return;
const size_t batch = threadgroup_position_in_grid.y, place = batch * count + index;
const device Value* row = x + (batch * x_shape[1] * HEADS + index) * WIDTH;
const auto cos_sin = rotation + (batch * x_shape[1] + index / HEADS) * 2 * PAIRS;

float values[HELD];
UNROLL for (int i = 0; i < HELD; i++) {
  values[i] = rotated_channel<WIDTH, PAIRS>(row, i * LANES + lane, cos_sin);
}
hadamard<HELD>(values, lane);
UNROLL for (int i = 0; i < HELD; i++) values[i] *= NORM;

const float scale = round_to_int8<HELD, LANES - 1>(values);
if (lane == 0) scales[place] = scale;
UNROLL for (int i = 0; i < HELD; i++) codes[place * WIDTH + i * LANES + lane] = static_cast<int8_t>(values[i]);
