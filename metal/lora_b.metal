// Adds LoRA adapters' terms to the results of project.metal, whose `sizes` it shares.
//
// A threadgroup owns THREADS outputs of one layer (x) for one row (y). A layer without an adapter
// is copied, if it shares its result with one that has.
#include "lora.h"

template <typename Adapter, typename Base, typename Out>
METAL_FUNC void add(
    Adapter adapter, int row, int output, int count, int at, Base base, device Out* out) {
  if (output >= count) return;
  const float value = static_cast<float>(base[at]);
  out[at] = static_cast<Out>(adapter.template added<Out>(value, row, output, count));
}

// KERNEL
const int row = threadgroup_position_in_grid.y;
int corner = threadgroup_position_in_grid.x * THREADS;

#define LAYER(index, adapter, base, out)                                        \
  {                                                                             \
    const int count = sizes[3 * index];                                         \
    const int output = corner + int(thread_index_in_threadgroup);               \
    const int at = row * sizes[3 * index + 2] + sizes[3 * index + 1] + output;  \
    if (corner < count) {                                                       \
      add(adapter, row, output, count, at, base, out);                          \
      return;                                                                   \
    }                                                                           \
    corner -= (count + THREADS - 1) / THREADS * THREADS;                        \
  }
LAYERS
