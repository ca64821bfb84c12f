// 8x8 matrices on a simdgroup. A lane holds two neighbours in one row, as a float2.
//
// A product sums over its inner index in any order. The kernels use that to give each lane a run
// of consecutive channels, so that tiles come straight from memory into registers.
#pragma once

#include "common.h"

METAL_FUNC int tile_row(int lane) { return ((lane >> 2) & 4) | ((lane >> 1) & 3); }
METAL_FUNC int tile_column(int lane) { return ((lane >> 1) & 4) | ((lane << 1) & 2); }

// a x b + c. Metal types a lane's elements as the whole matrix, so they are cast, as MLX does.
METAL_FUNC float2 multiply_add(float2 a, float2 b, float2 c) {
  simdgroup_float8x8 left, right, addend, sum;
  reinterpret_cast<thread float2&>(left.thread_elements()) = a;
  reinterpret_cast<thread float2&>(right.thread_elements()) = b;
  reinterpret_cast<thread float2&>(addend.thread_elements()) = c;
  simdgroup_multiply_accumulate(sum, left, right, addend);
  return reinterpret_cast<thread float2&>(sum.thread_elements());
}

METAL_FUNC float max_of_row(float2 pair) {
  float top = metal::max(pair.x, pair.y);
  top = metal::max(top, simd_shuffle_xor(top, ushort(1)));
  return metal::max(top, simd_shuffle_xor(top, ushort(8)));
}

METAL_FUNC float sum_of_row(float2 pair) {
  float sum = pair.x + pair.y;
  sum += simd_shuffle_xor(sum, ushort(1));
  return sum + simd_shuffle_xor(sum, ushort(8));
}

METAL_FUNC float2 sums_of_columns(float2 pair) {
  pair += simd_shuffle_xor(pair, ushort(2));
  pair += simd_shuffle_xor(pair, ushort(4));
  return pair + simd_shuffle_xor(pair, ushort(16));
}
