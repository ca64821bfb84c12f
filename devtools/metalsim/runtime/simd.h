// Simd operations: each lane leaves its arguments and parks; the scheduler then finishes them all.
#pragma once
#include "launch.h"

namespace sim {

constexpr u32 undefined_bits = ~0u;  // a NaN in every floating-point format

inline float as_float(u32 bits) { return __builtin_bit_cast(float, bits); }
inline u32 as_bits(float value) { return __builtin_bit_cast(u32, value); }

inline u32 combine(u32 a, u32 b, Number number, Combine how) {
  float x = as_float(a), y = as_float(b);
  bool less = number == Signed ? int(a) < int(b) : a < b;
  switch (how) {
    case Sum: return number == Float ? as_bits(x + y) : a + b;
    case Product: return number == Float ? as_bits(x * y) : a * b;
    case Max: return number == Float ? as_bits(__builtin_fmaxf(x, y)) : less ? b : a;
    case Min: return number == Float ? as_bits(__builtin_fminf(x, y)) : less ? a : b;
    case And: return a & b;
    case Or: return a | b;
    case Xor: return a ^ b;
    case Replace: return b;
  }
}

inline void finish_shuffle(Thread* lanes, u32 count) {
  for (u32 i = 0; i < count; i++) {
    u32 source = lanes[i].arguments[1];
    bool present = source < count && lanes[source].state != Done;
    lanes[i].result = present ? lanes[source].arguments[0] : undefined_bits;
  }
}

inline void finish_reduce(Thread* lanes, u32 count, const Thread& first) {
  auto number = Number(first.arguments[1]);
  auto how = Combine(first.arguments[2]);
  auto scan = Scan(first.arguments[3]);
  u32 total = how != Product ? 0 : number == Float ? as_bits(1) : 1;
  for (Thread* lane = lanes; lane < lanes + count; lane++) {
    if (lane->state == Done) continue;
    u32 before = total, bits = lane->arguments[0];
    total = lane == &first ? bits : combine(total, bits, number, how);
    lane->result = scan == Exclusive ? before : total;
  }
  if (scan == Whole)
    for (u32 i = 0; i < count; i++) lanes[i].result = total;
}

// Value `n` of the operand that starts at `slot`, of which `cut` low bits were left out.
inline void read_factor(float& value, const Thread& lane, u32 slot, u32 n, u32 cut) {
  value = as_float(lane.tensor[slot + n] << cut);
}
inline void read_factor(int& value, const Thread& lane, u32 slot, u32 n, u32) {
  value = static_cast<signed char>(lane.tensor[slot + n / 4] >> n % 4 * 8);
}

// Integer sums wrap around, as the hardware's do.
template <class T, class Sum>
void multiply_tensors(Thread* lanes) {
  const u32 transposes_right = lanes->arguments[0], *cuts = lanes->arguments + 1;
  T a[16][16], b[16][32];
  Sum c[16][32];
  for (u32 i = 0; i < simd_width; i++)
    for (u32 n = 0; n < 16; n++) {
      u32 row = tensor_row(i, n), column = tensor_column(i, n), first = n / 8 * 16;
      if (n < 8) read_factor(a[row][column], lanes[i], LeftSlot, n, cuts[0]);
      T& right = transposes_right ? b[column][first + row] : b[row][first + column];
      read_factor(right, lanes[i], RightSlot, n, cuts[1]);
      c[row][first + column] = __builtin_bit_cast(Sum, lanes[i].tensor[SumSlot + n]);
    }
  for (u32 row = 0; row < 16; row++)
    for (u32 k = 0; k < 16; k++)
      for (u32 column = 0; column < 32; column++) c[row][column] += a[row][k] * b[k][column];
  for (u32 i = 0; i < simd_width; i++)
    for (u32 n = 0; n < 16; n++) {
      const Sum sum = c[tensor_row(i, n)][n / 8 * 16 + tensor_column(i, n)];
      lanes[i].tensor[SumSlot + n] = __builtin_bit_cast(u32, sum);
    }
}

inline void finish_tensor_multiply(Thread* lanes) {
  const bool int8 = lanes->arguments[3];
  (int8 ? multiply_tensors<int, u32> : multiply_tensors<float, float>)(lanes);
  launch->matrix_flops += 2 * 16 * 32 * 16;
}

inline void finish_multiply(Thread* lanes) {
  launch->matrix_flops += 2 * 8 * 8 * 8;
  float a[8][8], b[8][8], c[8][8];
  for (u32 i = 0; i < simd_width; i++)
    for (u32 j = 0; j < 2; j++) {
      u32 row = matrix_row(i), column = matrix_column(i) + j;
      a[row][column] = as_float(lanes[i].arguments[j]);
      b[row][column] = as_float(lanes[i].arguments[2 + j]);
      c[row][column] = as_float(lanes[i].arguments[4 + j]);
    }
  for (u32 row = 0; row < 8; row++)
    for (u32 k = 0; k < 8; k++)
      for (u32 column = 0; column < 8; column++) c[row][column] += a[row][k] * b[k][column];
  for (u32 i = 0; i < simd_width; i++)
    __builtin_memcpy(&lanes[i].result, &c[matrix_row(i)][matrix_column(i)], sizeof(u64));
}

template <class... Arguments>
u64 park_with(State state, int line, Arguments... arguments) {
  u32* slot = running->arguments;
  ((*slot++ = arguments), ...);
  return park(state, line);
}

extern "C" {

u32 sim_lane() { return running->place.index % simd_width; }

u32 sim_shuffle(u32 bits, u32 source, int line) { return park_with(AtShuffle, line, bits, source); }

u32 sim_reduce(u32 bits, Number number, Combine how, Scan scan, int line) {
  return park_with(AtReduce, line, bits, number, how, scan);
}

u64 sim_multiply_accumulate(float a0, float a1, float b0, float b1, float c0, float c1, int line) {
  return park_with(AtMultiply, line, as_bits(a0), as_bits(a1), as_bits(b0), as_bits(b1),
                   as_bits(c0), as_bits(c1));
}

void sim_tensor_put(u32 slot, u32 bits) { running->tensor[slot] = bits; }
u32 sim_tensor_get(u32 slot) { return running->tensor[slot]; }

void sim_tensor_multiply(bool transposes_right, u32 left_cut, u32 right_cut, int line) {
  park_with(AtTensorMultiply, line, transposes_right, left_cut, right_cut, false);
}

void sim_tensor_multiply_int8(bool transposes_right, int line) {
  park_with(AtTensorMultiply, line, transposes_right, 0, 0, true);
}

void sim_simdgroup_barrier(int fences, int line) { park_with(AtSimdBarrier, line, fences); }
void sim_threadgroup_barrier(int fences, int line) { park_with(AtBarrier, line, fences); }
}

}  // namespace sim
