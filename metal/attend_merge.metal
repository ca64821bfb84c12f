// Joins the spans of attend_decode.metal, each weighted by its softmax's total.
//
// A threadgroup owns one head of one query, and a thread one channel at a time. If only the first
// span has keys, its weight is exactly 1, and the result is that of a launch without spans.
#include "common.h"

// KERNEL
const size_t head = threadgroup_position_in_grid.x;
const int spans = parts_shape[3];
const device float* first = parts + head * spans * (VALUE_WIDTH + 1);

float top = -FLT_MAX;
for (int s = 0; s < spans; s++) top = metal::max(top, first[s * (VALUE_WIDTH + 1) + VALUE_WIDTH]);
for (int at = thread_index_in_threadgroup; at < VALUE_WIDTH; at += THREADS) {
  float mixed = 0.0f, total = 0.0f;
  for (int s = 0; s < spans; s++) {
    const device float* part = first + s * (VALUE_WIDTH + 1);
    const float weight = metal::precise::exp(part[VALUE_WIDTH] - top);
    mixed = metal::fma(weight, part[at], mixed);
    total += weight;
  }
  out[head * VALUE_WIDTH + at] = static_cast<Out>(total == 0.0f ? 0.0f : mixed / total);
}
