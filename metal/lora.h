// The second half of a LoRA adapter: its B times the reduced rows that lora_a.metal has left.
#pragma once

#include "common.h"

// mlx-lm keeps one layer's B as [RANK, outputs], and STACKED experts' as [experts, outputs, RANK].
template <int RANK, bool STACKED, typename Value, typename Reduced>
struct Lora {
  const device Value* b;
  Reduced reduced;
  float scale;

  // The adapter of the expert whose outputs start at `first`.
  METAL_FUNC Lora skip(size_t first) const thread { return {b + first * RANK, reduced, scale}; }

  // `base` plus the adapter's term for `output` of `count`. Both are rounded to Out, as in mlx-lm.
  template <typename Out>
  METAL_FUNC float added(float base, int row, int output, int count) const thread {
    float sum = 0.0f;
    for (int r = 0; r < RANK; r++) {
      const Value factor = b[STACKED ? output * RANK + r : r * count + output];
      sum = metal::fma(reduced[row * RANK + r], static_cast<float>(factor), sum);
    }
    return rounded<Out>(rounded<Out>(base) + rounded<Out>(scale * sum));
  }
};

template <int RANK, bool STACKED, typename Value, typename Reduced>
METAL_FUNC Lora<RANK, STACKED, Value, Reduced> lora(
    const device Value* b, Reduced reduced, float scale) {
  return {b, reduced, scale};
}

struct NoLora {
  METAL_FUNC NoLora skip(size_t) const thread { return {}; }

  template <typename Out>
  METAL_FUNC float added(float base, int, int, int) const thread { return rounded<Out>(base); }
};
