// Rounds rows to int8, as the `Int8Rows` for weights that Reader reads.
//
// A thread owns one of the `count` blocks of 32 values, and SHARERS threads share a group.
#include "int8.h"
#include "weights.h"

constant constexpr int SHARERS = GROUP / 32;

// KERNEL
const size_t block = thread_position_in_grid.x;
const device T* own = x + metal::min(block, size_t(count - 1)) * 32;
float values[32];
UNROLL for (int i = 0; i < 32; i++) values[i] = float(own[i]);
store_int8<Reader, GROUP, 32, SHARERS - 1>(values, block * 32, block < size_t(count), codes, scales);
