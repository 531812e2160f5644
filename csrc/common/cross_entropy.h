// The arithmetic of one token's cross-entropy and its gradient.
#pragma once
#include "common/functions.h"

namespace SPEED_TARGET {

// A row's softmax is exp(logit - maximum) / sum. Folding both into one logarithm would round away the low bits of the
// loss when the logits are large.
struct Softmax {
  float maximum, sum;
};

// speed_strategy/ops/loss/cross_entropy.py writes this struct.
struct LossRows {
  const void* logits;
  const i64* target;
  float* losses;          // Null if `softmax` holds the result of an earlier call.
  Softmax* softmax;       // May be null if `losses` isn't.
  const float* upstream;  // Null, like `grad`, if no gradient is wanted.
  void* grad;             // May be `logits` itself.
  i64 count, classes;
  // The logits are [sequences, length, classes], so that a slice along the length needs no copy.
  i64 length, sequence_stride, row_stride;
  i64 upstream_stride, grad_stride;
  i64 ignore_index;
  float smoothing, z_loss, cap;  // A cap of 0 is none.
  float scale;                   // The inverse of a temperature, which applies after the cap.

  template <class T>
  SPEED_INLINE const T* logits_of(i64 row) const {
    return static_cast<const T*>(logits) + row / length * sequence_stride + row % length * row_stride;
  }

  template <class T>
  SPEED_INLINE T* grad_of(i64 row) const {
    return static_cast<T*>(grad) + row * grad_stride;
  }

  SPEED_INLINE bool is_class(i64 label) const { return u64(label) < u64(classes); }

  // `gap` is how far the labelled logit lies below the maximum, averaged over the smoothed label.
  SPEED_INLINE float loss(i64 label, Softmax softmax, float gap) const {
    if (label == ignore_index) return 0.0f;
    if (!is_class(label)) return bit_cast<float>(kNan);
    const float log_sum = fast_log(softmax.sum), log_partition = softmax.maximum + log_sum;
    return z_loss == 0.0f ? gap + log_sum : gap + log_sum + z_loss * log_partition * log_partition;
  }
};

// A running maximum starts here rather than at -inf, which would make NaN of a difference with a masked logit.
constexpr float kLowest = -0x1.fffffep127f;

#if defined(SPEED_GPU)
SPEED_INLINE float softmax_exp(float x) { return fast_exp(x); }
#else
// exp(x) for x <= 0, in two thirds of the operations of fast_exp, which bound these kernels on a CPU. As on the GPU,
// the relative error is about 2 + |x| units in the last place.
SPEED_INLINE float softmax_exp(float x) {
  // An exponent of -127 makes the bits of zero. NaN passes.
  const float exponent = larger(x * kLog2E, -127.0f);
  // Floats of this size are whole numbers, so the addition rounds, and leaves the biased exponent in the low bits.
  constexpr float kRounder = 0x1.8p23f + 127.0f;
  const float shifted = exponent + kRounder;
  const float r = exponent - (shifted - kRounder);
  // A minimax fit of 2^r for |r| <= 1/2.
  const float power = polynomial(r, 1.0f, 0.693147004f, 0.240222424f, 0.0555073358f, 0.00967151299f, 0.00132647273f);
  return power * bit_cast<float>(bit_cast<u32>(shifted) << 23);
}
#endif

struct Logit {
  float value, slope;
};

struct Uncapped {
  SPEED_INLINE Logit operator()(float x) const { return {x, 1.0f}; }
};

struct Scaled {
  float scale;
  SPEED_INLINE Logit operator()(float x) const { return {x * scale, scale}; }
};

struct Capped {
  float cap, inverse, scale, bound;
  SPEED_INLINE Capped(float cap, float scale) : cap(cap), inverse(1.0f / cap), scale(scale), bound(cap * scale) {}
  SPEED_INLINE Logit operator()(float x) const {
    // As torch divides by a scalar on each device.
#if defined(SPEED_GPU)
    const float t = fast_tanh(x * inverse);
#else
    const float t = fast_tanh(x / cap);
#endif
    return {bound * t, scale * multiply_add(-t, t, 1.0f)};
  }
};

// The gradient of one token's loss for each of its logits.
struct LogitGradient {
  float maximum, normaliser, upstream, on_label, off_label;

  SPEED_INLINE LogitGradient(const LossRows& rows, i64 row, i64 label, Softmax softmax)
      : maximum(softmax.maximum),
        normaliser(1.0f / softmax.sum),
        upstream(rows.is_class(label) ? rows.upstream[row * rows.upstream_stride] : bit_cast<float>(kNan)),
        on_label(1.0f - rows.smoothing + rows.smoothing / float(rows.classes)),
        off_label(rows.smoothing / float(rows.classes)) {
    if (rows.z_loss != 0.0f) normaliser *= 1.0f + 2.0f * rows.z_loss * (maximum + fast_log(softmax.sum));
  }

  // `wanted` is on_label or off_label.
  SPEED_INLINE float operator()(Logit logit, float wanted) const {
    return multiply_add(softmax_exp(logit.value - maximum), normaliser, -wanted) * upstream * logit.slope;
  }
};

// Zero, or NaN if the row has no softmax, as in torch. The upstream gradient of an empty mean is infinite, so it has no
// part in this.
SPEED_INLINE float ignored_gradient(Softmax softmax) { return 0.0f / softmax.sum; }

}  // namespace SPEED_TARGET
