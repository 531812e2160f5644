// The arithmetic of one token's KL(teacher || student) and its gradient.
#pragma once
#include "common/cross_entropy.h"

namespace SPEED_TARGET {

// speed_strategy/ops/loss/kl_div_kernel.py writes this struct. Every row of logits starts on a 16-byte boundary.
struct DivergenceRows {
  void* student;  // Replaced by its gradient, if there is an `upstream`.
  const void* teacher;
  float* losses;
  const float* upstream;
  i64 count, classes, student_stride, teacher_stride, upstream_stride;
  float scale;  // The inverse of the temperature.
};

// A row's logits, taken from their maximum and scaled.
struct Shifted {
  float maximum, scale;
  SPEED_INLINE float operator()(float logit) const { return (logit - maximum) * scale; }
  SPEED_INLINE float weight(float logit) const { return softmax_exp((*this)(logit)); }
};

// The sums over a row of each model's weights, and of `weighted_gap`, make its divergence.
struct Divergence {
  Shifted student, teacher;

  // A class that the teacher rules out adds nothing, though its gap is infinite or NaN.
  SPEED_INLINE float weighted_gap(float student_logit, float teacher_logit) const {
    const float weight = teacher.weight(teacher_logit), gap = teacher(teacher_logit) - student(student_logit);
    return weight * (weight == 0.0f ? 0.0f : gap);
  }

  // One logarithm, of a quotient, so that nothing cancels as the student nears the teacher.
  template <class Sum>
  static SPEED_INLINE float loss(Sum student_sum, Sum teacher_sum, Sum gaps) {
    return float(gaps / teacher_sum + fast_log(float(student_sum / teacher_sum)));
  }
};

struct DivergenceGradient {
  Divergence row;
  float student_normaliser, teacher_normaliser, upstream;

  SPEED_INLINE float operator()(float student_logit, float teacher_logit) const {
    const float wanted = row.teacher.weight(teacher_logit) * teacher_normaliser;
    return (row.student.weight(student_logit) * student_normaliser - wanted) * upstream;
  }
};

}  // namespace SPEED_TARGET
