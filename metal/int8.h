// Rounds inputs for int8 products, as `round_to_int8` in ops/runtime/int8.py does.
#pragma once

#include "common.h"

// For a group that several lanes hold, HELD values each: replaces each value by its code, and
// returns the group's scale. If a value is not finite, neither is the scale. The numbers of those
// lanes differ in the bits of ACROSS.
template <int HELD, int ACROSS>
METAL_FUNC float round_to_int8(thread float* values) {
  uint bits = as_type<uint>(1e-30f);  // compared as integers, so that NaN is the largest
  UNROLL for (int i = 0; i < HELD; i++) bits = metal::max(bits, as_type<uint>(metal::abs(values[i])));
  UNROLL for (int apart = 1; apart < LANES; apart *= 2) {
    if ((ACROSS & apart) != 0) bits = metal::max(bits, simd_shuffle_xor(bits, ushort(apart)));
  }
  const float largest = as_type<float>(bits), gain = 127.0f / largest;
  UNROLL for (int i = 0; i < HELD; i++) values[i] = metal::fmax(metal::rint(values[i] * gain), -127.0f);
  return largest / 127.0f;
}

// Rounds a lane's HELD consecutive values, and stores them from `at` on in the `Int8Rows` for
// weights that Reader reads, whose `slot` must keep them together. All lanes must call it, but only
// those that are `inside` store.
template <typename Reader, int GROUP, int HELD, int ACROSS>
METAL_FUNC void store_int8(thread float* values, size_t at, bool inside, device int8_t* codes, device float* scales) {
  const float scale = round_to_int8<HELD, ACROSS>(values);
  float sum = 0.0f;
  uint bytes[HELD / 4] = {};
  UNROLL for (int i = 0; i < HELD; i++) {
    sum += values[i];
    bytes[Reader::slot(i) / 4] |= (uint(int(values[i])) & 0xFFu) << (Reader::slot(i) % 4 * 8);
  }
  UNROLL for (int apart = 1; apart < LANES; apart *= 2) {
    if ((ACROSS & apart) != 0) sum += simd_shuffle_xor(sum, ushort(apart));
  }
  if (!inside) return;

  UNROLL for (int w = 0; w < HELD / 4; w++) ((device uint*)(codes + at))[w] = bytes[w];
  if (at % GROUP != 0) return;
  device float* kept = scales + at / GROUP * (1 + Reader::BIASED);
  kept[0] = scale;
  if (Reader::BIASED) kept[1] = sum * scale;
}
