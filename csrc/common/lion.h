// Lion's rule, for common/update.h.
#pragma once
#include "common/update.h"

namespace SPEED_TARGET {

struct Lion {
  static constexpr int kMoments = 1, kScalars = 0;
  using Rates = NoRates;

  struct Options {
    float lr, blend1, blend2;  // The blends are 1 - beta1 and 1 - beta2.
    float keep, l2, grad_sign, grad_limit;
  };

  template <class Moment>
  static SPEED_INLINE float step(const Options& options, Rates, float w, float g, Moment& exp_avg) {
    const float m = load(exp_avg), direction = m + options.blend1 * (g - m);
    store(exp_avg, m + options.blend2 * (g - m));
    // Zero and NaN stay as they are.
    const float change = direction > 0.0f ? options.lr : direction < 0.0f ? -options.lr : direction;
    return w * options.keep - change;
  }
};

}  // namespace SPEED_TARGET
