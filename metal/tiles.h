// Matrix products of 16x16 tiles that lie in the registers of a simdgroup, 8 values to a lane.
//
// There are two back ends, and the macro TENSOR_UNITS chooses: 8x8 simdgroup matrices, which every
// Mac has, or Metal 4's matmul2d. They deal a tile's rows to the lanes differently, so a kernel
// asks `row` and `column` where a value belongs, and then serves both.
//
// Factors are half, bfloat or float, and sums are float. Tensor units cut a float factor to 10
// bits, so launchers offer them for the 16-bit types only. All 32 lanes must call a product.
// Tensor units also multiply int8 factors into int sums, at twice the rate and in the same layout.
//
// M1 and M2 emulate bfloat. With the macro FLOAT_FACTORS, tiles keep their type and each 8x8 block
// is widened to float for its product, which changes no value.
#pragma once

#include "common.h"
#if TENSOR_UNITS
#include <MetalPerformancePrimitives/MetalPerformancePrimitives.h>
#endif

constant constexpr int TILE = 16;

// A lane's two rows, for i = 0 and 1.
METAL_FUNC int tile_row(int lane, int i) {
  const int n = ((lane >> 2) & 4) | ((lane >> 1) & 3);
#if TENSOR_UNITS
  return n + 8 * i;
#else
  return 2 * (n & 6) + (n & 1) + 2 * i;  // as the 8x8 blocks split the columns
#endif
}

// The first of a lane's four consecutive columns.
METAL_FUNC int tile_column(int lane) { return (lane & 8) | ((lane & 1) << 2); }

#define EACH_OF_TILE(i, j) UNROLL for (int i = 0; i < 2; i++) UNROLL for (int j = 0; j < 4; j++)

// In a Tile, `at[i][j]` is row tile_row(lane, i) and column tile_column(lane) + j. `= {}` clears.
template <typename T, bool FLIPPED = false>
struct Tile {
  T at[2][4];

  static METAL_FUNC int row(int lane, int i, int j) {
    return FLIPPED ? j / 2 * 8 + tile_column(lane) / 2 + j % 2 : tile_row(lane, i);
  }
  static METAL_FUNC int column(int lane, int i, int j) {
    return FLIPPED ? tile_row(lane, i) : tile_column(lane) + j;
  }
};

// The left factor and the sums of `multiply_add_transposed`. Simdgroup matrices cannot transpose
// a factor, so there these two are held transposed instead. Use only `row` and `column` on them.
template <typename T>
using DotTile = Tile<T, !TENSOR_UNITS>;

// A product sums over its inner index in any order. So a lane may read 16 consecutive channels of
// each of its two rows, from 4 x tile_column(lane) on, and give four to each of four tiles. Of
// those 64 channels, this is the one that tile `t` then has in `column`.
METAL_FUNC int run_channel(int t, int column) { return 4 * (column & 12) + 4 * t + (column & 3); }

// Of the 32 columns of two tiles, the one whose sum `sum_over_rows` gives this lane.
METAL_FUNC int summed_column(int lane) {
  return (lane & 2) << 3 | tile_column(lane) | (lane & 4) >> 1 | lane >> 4;
}

// Two lanes that are `apart` add two values: the earlier one gets both `low`, the later both `high`.
METAL_FUNC float traded(float low, float high, int lane, ushort apart) {
  const bool later = (lane & apart) != 0;
  return (later ? high : low) + simd_shuffle_xor(later ? low : high, apart);
}

// Adds values for a lane's 8 columns in two tiles over the 8 lanes that share those columns.
METAL_FUNC float sum_over_rows(float4 first, float4 second, int lane) {
  float4 sums;
  UNROLL for (int j = 0; j < 4; j++) sums[j] = traded(first[j], second[j], lane, 2);
  return traded(traded(sums.x, sums.z, lane, 4), traded(sums.y, sums.w, lane, 4), lane, 16);
}

#if TENSOR_UNITS

// 16x16 times 16x32, on operands in registers: the one shape whose layout MLX's kernels confirm.
template <bool TRANSPOSED, typename Sum, typename T>
METAL_FUNC void tensor_product(thread Tile<Sum>* sums, Tile<T> left, const thread Tile<T>* right) {
  using Descriptor = mpp::tensor_ops::matmul2d_descriptor;
  constexpr auto shape = Descriptor(
      TILE, 2 * TILE, TILE, false, TRANSPOSED, true, Descriptor::mode::multiply_accumulate);
  mpp::tensor_ops::matmul2d<shape, metal::execution_simdgroup> product;
  auto a = product.template get_left_input_cooperative_tensor<T, T, Sum>();
  auto b = product.template get_right_input_cooperative_tensor<T, T, Sum>();
  auto c = product.template get_destination_cooperative_tensor<
      metal::remove_addrspace_t<decltype(a)>, metal::remove_addrspace_t<decltype(b)>, Sum>();
  UNROLL for (short n = 0; n < 16; n++) {
    if (n < 8) a[n] = left.at[n / 4][n % 4];
    b[n] = right[n / 8].at[n / 4 % 2][n % 4];
    c[n] = sums[n / 8].at[n / 4 % 2][n % 4];
  }
  product.run(a, b, c);
  UNROLL for (short n = 0; n < 16; n++) sums[n / 8].at[n / 4 % 2][n % 4] = c[n];
}

// The tile in which a lane's two rows are the bytes of two words.
METAL_FUNC Tile<int8_t> int8_tile(uint upper, uint lower) {
  Tile<int8_t> tile;
  EACH_OF_TILE(i, j) tile.at[i][j] = as_type<char4>(i == 0 ? upper : lower)[j];
  return tile;
}

// sums[n] += left x transpose(right[n]), for n = 0 and 1, exactly.
METAL_FUNC void multiply_add_transposed(
    thread Tile<int>* sums, Tile<int8_t> left, const thread Tile<int8_t>* right) {
  tensor_product<true>(sums, left, right);
}

// From a value for each of a lane's two rows of a right factor, those for its columns of the sums.
METAL_FUNC float4 rows_to_columns(float upper, float lower, int lane) {
  const float offered = (lane & 8) != 0 ? lower : upper;
  float4 values;
  UNROLL for (int j = 0; j < 4; j++) {
    values[j] = simd_shuffle(offered, ushort((lane & 1) << 4 | (lane & 8) | j << 1));
  }
  return values;
}

#else

#if FLOAT_FACTORS
#define BLOCK_TYPE(T) float
#else
#define BLOCK_TYPE(T) T
#endif

// One of a tile's four 8x8 blocks. Metal types a lane's elements as the whole matrix, hence casts.
template <typename T, bool FLIPPED, typename U = BLOCK_TYPE(T)>
METAL_FUNC simdgroup_matrix<U, 8, 8> block_of(Tile<T, FLIPPED> tile, int i, int j) {
  simdgroup_matrix<U, 8, 8> block;
  reinterpret_cast<thread vec<U, 2>&>(block.thread_elements()) =
      vec<U, 2>(U(tile.at[i][2 * j]), U(tile.at[i][2 * j + 1]));
  return block;
}

// sum += a x b, on the tiles as the lanes hold them, for one of the two columns of blocks.
template <typename Sum, typename A, typename B>
METAL_FUNC void block_product(thread Sum& sum, A a, B b, int j) {
  UNROLL for (int i = 0; i < 2; i++) {
    simdgroup_float8x8 block = block_of(sum, i, j);
    simdgroup_multiply_accumulate(block, block_of(a, i, 0), block_of(b, 0, j), block);
    simdgroup_multiply_accumulate(block, block_of(a, i, 1), block_of(b, 1, j), block);
    const float2 pair = reinterpret_cast<thread float2&>(block.thread_elements());
    sum.at[i][2 * j] = pair.x;
    sum.at[i][2 * j + 1] = pair.y;
  }
}

#endif

// sums[n] += left x right[n], for n = 0 and 1.
template <typename T>
METAL_FUNC void multiply_add(thread Tile<float>* sums, Tile<T> left, const thread Tile<T>* right) {
#if TENSOR_UNITS
  tensor_product<false>(sums, left, right);
#else
  UNROLL for (int n = 0; n < 4; n++) block_product(sums[n / 2], left, right[n / 2], n % 2);
#endif
}

// sums[n] += left x transpose(right[n]), for n = 0 and 1: each row of `left` dot each of `right`.
// Only the first `rows` rows of the sums are sure to be right. With 8 or fewer it may do less.
template <typename T>
METAL_FUNC void multiply_add_transposed(
    thread DotTile<float>* sums, DotTile<T> left, const thread Tile<T>* right, int rows = TILE) {
#if TENSOR_UNITS
  tensor_product<true>(sums, left, right);
#else
  UNROLL for (int j = 0; j < 2; j++) {
    if (j > 0 && rows <= 8) break;
    UNROLL for (int n = 0; n < 2; n++) block_product(sums[n], right[n], left, j);
  }
#endif
}
