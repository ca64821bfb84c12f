// The second half of the experts, for a few rows each: down, weight and sum.
//
// A threadgroup owns OUTS output channels of all tokens. Its SIMDGROUPS share out the tiles, and
// leave each choice's output, rounded to T as in the definition, in threadgroup memory. Each token
// then adds its own up in the order of its choices, the shared expert last.
#include "experts.h"
#include "matvec.h"

template <int WIDTH, typename Reader>
METAL_FUNC void contract(
    Reader matrix, int first, const device T* hidden, int start, int rows, uint lane,
    threadgroup float* outputs) {
  const Inputs<T> inputs = {hidden + start * WIDTH, WIDTH};
  const Product p = matvec<WIDTH, TILE, OUTS>(matrix, first, DIMS, inputs, rows, Stage<0>{}, lane);
  if (p.owned) outputs[start * OUTS + lane] = rounded<T>(p.sum);
}

// KERNEL
threadgroup float outputs[MAX_CHOICES * OUTS];
threadgroup float* shared_outputs = outputs + tokens * TOP_K * OUTS;
const uint lane = thread_index_in_simdgroup;
const int first = threadgroup_position_in_grid.x * OUTS;
const int shared_tiles = SHARED * (tokens + TILE - 1) / TILE;
int tile = simdgroup_index_in_threadgroup;

#if SHARED
for (; tile < shared_tiles; tile += SIMDGROUPS) {
  const int top = tile * TILE, rows = metal::min(int(TILE), tokens - top);
  contract<SHARED_HIDDEN>(SHARED_DOWN, first, shared_hidden, top, rows, lane, shared_outputs);
}
#endif
for (tile -= shared_tiles; tile < tile_count; tile += SIMDGROUPS) {
  const Choices choices = choices_of<(TILE > 1)>(tiles, tile);
  if (choices.rows == 0 || choices.expert < 0) continue;
  const size_t offset = size_t(choices.expert) * DIMS * HIDDEN;
  contract<HIDDEN>(DOWN.skip(offset), first, hidden, choices.start, choices.rows, lane, outputs);
}
threadgroup_barrier(mem_flags::mem_threadgroup);

for (int i = thread_index_in_threadgroup; i < tokens * OUTS; i += SIMDGROUPS * LANES) {
  const int token = i / OUTS, o = i % OUTS;
  float total = 0.0f;
  for (int c = token * TOP_K; c < (token + 1) * TOP_K; c++) {
    const int place = int(places[c]);  // for a lone token, its expert
    if (place < 0) continue;
    total = metal::fma(float(weights[c]), outputs[(TILE > 1 ? place : c) * OUTS + o], total);
  }
  if (SHARED) total += shared_outputs[i];
  out[token * DIMS + first + o] = static_cast<T>(total);
}
