// Adam's rule, for common/update.h.
#pragma once
#include "common/update.h"

namespace SPEED_TARGET {

struct Adam {
  static constexpr int kMoments = 2, kScalars = 1;

  struct Options {
    double lr, beta1, beta2, eps;
    float keep;  // 1 - lr * weight_decay if decay is decoupled, else 1.
    float l2;    // weight_decay if it isn't, else 0.
    float blend1, keep2, blend2;  // 1 - beta1, beta2 and 1 - beta2, each rounded from double.
    float grad_sign, grad_limit;
    float weight_decay;  // For LAMB.
  };

  // The step size and eps, with both bias corrections folded in.
  struct Rates {
    float step_size, eps;
  };

  static SPEED_INLINE Rates corrected(const Options& options, double lr, double step) {
    const double root = sqrt(1.0 - pow(options.beta2, step));
    return {float(lr * root / (1.0 - pow(options.beta1, step))), float(options.eps * root)};
  }

  static SPEED_INLINE Rates advance(const Options& options, float& step) {
    return corrected(options, options.lr, step += 1.0f);
  }

  // Updates the moments, and returns what to take from the weight.
  template <class Moment>
  static SPEED_INLINE float change(const Options& options, Rates rates, float g, Moment& exp_avg, Moment& exp_avg_sq) {
    const float m = load(exp_avg) + options.blend1 * (g - load(exp_avg));
    const float v = options.keep2 * load(exp_avg_sq) + options.blend2 * g * g;
    store(exp_avg, m);
    store(exp_avg_sq, v);
    return rates.step_size * m / (sqrtf(v) + rates.eps);
  }

  template <class Moment>
  static SPEED_INLINE float step(const Options& options, Rates rates, float w, float g, Moment& m, Moment& v) {
    return w * options.keep - change(options, rates, g, m, v);
  }
};

}  // namespace SPEED_TARGET
