// The second half of the experts, for a few rows each: down, weight and sum.
//
// A threadgroup owns OUTS output channels of all tokens. Its SIMDGROUPS share out the tiles that
// have work, evenly, since all wait for the slowest. They leave each choice's output, rounded to T
// as in the definition, in threadgroup memory. Each token then adds its own up in the order of its
// choices, the shared expert last.
#include "experts.h"
#include "lora.h"
#include "matvec.h"

METAL_FUNC bool has_work(Choices choices) { return choices.rows > 0 && choices.expert >= 0; }

template <int WIDTH, typename Reader, typename Adapter>
METAL_FUNC void contract(
    Reader matrices, Adapter adapters, Choices choices, int first, const device T* hidden, uint lane,
    threadgroup float* outputs) {
  const size_t before = size_t(choices.expert) * DIMS;
  const Inputs<T> inputs = {hidden + choices.start * WIDTH, WIDTH};
  const Product p = matvec<WIDTH, TILE, OUTS>(
      matrices.skip(before * WIDTH), first, DIMS, inputs, choices.rows, Stage<0>{}, lane);
  if (!p.owned) return;
  const Adapter adapter = adapters.skip(before);
  outputs[choices.start * OUTS + lane] =
      adapter.template added<T>(p.sum, choices.start + p.row, p.output, DIMS);
}

// KERNEL
threadgroup float outputs[MAX_CHOICES * OUTS];
threadgroup float* shared_outputs = outputs + tokens * TOP_K * OUTS;
const uint lane = thread_index_in_simdgroup;
const int first = threadgroup_position_in_grid.x * OUTS;
const int shared_tiles = SHARED * (tokens + TILE - 1) / TILE;
const int simdgroup = simdgroup_index_in_threadgroup;
int tile = simdgroup;

#if SHARED
for (; tile < shared_tiles; tile += SIMDGROUPS) {
  const Choices rows = {0, tile * TILE, metal::min(int(TILE), tokens - tile * TILE)};
  contract<SHARED_HIDDEN>(
      SHARED_DOWN, SHARED_DOWN_LORA, rows, first, shared_hidden, lane, shared_outputs);
}
#endif
if (TILE == 1) {
  for (tile -= shared_tiles; tile < tile_count; tile += SIMDGROUPS) {
    const Choices choices = choices_of<false>(tiles, tile);
    if (has_work(choices)) contract<HIDDEN>(DOWN, DOWN_LORA, choices, first, hidden, lane, outputs);
  }
} else {
  for (int base = 0, dealt = shared_tiles; base < tile_count; base += LANES) {
    tile = base + int(lane);  // each lane looks at one
    const bool used = tile < tile_count && has_work(choices_of<true>(tiles, tile));
    const uint all = votes(used), number = dealt + popcount(all & ((1u << lane) - 1));
    for (uint own = votes(used && int(number % SIMDGROUPS) == simdgroup); own; own &= own - 1) {
      const Choices choices = choices_of<true>(tiles, base + int(ctz(own)));
      contract<HIDDEN>(DOWN, DOWN_LORA, choices, first, hidden, lane, outputs);
    }
    dealt += popcount(all);
  }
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
