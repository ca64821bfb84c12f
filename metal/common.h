// Small things that most kernels need.
#pragma once

#define UNROLL _Pragma("clang loop unroll(full)")
#define MEMBER_CONSTANT static constant constexpr const

constant constexpr int LANES = 32;

METAL_FUNC float sigmoid(float x) {
  return 1.0f / (1.0f + metal::precise::exp(-x));
}

// A float with the precision of Stored, for the places where a definition rounds.
template <typename Stored>
METAL_FUNC float rounded(float x) {
  return static_cast<float>(static_cast<Stored>(x));
}
