#include "common/cross_entropy.h"

#include "cpu/logits.h"

namespace SPEED_TARGET {
namespace {

template <class T, class Cap>
Softmax write_loss(const LossRows& rows, i64 row, const Cap cap) {
  const T* logits = rows.logits_of<T>(row);
  const i64 label = rows.target[row];
  // The cap keeps the order of the logits.
  const float maximum = cap(largest(logits, rows.classes)).value;
  const auto gap_of = [=](const T& x) { return maximum - cap(load(x)).value; };
  const auto weight_of = [=](const T& x) { return softmax_exp(cap(load(x)).value - maximum); };
  const Softmax softmax{maximum, float(sum_row(weight_of, rows.classes, logits))};

  float gap = rows.is_class(label) ? gap_of(logits[label]) : 0.0f;
  if (rows.smoothing != 0.0f) {
    const double mean_gap = sum_row(gap_of, rows.classes, logits) / double(rows.classes);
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
  if (!rows.is_class(label)) return;
  // The row's largest gradient, and a difference that cancels when the label is likely, so it gets more precision.
  const Logit logit = cap(labelled);
  const double probability = double(softmax_exp(logit.value - softmax.maximum)) * gradient.normaliser;
  const double wanted = 1.0 - rows.smoothing + gradient.off_label;
  store(grad[label], float((probability - wanted) * gradient.upstream * logit.slope));
}

template <class T, class Cap>
void cross_entropy(i64 threads, const LossRows& rows, const Cap cap) {
  for_each_row(threads, rows.count, rows.classes, [&](i64 row) {
    const Softmax softmax = rows.losses ? write_loss<T>(rows, row, cap) : rows.softmax[row];
    if (rows.grad) write_gradient<T>(rows, row, softmax, cap);
  });
}

}  // namespace

#define VARIANT(T)                                                                              \
  SPEED_KERNEL(cross_entropy_##T)(i64 threads, LossRows rows) {                                 \
    if (rows.cap != 0.0f) return cross_entropy<T>(threads, rows, Capped(rows.cap, rows.scale)); \
    if (rows.scale != 1.0f) return cross_entropy<T>(threads, rows, Scaled{rows.scale});         \
    cross_entropy<T>(threads, rows, Uncapped());                                                \
  }

VARIANT(f32)
VARIANT(bf16)
VARIANT(f16)

}  // namespace SPEED_TARGET
