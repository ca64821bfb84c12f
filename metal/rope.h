// Rotary position embedding. The last 2 x PAIRS of WIDTH channels turn, in adjacent pairs.
// `turns` points at one position's cosines and sines, and `at` is the first channel's number.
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

template <int WIDTH, int PAIRS, bool INVERSE = false, typename Turns>
METAL_FUNC float2 turned(float2 pair, int at, Turns turns) {
  const int n = at - (WIDTH - 2 * PAIRS);
  if (n < 0) return pair;
  const float cosine = turns[n], sine = INVERSE ? -turns[n + 1] : turns[n + 1];
  return float2(
      metal::fma(pair.x, cosine, -pair.y * sine), metal::fma(pair.y, cosine, pair.x * sine));
}

// One channel of `row`, turned.
template <int WIDTH, int PAIRS, typename Value, typename Turns>
METAL_FUNC float turned_channel(const device Value* row, int channel, Turns turns) {
  const float2 pair = turned<WIDTH, PAIRS>(load_pair(row + (channel & ~1)), channel & ~1, turns);
  return channel % 2 == 0 ? pair.x : pair.y;
}
