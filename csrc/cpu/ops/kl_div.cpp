#include "common/kl_div.h"

#include "cpu/logits.h"

namespace SPEED_TARGET {
namespace {

template <class T, class Cap>
double sum_weights(const Shifted<Cap> shifted, const T* logits, i64 classes) {
  return sum_row([=](const T& x) { return shifted.weight(load(x)); }, classes, logits);
}

template <class T, class StudentCap, class TeacherCap>
void kl_div(const DivergenceRows& rows, i64 row, StudentCap student_cap, TeacherCap teacher_cap) {
  T* student = static_cast<T*>(rows.student) + row * rows.student_stride;
  const T* teacher = static_cast<const T*>(rows.teacher) + row * rows.teacher_stride;
  const Divergence<StudentCap, TeacherCap> divergence{
      {student_cap, largest(student, rows.classes), rows.student_scale},
      {teacher_cap, largest(teacher, rows.classes), rows.teacher_scale}};
  const double student_sum = sum_weights(divergence.student, student, rows.classes);
  const double teacher_sum = sum_weights(divergence.teacher, teacher, rows.classes);
  const auto gap_of = [=](const T& s, const T& t) { return divergence.weighted_gap(load(s), load(t)); };
  rows.losses[row] = divergence.loss(student_sum, teacher_sum, sum_row(gap_of, rows.classes, student, teacher));
  if (!rows.upstream) return;

  const float upstream = rows.upstream[row * rows.upstream_stride] * rows.student_scale;
  const DivergenceGradient<StudentCap, TeacherCap> gradient{divergence, float(1.0 / student_sum),
                                                            float(1.0 / teacher_sum), upstream};
  for_each_element([=](T& s, const T& t) { store(s, gradient(load(s), load(t))); }, rows.classes, student, teacher);
}

template <class T>
void kl_div(i64 threads, const DivergenceRows& rows) {
  for_each_row(threads, rows.count, rows.classes, [&](i64 row) {
    rows.with_caps([&](auto student_cap, auto teacher_cap) { kl_div<T>(rows, row, student_cap, teacher_cap); });
  });
}

}  // namespace

#define VARIANT(T) \
  SPEED_KERNEL(kl_div_##T)(i64 threads, DivergenceRows rows) { kl_div<T>(threads, rows); }

VARIANT(f32)
VARIANT(bf16)
VARIANT(f16)

}  // namespace SPEED_TARGET
