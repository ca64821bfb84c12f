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
const float scale = round_to_int8<32, SHARERS>(values);

float sum = 0.0f;
uint bytes[8] = {};
UNROLL for (int i = 0; i < 32; i++) {
  sum += values[i];
  bytes[Reader::slot(i) / 4] |= (uint(int(values[i])) & 0xFFu) << (Reader::slot(i) % 4 * 8);
}
UNROLL for (int apart = 1; apart < SHARERS; apart *= 2) sum += simd_shuffle_xor(sum, ushort(apart));
if (block >= size_t(count)) return;

UNROLL for (int w = 0; w < 8; w++) ((device uint*)codes)[block * 8 + w] = bytes[w];
if (block % SHARERS != 0) return;
device float* kept = scales + block / SHARERS * (1 + Reader::BIASED);
kept[0] = scale;
if (Reader::BIASED) kept[1] = sum * scale;
