// After a sorted matmul: fetches each token's rows, weights them and adds the shared expert.
// A thread owns 4 channels of one token.
#include "common.h"

// KERNEL
const uint channel = thread_position_in_grid.x * 4, token = thread_position_in_grid.y;
if (channel >= uint(DIMS)) return;

float totals[4] = {0.0f, 0.0f, 0.0f, 0.0f};
for (int slot = 0; slot < TOP_K; slot++) {
  const int place = places[token * TOP_K + slot];
  if (place < 0) continue;
  const float weight = weights[token * TOP_K + slot];
  const device T* row = outputs + size_t(place) * DIMS + channel;
  UNROLL for (int i = 0; i < 4; i++) totals[i] += weight * static_cast<float>(row[i]);
}
const size_t at = size_t(token) * DIMS + channel;
UNROLL for (int i = 0; i < 4; i++) {
#if SHARED
  totals[i] += static_cast<float>(shared[at + i]);
#endif
  out[at + i] = static_cast<T>(totals[i]);
}
