// From router logits to each token's experts and their weights.
//
// A threadgroup is one simdgroup and owns one token. Each lane keeps the scores of every 32nd
// expert in registers, and the best is taken TOP_K times over: for a few hundred scores that beats
// both a sort and a radix select. `choice` is the bias, or with HASHED the experts themselves.
#include "common.h"

constant constexpr int SQRT_SOFTPLUS = 0, SOFTMAX = 1, SIGMOID = 2;
constant constexpr int HELD = (EXPERTS + LANES - 1) / LANES;

// MLX's log1p takes the fast log here, whose error near 1 is a tenth of softplus(-12).
METAL_FUNC float softplus(float x) {
  const float small = metal::precise::exp(-metal::abs(x)), sum = 1.0f + small;
  const float tail = sum == 1.0f ? small : small * (metal::precise::log(sum) / (sum - 1.0f));
  return metal::max(x, 0.0f) + tail;
}

// KERNEL
const uint token = threadgroup_position_in_grid.x;
const int lane = thread_index_in_simdgroup;

float scores[HELD], top = -INFINITY;
UNROLL for (int i = 0; i < HELD; i++) {
  const int expert = i * LANES + lane;
  scores[i] = expert < EXPERTS ? logits[token * EXPERTS + expert] : -INFINITY;
  top = metal::max(top, scores[i]);
}
if (SCORING == SOFTMAX) {
  top = simd_max(top);
  float sum = 0.0f;
  UNROLL for (int i = 0; i < HELD; i++) {
    scores[i] = metal::precise::exp(scores[i] - top);
    sum += scores[i];
  }
  sum = simd_sum(sum);
  UNROLL for (int i = 0; i < HELD; i++) scores[i] /= sum;
} else {
  UNROLL for (int i = 0; i < HELD; i++) {
    scores[i] = SCORING == SIGMOID ? sigmoid(scores[i]) : metal::precise::sqrt(softplus(scores[i]));
  }
}

float ranks[HELD];
UNROLL for (int i = 0; i < HELD; i++) {
  const int expert = i * LANES + lane;
  ranks[i] = -INFINITY;
  if (!HASHED && expert < EXPERTS) {
    // A NaN ranks lowest but still ranks, so that every id written is a real expert.
    ranks[i] = metal::fmax(scores[i] + static_cast<float>(choice[expert]), -FLT_MAX);
  }
}

// Lane k ends up with the k-th expert.
int my_expert = 0;
float my_score = 0.0f;
for (int k = 0; k < TOP_K; k++) {
  int expert;
  if (HASHED) {
    expert = static_cast<int>(choice[token * TOP_K + k]);
  } else {
    float best = -INFINITY;
    int lowest = EXPERTS;
    UNROLL for (int i = 0; i < HELD; i++) {
      if (ranks[i] > best) {
        best = ranks[i];
        lowest = i * LANES + lane;
      }
    }
    const float overall = simd_max(best);
    expert = simd_min(best == overall ? lowest : EXPERTS);
  }
  float score = 0.0f;
  UNROLL for (int i = 0; i < HELD; i++) {
    if (i * LANES + lane == expert) {
      score = scores[i];
      ranks[i] = -INFINITY;
    }
  }
  score = simd_shuffle(score, ushort(expert & (LANES - 1)));
  if (lane == k) {
    my_expert = expert;
    my_score = score;
  }
}

if (NORMALIZE) my_score /= simd_sum(my_score) + 1e-20f;
#if MASKED
if (!live[token]) my_expert = -1;
#endif
if (lane < TOP_K) {
  experts[token * TOP_K + lane] = my_expert;
  weights[token * TOP_K + lane] = my_score * SCALE;
}
