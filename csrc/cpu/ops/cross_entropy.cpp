#include "common/cross_entropy.h"

#include "cpu/loops.h"

namespace SPEED_TARGET {
namespace {

// Logits in a task. A row is never split, so its sums don't depend on the threads, and it stays in one core's cache.
constexpr i64 kTask = 1 << 15;

// Flips the magnitude of negative floats, which then compare as integers do. It is its own inverse.
template <class Bits>
SPEED_INLINE Bits ordered(Bits bits) {
  constexpr int kSignBit = 8 * sizeof(Bits) - 1;
  return Bits(bits ^ ((bits >> kSignBit) & Bits((1u << kSignBit) - 1)));
}

SPEED_INLINE i32 bits_of(const f32& x) { return bit_cast<i32>(x); }
SPEED_INLINE i16 bits_of(const bf16& x) { return i16(x.bits); }
SPEED_INLINE i16 bits_of(const f16& x) { return i16(x.bits); }

// Compilers vectorise a maximum of integers, but not of floats. It may miss a NaN, which shows up in the sum instead.
template <class T>
SPEED_INLINE float largest(const T* values, i64 count) {
  auto result = ordered(bits_of(values[0]));
  for (i64 i = 0; i < count; ++i) result = larger(result, ordered(bits_of(values[i])));
  return load(bit_cast<T>(ordered(result)));
}

// The sum of f(values[i]) in a fixed order. Unlike sum_elements, it vectorises all of a short row.
template <class F, class T>
SPEED_INLINE double sum_row(const F f, const T* values, i64 count) {
  constexpr int kLanes = 16, kTile = 16 * kLanes;
  double total = 0.0;
  for (i64 start = 0; start < count; start += kTile) {
    const int length = int(smaller<i64>(kTile, count - start));
    float terms[kTile + kLanes], lanes[kLanes] = {};
    for (int lane = 0; lane < kLanes; ++lane) terms[length + lane] = 0.0f;
    for_each_element([f](float& term, const T& x) { term = f(x); }, length, terms, values + start);
    for (int i = 0; i < length; i += kLanes) {
      for (int lane = 0; lane < kLanes; ++lane) lanes[lane] += terms[i + lane];
    }
    double parts[4];
    for (int i = 0; i < 4; ++i) parts[i] = (double(lanes[i]) + lanes[i + 4]) + (double(lanes[i + 8]) + lanes[i + 12]);
    total += (parts[0] + parts[2]) + (parts[1] + parts[3]);
  }
  return total;
}

template <class T, class Cap>
Softmax write_loss(const LossRows& rows, i64 row, const Cap cap) {
  const T* logits = rows.logits_of<T>(row);
  const i64 label = rows.target[row];
  // The cap keeps the order of the logits.
  const float maximum = cap(largest(logits, rows.classes)).value;
  const auto gap_of = [=](const T& x) { return maximum - cap(load(x)).value; };
  const auto weight_of = [=](const T& x) { return softmax_exp(cap(load(x)).value - maximum); };
  const Softmax softmax{maximum, float(sum_row(weight_of, logits, rows.classes))};

  float gap = rows.is_class(label) ? gap_of(logits[label]) : 0.0f;
  if (rows.smoothing != 0.0f) {
    const double mean_gap = sum_row(gap_of, logits, rows.classes) / double(rows.classes);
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
