#include "common/kl_div.h"
#include "cuda/rows.h"

using namespace gpu;
using Element = SPEED_VARIANT;

constexpr int kPack = 16 / sizeof(Element);
// Pairs of loads that each thread has in flight.
constexpr int kUnroll = 2;

using Wide = Packed<Element, kPack>;
using Single = Packed<Element, 1>;

// The block calls f(student's pack, teacher's pack, column) on all of a row. A thread keeps its columns.
template <class F>
SPEED_INLINE void for_each_pair(const Element* student, const Element* teacher, i64 classes, const F& f) {
  const i64 packs = classes / kPack;
  for (i64 first = threadIdx.x; first < packs; first += kUnroll * kThreads) {
    // All loads come first: f may store to the row, and the compiler couldn't move a load past that.
    Wide students[kUnroll], teachers[kUnroll];
#pragma unroll
    for (int i = 0; i < kUnroll; ++i) {
      const i64 index = first + i * kThreads < packs ? first + i * kThreads : first;
      students[i] = reinterpret_cast<const Wide*>(student)[index];
      teachers[i] = reinterpret_cast<const Wide*>(teacher)[index];
    }
#pragma unroll
    for (int i = 0; i < kUnroll; ++i) {
      if (first + i * kThreads < packs) f(students[i], teachers[i], (first + i * kThreads) * kPack);
    }
  }
  const i64 edge = packs * kPack + threadIdx.x;
  if (edge < classes) f(Single{{student[edge]}}, Single{{teacher[edge]}}, edge);
}

template <class StudentCap, class TeacherCap>
SPEED_INLINE void kl_div(const DivergenceRows& rows, StudentCap student_cap, TeacherCap teacher_cap) {
  const i64 row = blockIdx.x;
  Element* student = static_cast<Element*>(rows.student) + row * rows.student_stride;
  const Element* teacher = static_cast<const Element*>(rows.teacher) + row * rows.teacher_stride;

  // These pass over NaN, which shows up in the sums instead.
  float student_maximum = kLowest, teacher_maximum = kLowest;
  for_each_pair(student, teacher, rows.classes, [&](auto s, auto t, i64) {
#pragma unroll
    for (int i = 0; i < int(sizeof(s) / sizeof(Element)); ++i) {
      student_maximum = fmaxf(student_maximum, s[i]);
      teacher_maximum = fmaxf(teacher_maximum, t[i]);
    }
  });
  const Divergence<StudentCap, TeacherCap> divergence{{student_cap, block_max(student_maximum), rows.student_scale},
                                                      {teacher_cap, block_max(teacher_maximum), rows.teacher_scale}};

  Two sums{0.0f, 0.0f};
  float gaps = 0.0f;
  for_each_pair(student, teacher, rows.classes, [&](auto s, auto t, i64) {
    Two pack_sums{0.0f, 0.0f};
    float pack_gaps = 0.0f;
#pragma unroll
    for (int i = 0; i < int(sizeof(s) / sizeof(Element)); ++i) {
      pack_sums = pack_sums + Two{divergence.student.weight(s[i]), divergence.teacher.weight(t[i])};
      pack_gaps += divergence.weighted_gap(s[i], t[i]);
    }
    sums = sums + pack_sums;
    gaps += pack_gaps;
  });
  sums = block_sum(sums);
  gaps = block_sum(gaps);
  if (threadIdx.x == 0) rows.losses[row] = divergence.loss(sums.first, sums.second, gaps);
  if (!rows.upstream) return;

  const float upstream = rows.upstream[row * rows.upstream_stride] * rows.student_scale;
  const DivergenceGradient<StudentCap, TeacherCap> gradient{divergence, 1.0f / sums.first, 1.0f / sums.second,
                                                            upstream};
  for_each_pair(student, teacher, rows.classes, [&](auto s, auto t, i64 column) {
    write(student + column, s.of([&](int i) { return gradient(s[i], t[i]); }));
  });
}

extern "C" __global__ void __launch_bounds__(kThreads) block_for_each_row(SPEED_IN_PLACE DivergenceRows rows) {
  rows.with_caps([&](auto student_cap, auto teacher_cap) { kl_div(rows, student_cap, teacher_cap); });
}
