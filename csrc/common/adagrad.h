// Adagrad's rule, for common/update.h.
#pragma once
#include "common/update.h"

namespace SPEED_TARGET {

struct Adagrad {
  static constexpr int kMoments = 1, kScalars = 1;

  struct Options {
    double lr, lr_decay;
    float eps;
    float keep, l2, grad_sign, grad_limit;
  };

  struct Rates {
    float step_size;
  };

  static SPEED_INLINE Rates advance(const Options& options, float& step) {
    const double before = step;
    step += 1.0f;
    return {float(options.lr / (1.0 + before * options.lr_decay))};
  }

  template <class Moment>
  static SPEED_INLINE float step(const Options& options, Rates rates, float w, float g, Moment& sum) {
    const float squares = load(sum) + g * g;
    store(sum, squares);
    return w * options.keep - rates.step_size * g / (sqrtf(squares) + options.eps);
  }
};

}  // namespace SPEED_TARGET
