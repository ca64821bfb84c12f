// How one lane hands the runtime its share of a 16x32x16 matmul2d. Both sides include this file.
//
// Values cross one word to a call, so a kernel's code has no loads and stores that Metal's lacks.
#pragma once

namespace sim {

// Where each operand's words begin. A word holds one value, or four of int8.
enum TensorSlot { LeftSlot = 0, RightSlot = 8, SumSlot = 24, TensorSlots = 40 };

extern "C" {
void sim_tensor_put(unsigned slot, unsigned bits);
unsigned sim_tensor_get(unsigned slot);
// Each factor is a float's bits, less so many of the lowest.
void sim_tensor_multiply(bool transposes_right, unsigned left_cut, unsigned right_cut, int line);
void sim_tensor_multiply_int8(bool transposes_right, int line);
}

// Each 16x16 part of an operand gives a lane 8 values: 4 neighbours in each of two rows 8 apart.
constexpr unsigned tensor_row(unsigned lane, unsigned n) { return matrix_row(lane) + n / 4 % 2 * 8; }
constexpr unsigned tensor_column(unsigned lane, unsigned n) { return 2 * matrix_column(lane) + n % 4; }

}  // namespace sim
