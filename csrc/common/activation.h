// The activations' arithmetic, and the arguments that speed_strategy/ops/activation_kernel.py describes.
#pragma once
#include "common/functions.h"
#include "common/matrix.h"

namespace SPEED_TARGET {

enum Activation : i64 { kSilu, kGelu, kGeluTanh };

// A forward pass never reads the slope, so the compiler drops it there.
struct Activated {
  float value, slope;
};

template <i64 Kind>
SPEED_INLINE Activated activate(float x) {
  if constexpr (Kind == kGelu) {
    const Normal normal = standard_normal(x);
    return {x * normal.cumulative, multiply_add(x, normal.density, normal.cumulative)};
  } else if constexpr (Kind == kSilu) {
    const float gate = sigmoid(x), value = x * gate;
    return {value, multiply_add(value, 1.0f - gate, gate)};
  } else {
    // x sigmoid(u), since (1 + tanh(u / 2)) / 2 = sigmoid(u). u is 2 sqrt(2 / pi) (x + 0.044715 x^3).
    constexpr float kLinear = 1.59576912f, kCubic = 0.0713548163f;
    const float odds = fast_exp2(x * multiply_add(x * x, -kLog2E * kCubic, -kLog2E * kLinear));
    const float gate = reciprocal(1.0f + odds), value = x * gate, du = multiply_add(x * x, 3 * kCubic, kLinear);
    // The slope needs 1 - gate without cancellation, because x du magnifies its error. The cap keeps the odds finite.
    return {value, multiply_add(value * du, smaller(odds, 1e38f) * gate, gate)};
  }
}

struct ActivationForward {
  Matrix input, up, bias, output;
  i64 rows, width, kind;
};

struct ActivationBackward {
  Matrix grad_output, input, up, bias, grad_input, grad_up, grad_bias, output;
  i64 rows, width, kind;
};

}  // namespace SPEED_TARGET
