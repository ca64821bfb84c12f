#pragma once

#include "common.h"

// The gate is clamped from above only. Comparisons, unlike min and max, let a NaN through.
METAL_FUNC float clamped_swiglu(float gate, float up, float limit) {
  gate = gate > limit ? limit : gate;
  up = up > limit ? limit : (up < -limit ? -limit : up);
  return gate * sigmoid(gate) * up;
}
