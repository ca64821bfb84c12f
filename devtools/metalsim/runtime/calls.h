// What a compiled kernel may ask of the runtime. Both sides include this file.
#pragma once

namespace sim {

enum Number { Float, Signed, Unsigned };
enum Combine { Sum, Product, Max, Min, And, Or, Xor, Replace };
enum Scan { Whole, Inclusive, Exclusive };
enum Fence { FenceDevice = 1, FenceThreadgroup = 2 };

// Where the running thread is. Each triple is x, y, z.
struct Place {
  unsigned in_grid[3], in_group[3], group[3];
  unsigned grid_size[3], group_size[3], full_group_size[3], group_count[3];
  unsigned index, simdgroups, full_simdgroups;
};

// Values cross as their 32 bits. `line` tells one simd operation or barrier from another.
extern "C" {
void* sim_threadgroup_variable(int slot, unsigned long bytes);
void sim_threadgroup_barrier(int fences, int line);
void sim_simdgroup_barrier(int fences, int line);
unsigned sim_lane();
unsigned sim_shuffle(unsigned bits, unsigned source, int line);
unsigned sim_reduce(unsigned bits, Number, Combine, Scan, int line);
unsigned long sim_multiply_accumulate(
    float a0, float a1, float b0, float b1, float c0, float c1, int line);
unsigned sim_atomic_update(void* address, unsigned bits, Number, Combine);
}

// Each lane holds two neighbours in one row of an 8x8 matrix, as MLX's own kernels assume.
constexpr unsigned matrix_row(unsigned lane) { return (lane / 4 & 4) + lane / 2 % 4; }
constexpr unsigned matrix_column(unsigned lane) { return (lane / 4 & 2) * 2 + lane % 2 * 2; }

}  // namespace sim
