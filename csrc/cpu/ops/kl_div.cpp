#include "common/kl_div.h"

#include "cpu/logits.h"

namespace SPEED_TARGET {
namespace {

template <class T>
double sum_weights(const Shifted shifted, const T* logits, i64 classes) {
  return sum_row([=](const T& x) { return shifted.weight(load(x)); }, classes, logits);
}

template <class T>
void kl_div(const DivergenceRows& rows, i64 row) {
  T* student = static_cast<T*>(rows.student) + row * rows.student_stride;
  const T* teacher = static_cast<const T*>(rows.teacher) + row * rows.teacher_stride;
  const Divergence divergence{{largest(student, rows.classes), rows.scale},
                              {largest(teacher, rows.classes), rows.scale}};
  const double student_sum = sum_weights(divergence.student, student, rows.classes);
  const double teacher_sum = sum_weights(divergence.teacher, teacher, rows.classes);
  const auto gap_of = [=](const T& s, const T& t) { return divergence.weighted_gap(load(s), load(t)); };
  rows.losses[row] = Divergence::loss(student_sum, teacher_sum, sum_row(gap_of, rows.classes, student, teacher));
  if (!rows.upstream) return;

  const DivergenceGradient gradient{divergence, float(1.0 / student_sum), float(1.0 / teacher_sum),
                                    rows.upstream[row * rows.upstream_stride] * rows.scale};
  for_each_element([=](T& s, const T& t) { store(s, gradient(load(s), load(t))); }, rows.classes, student, teacher);
}

}  // namespace

#define VARIANT(T)                                                                           \
  SPEED_KERNEL(kl_div_##T)(i64 threads, DivergenceRows rows) {                               \
    for_each_row(threads, rows.count, rows.classes, [&](i64 row) { kl_div<T>(rows, row); }); \
  }

VARIANT(f32)
VARIANT(bf16)
VARIANT(f16)

}  // namespace SPEED_TARGET
