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
  float student_scale, teacher_scale;  // The inverses of the temperatures, which apply after the caps.
  float student_cap, teacher_cap;      // A cap of 0 is none.

  // Calls f(the student's cap, the teacher's cap).
  template <class F>
  SPEED_INLINE void with_caps(const F& f) const {
    const auto with_teachers = [&](auto cap) {
      teacher_cap == 0.0f ? f(cap, Uncapped()) : f(cap, Capped(teacher_cap, 1.0f));
    };
    student_cap == 0.0f ? with_teachers(Uncapped()) : with_teachers(Capped(student_cap, 1.0f));
  }
};

// A row's logits, capped, taken from their maximum and scaled.
template <class Cap>
struct Shifted {
  Cap cap;
  float maximum, scale;
  // The cap keeps the order of the logits.
  SPEED_INLINE Shifted(Cap cap, float largest, float scale) : cap(cap), maximum(cap(largest).value), scale(scale) {}
  SPEED_INLINE float operator()(float logit) const { return (cap(logit).value - maximum) * scale; }
  SPEED_INLINE float weight(float logit) const { return softmax_exp((*this)(logit)); }
};

// The sums over a row of each model's weights, and of `weighted_gap`, make its divergence.
template <class StudentCap, class TeacherCap>
struct Divergence {
  Shifted<StudentCap> student;
  Shifted<TeacherCap> teacher;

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

template <class StudentCap, class TeacherCap>
struct DivergenceGradient {
  Divergence<StudentCap, TeacherCap> row;
  float student_normaliser, teacher_normaliser, upstream;

  SPEED_INLINE float operator()(float student_logit, float teacher_logit) const {
    const float wanted = row.teacher.weight(teacher_logit) * teacher_normaliser;
    const float slope = row.student.cap(student_logit).slope;
    return (row.student.weight(student_logit) * student_normaliser - wanted) * upstream * slope;
  }
};

}  // namespace SPEED_TARGET
