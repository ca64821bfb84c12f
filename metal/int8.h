// Rounds inputs for int8 products, as `round_to_int8` in ops/runtime/int8.py does.
#pragma once

#include "common.h"

// For a group that the simdgroup holds, HELD values to a lane: replaces each value by its code, and
// returns the group's scale. If a value is not finite, neither is the scale.
template <int HELD>
METAL_FUNC float round_to_int8(thread float* values) {
  uint bits = as_type<uint>(1e-30f);  // compared as integers, so that NaN is the largest
  UNROLL for (int i = 0; i < HELD; i++) bits = metal::max(bits, as_type<uint>(metal::abs(values[i])));
  const float largest = as_type<float>(simd_max(bits)), gain = 127.0f / largest;
  UNROLL for (int i = 0; i < HELD; i++) values[i] = metal::fmax(metal::rint(values[i] * gain), -127.0f);
  return largest / 127.0f;
}

// Stores the group from value `start` on, of which `values` are every 32nd from the lane's own.
// Each 32 codes are stored in the order in which Reader gives the weights that they will meet.
template <int HELD, typename Reader>
METAL_FUNC void store_rounded(
    thread float* values, size_t start, int lane, device int8_t* codes, device float* scales) {
  const float scale = round_to_int8<HELD>(values);
  if (lane == 0) scales[start / (HELD * LANES)] = scale;
  device int8_t* own = codes + start + Reader::slot(lane);
  UNROLL for (int i = 0; i < HELD; i++) own[i * LANES] = static_cast<int8_t>(values[i]);
}
