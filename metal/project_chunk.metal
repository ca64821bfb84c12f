// Several linear layers on the rows of a short chunk. Float32 results need no copy of a weight.
//
// A threadgroup owns 32 outputs of one layer (y) for ROWS rows (x). These layers are narrow, so to
// fill the GPU its SIMDGROUPS split the channels, and add their sums up in threadgroup memory.
// `sizes` and LAYERS are as in project.metal.
#include "gemm.h"

constant constexpr int OWNED = 2 * TILE;

template <typename Reader, typename Out>
METAL_FUNC void apply(
    Reader matrix, int first, int count, const device T* x, int rows, int lane, int simdgroup,
    threadgroup float* parts, device Out* out, int stride) {
  DotTile<float> sums[2 * ROWS / TILE];
  gemm<WIDTH, ROWS, Factor>(
      weight_rows<WIDTH>(matrix, first, count, lane),
      weight_rows<WIDTH>(matrix, first + TILE, count, lane),
      x, Consecutive<WIDTH>{}, rows, lane, sums, simdgroup, SIMDGROUPS);
  store_sums<ROWS, float>(sums, rows, lane, parts + simdgroup * ROWS * OWNED, OWNED);
  threadgroup_barrier(mem_flags::mem_threadgroup);
  if (first + lane >= count) return;
  for (int row = simdgroup; row < rows; row += SIMDGROUPS) {
    float total = 0.0f;
    UNROLL for (int s = 0; s < SIMDGROUPS; s++) total += parts[(s * ROWS + row) * OWNED + lane];
    out[row * stride + first + lane] = static_cast<Out>(total);
  }
}

// KERNEL
threadgroup float parts[SIMDGROUPS * ROWS * OWNED];
const int lane = thread_index_in_simdgroup, simdgroup = simdgroup_index_in_threadgroup;
const int top = threadgroup_position_in_grid.x * ROWS;
const int rows = metal::min(int(ROWS), tokens - top);
int first = threadgroup_position_in_grid.y * OWNED;

#define LAYER(index, matrix, out)                                                          \
  {                                                                                        \
    const int count = sizes[3 * index], stride = sizes[3 * index + 2];                     \
    if (first < count) {                                                                   \
      apply(matrix, first, count, x + top * WIDTH, rows, lane, simdgroup, parts,           \
            out + top * stride + sizes[3 * index + 1], stride);                            \
      return;                                                                              \
    }                                                                                      \
    first -= (count + OWNED - 1) / OWNED * OWNED;                                          \
  }
LAYERS
