// Clamped SwiGLU in one pass, for the rows that MLX's matmul projects. A thread owns 4 values.
#include "swiglu.h"

// KERNEL
const size_t first = size_t(thread_position_in_grid.x) * 4;
if (first >= size_t(count)) return;
UNROLL for (int i = 0; i < 4; i++) {
  out[first + i] = static_cast<T>(
      clamped_swiglu(static_cast<float>(gate[first + i]), static_cast<float>(up[first + i]), LIMIT));
}
