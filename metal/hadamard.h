// The Hadamard transform, which spreads an outlier over all the channels of its group.
#pragma once

#include "common.h"

// In place, and not yet normalised, for a group that a simdgroup holds: `values[i]` is channel
// i x LANES + lane. The butterflies go between lanes, and then within each.
template <int HELD>
METAL_FUNC void hadamard(thread float* values, uint lane) {
  UNROLL for (int apart = 1; apart < LANES; apart *= 2) {
    const float sign = (lane & apart) != 0 ? -1.0f : 1.0f;
    UNROLL for (int i = 0; i < HELD; i++) {
      values[i] = metal::fma(values[i], sign, simd_shuffle_xor(values[i], ushort(apart)));
    }
  }
  UNROLL for (int apart = 1; apart < HELD; apart *= 2) {
    UNROLL for (int i = 0; i < HELD; i++) {
      if ((i & apart) != 0) continue;
      const float first = values[i], second = values[i | apart];
      values[i] = first + second;
      values[i | apart] = first - second;
    }
  }
}
