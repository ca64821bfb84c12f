// Joins the spans of attend.metal into one softmax. A span without keys adds exactly nothing.
//
// A threadgroup owns one head of one query, and a thread one pair of its channels.
#include "rope.h"

constant constexpr int PITCH = VALUE_WIDTH + 2;  // a span's sums, then its maximum and total

// KERNEL
const size_t head = threadgroup_position_in_grid.x;
const int at = 2 * int(thread_index_in_threadgroup), count = spans_shape[3];
const device float* first = spans + head * count * PITCH;

float top = -FLT_MAX;
for (int s = 0; s < count; s++) top = metal::max(top, first[s * PITCH + VALUE_WIDTH]);
float2 mixed = float2(0.0f);
float total = 0.0f;
for (int s = 0; s < count; s++) {
  const float2 softmax = load_pair(first + s * PITCH + VALUE_WIDTH);
  const float weight = metal::fast::exp(softmax.x - top);
  mixed = metal::fma(float2(weight), load_pair(first + s * PITCH + at), mixed);
  total = metal::fma(weight, softmax.y, total);
}
store_pair<Out>(out + head * VALUE_WIDTH + at, mixed * (total == 0.0f ? 0.0f : 1.0f / total));
