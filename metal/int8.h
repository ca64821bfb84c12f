// Rounds inputs for int8 products, as `round_to_int8` in ops/runtime/int8.py does.
#pragma once

#include "common.h"

// For a group that SHARERS neighbouring lanes hold, HELD values each: replaces each value by its
// code, and returns the group's scale. If a value is not finite, neither is the scale.
template <int HELD, int SHARERS>
METAL_FUNC float round_to_int8(thread float* values) {
  uint bits = as_type<uint>(1e-30f);  // compared as integers, so that NaN is the largest
  UNROLL for (int i = 0; i < HELD; i++) bits = metal::max(bits, as_type<uint>(metal::abs(values[i])));
  UNROLL for (int apart = 1; apart < SHARERS; apart *= 2) {
    bits = metal::max(bits, simd_shuffle_xor(bits, ushort(apart)));
  }
  const float largest = as_type<float>(bits), gain = 127.0f / largest;
  UNROLL for (int i = 0; i < HELD; i++) values[i] = metal::fmax(metal::rint(values[i] * gain), -127.0f);
  return largest / 127.0f;
}
