// Rotary position embedding. The last 2 x PAIRS of WIDTH channels rotate, in adjacent pairs.
// `cos_sin` points at one position's cosines and sines, and `at` is the first channel's number.
#pragma once

#include "common.h"

template <typename Pointer>
METAL_FUNC float2 load_pair(Pointer from) {
  return float2(static_cast<float>(from[0]), static_cast<float>(from[1]));
}

template <typename Value>
METAL_FUNC void store_pair(device Value* to, float2 pair) {
  to[0] = static_cast<Value>(pair.x);
  to[1] = static_cast<Value>(pair.y);
}

template <int WIDTH, int PAIRS, bool INVERSE = false, typename Floats>
METAL_FUNC float2 rotated_pair(float2 pair, int at, Floats cos_sin) {
  const int n = at - (WIDTH - 2 * PAIRS);
  if (n < 0) return pair;
  const float cosine = cos_sin[n], sine = INVERSE ? -cos_sin[n + 1] : cos_sin[n + 1];
  return float2(
      metal::fma(pair.x, cosine, -pair.y * sine), metal::fma(pair.y, cosine, pair.x * sine));
}

// One channel of `row`, rotated_pair.
template <int WIDTH, int PAIRS, typename Value, typename Floats>
METAL_FUNC float rotated_channel(const device Value* row, int channel, Floats cos_sin) {
  const int at = channel & ~1;
  const float2 pair = rotated_pair<WIDTH, PAIRS>(load_pair(row + at), at, cos_sin);
  return channel % 2 == 0 ? pair.x : pair.y;
}
