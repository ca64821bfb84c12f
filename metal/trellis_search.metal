// Viterbi's search for the trellis symbols nearest to a run of weights. A thread owns one run.
//
// A branch is a symbol's path bit and the three before it, the newest lowest. It leaves the state
// in its high three bits, and enters the one in its low three.
#include "common.h"

constant constexpr int STATES = 8;
constant constexpr int MAGNITUDES = 1 << BITS;

METAL_FUNC int subset_of(int branch) {
  return ((branch ^ branch >> 1 ^ branch >> 3) & 1) << 1 | (branch >> 2 & 1);
}

METAL_FUNC float magnitude(int index) {
  const int steps = MAGNITUDES / 4, exponent = index / steps;
  const float fraction = (float(index % steps) + 0.5f) / float(steps);
  return exponent == 0 ? fraction : (1.0f + fraction) * float(1 << exponent) * 0.5f;
}

// Level j, counted from the most negative.
METAL_FUNC float level_at(int j) {
  return j < MAGNITUDES ? -magnitude(MAGNITUDES - 1 - j) : magnitude(j - MAGNITUDES);
}

METAL_FUNC float nearest_level(float x, int subset) {
  float best = level_at(subset);
  UNROLL for (int n = 1; n < MAGNITUDES / 2; n++) {
    const float below = level_at(subset + 4 * n - 4), above = level_at(subset + 4 * n);
    best = x > (below + above) * 0.5f ? above : best;
  }
  return best;
}

// KERNEL
if (thread_position_in_grid.x >= uint(rows)) return;
const uint matrix = thread_position_in_grid.y;
const size_t first = (size_t(matrix) * rows + thread_position_in_grid.x) * RUN;

float cost[STATES];
UNROLL for (int s = 0; s < STATES; s++) cost[s] = s == 0 ? 0.0f : INFINITY;
uchar choices[RUN];  // bit s says which of its two branches state s was entered by
for (int t = 0; t < RUN; t++) {
  const float x = targets[first + t], weight = importance[matrix * RUN + t];
  float errors[4], next[STATES];
  UNROLL for (int subset = 0; subset < 4; subset++) {
    const float miss = nearest_level(x, subset) - x;
    errors[subset] = miss * miss * weight;
  }
  uint choice = 0;
  UNROLL for (int s = 0; s < STATES; s++) {
    const float zero = cost[s / 2] + errors[subset_of(s)];
    const float one = cost[(s + STATES) / 2] + errors[subset_of(s + STATES)];
    next[s] = one < zero ? one : zero;
    choice |= one < zero ? 1u << s : 0u;
  }
  UNROLL for (int s = 0; s < STATES; s++) cost[s] = next[s];
  choices[t] = uchar(choice);
}

int state = 0;
float least = cost[0];
UNROLL for (int s = 1; s < STATES; s++) {
  state = cost[s] < least ? s : state;
  least = metal::min(cost[s], least);
}
for (int t = RUN - 1; t >= 0; t--) {
  const int branch = state | (choices[t] >> state & 1) << 3, subset = subset_of(branch);
  const float x = targets[first + t];
  float best = nearest_level(x, 0);
  UNROLL for (int other = 1; other < 4; other++) {
    best = subset == other ? nearest_level(x, other) : best;
  }
  int symbol = (branch & 1) | (best < 0.0f ? 2 : 0);
  UNROLL for (int m = 4; m < MAGNITUDES; m += 4) symbol += metal::abs(best) >= magnitude(m) ? 4 : 0;
  symbols[first + t] = uint8_t(symbol);
  levels[first + t] = best;
  state = branch >> 1;
}
