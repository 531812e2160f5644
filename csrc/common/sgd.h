// SGD's rules, without and with momentum, for common/update.h.
#pragma once
#include "common/update.h"

namespace SPEED_TARGET {

struct Sgd {
  static constexpr int kMoments = 0, kScalars = 0;
  using Rates = NoRates;

  struct Options {
    float lr, momentum;
    float of_grad, of_buffer;  // The direction's two parts: 1 and momentum for Nesterov's, else 0 and 1.
    float keep, l2, grad_sign, grad_limit;
  };

  static SPEED_INLINE float step(const Options& options, Rates, float w, float g) {
    return w * options.keep - options.lr * g;
  }
};

struct SgdMomentum : Sgd {
  static constexpr int kMoments = 1;

  template <class Moment>
  static SPEED_INLINE float step(const Options& options, Rates rates, float w, float g, Moment& buffer) {
    const float b = options.momentum * load(buffer) + g;
    store(buffer, b);
    return Sgd::step(options, rates, w, options.of_grad * g + options.of_buffer * b);
  }
};

}  // namespace SPEED_TARGET
