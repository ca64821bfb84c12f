// What one lane hands the runtime for a 16x32x16 matmul2d. Both sides include this file.
#pragma once

namespace sim {

struct TensorLane {
  float left[8], right[16], sums[16];
  bool transposes_right;
};

extern "C" void sim_tensor_multiply(TensorLane*, int line);

// Each 16x16 part of an operand gives a lane 8 values: 4 neighbours in each of two rows 8 apart.
constexpr unsigned tensor_row(unsigned lane, unsigned n) { return matrix_row(lane) + n / 4 % 2 * 8; }
constexpr unsigned tensor_column(unsigned lane, unsigned n) { return 2 * matrix_column(lane) + n % 4; }

}  // namespace sim
