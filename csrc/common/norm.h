// The arguments of the norms' kernels, which speed_strategy/ops/norm_kernel.py describes, and their arithmetic.
#pragma once
#include "common/functions.h"
#include "common/matrix.h"

namespace SPEED_TARGET {

// RMSNorm is LayerNorm with a mean of zero, which `Centered` leaves out of the arithmetic.
struct RowStatistics {
  float mean, scale;

  template <bool Centered, class T>
  SPEED_INLINE T deviation(T x) const {
    return Centered ? x - mean : x;
  }

  template <bool Centered, class T>
  SPEED_INLINE T normalize(T x) const {
    return deviation<Centered>(x) * scale;
  }

  // `grad` is that of `normal`. The means, over the row, are of `grad` and of `grad * normal`.
  template <bool Centered, class T>
  SPEED_INLINE T gradient(T normal, T grad, float mean_grad, float mean_product) const {
    return multiply_add(-normal, mean_product, Centered ? grad - mean_grad : grad) * scale;
  }
};

struct NormForward {
  Matrix input, residual, weight, bias, total, output, statistics;
  i64 rows, width, centered;
};

struct NormBackward {
  Matrix grad_output, grad_total, input, weight, statistics, grad_input, grad_copy, grad_weight, grad_bias;
  i64 rows, width, centered;
};

}  // namespace SPEED_TARGET
