#include "common/cross_entropy.h"

#include "cpu/loops.h"

namespace SPEED_TARGET {
namespace {

// Logits in a task. A row is never split, so its sums don't depend on the threads, and it stays in one core's cache.
constexpr i64 kTask = 1 << 15;

// Passes over NaN, which shows up in the sum of exponentials instead.
template <class T>
SPEED_INLINE float largest(const T* values, i64 count) {
  constexpr int kLanes = 64;
  float result = -infinity();
  i64 i = 0;
  if (count >= kLanes) {
    float lanes[kLanes];
    for (int lane = 0; lane < kLanes; ++lane) lanes[lane] = result;
    for (; i + kLanes <= count; i += kLanes) {
      for (int lane = 0; lane < kLanes; ++lane) lanes[lane] = larger(lanes[lane], load(values[i + lane]));
    }
    for (int lane = 0; lane < kLanes; ++lane) result = larger(result, lanes[lane]);
  }
  for (; i < count; ++i) result = larger(result, load(values[i]));
  return result;
}

template <class T, class Cap>
Softmax write_loss(const LossRows& rows, i64 row, const Cap cap) {
  const T* logits = rows.logits_of<T>(row);
  const i64 label = rows.target[row];
  // The cap keeps the order of the logits.
  const float maximum = cap(largest(logits, rows.classes)).value;
  const auto gap_of = [=](const T& x) { return maximum - cap(load(x)).value; };
  const auto weight_of = [=](const T& x) { return fast_exp(cap(load(x)).value - maximum); };
  const Softmax softmax{maximum, float(sum_elements(weight_of, rows.classes, logits))};

  float gap = rows.is_class(label) ? gap_of(logits[label]) : 0.0f;
  if (rows.smoothing != 0.0f) {
    const double mean_gap = sum_elements(gap_of, rows.classes, logits) / double(rows.classes);
    gap = float((1.0 - rows.smoothing) * gap + rows.smoothing * mean_gap);
  }
  rows.losses[row] = rows.loss(label, softmax, gap);
  if (rows.softmax) rows.softmax[row] = softmax;
  return softmax;
}

template <class T, class Cap>
void write_gradient(const LossRows& rows, i64 row, Softmax softmax, const Cap cap) {
  const T* logits = rows.logits_of<T>(row);
  T* grad = rows.grad_of<T>(row);
  const i64 label = rows.target[row];
  if (label == rows.ignore_index) {
    T value;
    store(value, ignored_gradient(softmax));
    return for_each_element([value](T& out) { out = value; }, rows.classes, grad);
  }
  const LogitGradient gradient(rows, row, label, softmax);
  // Read first: the gradient may replace the logits.
  const float labelled = rows.is_class(label) ? load(logits[label]) : 0.0f;
  for_each_element([=](T& out, const T& x) { store(out, gradient(cap(load(x)), gradient.off_label)); }, rows.classes,
                   grad, logits);
  if (rows.is_class(label)) store(grad[label], gradient(cap(labelled), gradient.on_label));
}

template <class T, class Cap>
void cross_entropy(i64 threads, const LossRows& rows, const Cap cap) {
  const i64 step = larger<i64>(1, kTask / rows.classes);
  parallel_for(threads, (rows.count + step - 1) / step, [&](i64 task) {
    for (i64 row = task * step; row < smaller(rows.count, (task + 1) * step); ++row) {
      const Softmax softmax = rows.losses ? write_loss<T>(rows, row, cap) : rows.softmax[row];
      if (rows.grad) write_gradient<T>(rows, row, softmax, cap);
    }
  });
}

}  // namespace

#define VARIANT(T)                                                            \
  SPEED_KERNEL(cross_entropy_##T)(i64 threads, LossRows rows) {               \
    if (rows.cap == 0.0f) return cross_entropy<T>(threads, rows, Uncapped()); \
    cross_entropy<T>(threads, rows, Capped(rows.cap));                        \
  }

VARIANT(f32)
VARIANT(bf16)
VARIANT(f16)

}  // namespace SPEED_TARGET
