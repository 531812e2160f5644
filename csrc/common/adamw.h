// Adam's arithmetic. Include cpu/loops.h or cuda/loops.h first: they supply for_each_element.
#pragma once
#include "common/master.h"
#include "common/table.h"

namespace SPEED_TARGET {

struct AdamOptions {
  double lr, beta1, beta2, eps;
  float keep;  // 1 - lr * weight_decay if decay is decoupled, else 1.
  float l2;    // weight_decay if it isn't, else 0.
  float blend1, keep2, blend2;  // 1 - beta1, beta2 and 1 - beta2, each rounded from double.
  float grad_sign, grad_limit;
};

// The step size and eps, with both bias corrections folded in.
struct BiasCorrection {
  float step_size, eps;
};

// The order of AdamTensors in speed_strategy/ops/adamw.py.
enum AdamColumn { kWeight, kGrad, kExpAvg, kExpAvgSq, kStep, kExtra };

template <bool kClampsOrDecaysGrad>
struct AdamElement {
  AdamOptions options;
  BiasCorrection corrected;
  float scale;

  template <class Weight, class Grad, class Moment, class... Extra>
  SPEED_INLINE void operator()(Weight& weight, const Grad& grad, Moment& exp_avg, Moment& exp_avg_sq,
                               Extra&... extra) const {
    const float w = load(weight, extra...);
    float g = load(grad) * scale;
    if constexpr (kClampsOrDecaysGrad) {
      // In this order of arguments a NaN passes through, as it does in torch.clamp.
      g = smaller(larger(g, -options.grad_limit), options.grad_limit);
      g = options.l2 != 0.0f ? g + options.l2 * w : g;
    }
    const float m = load(exp_avg) + options.blend1 * (g - load(exp_avg));
    const float v = options.keep2 * load(exp_avg_sq) + options.blend2 * g * g;
    store(exp_avg, m);
    store(exp_avg_sq, v);
    store(weight, extra..., w * options.keep - corrected.step_size * m / (sqrtf(v) + corrected.eps));
  }
};

template <class Weight, class Grad, class Moment, class... Extra>
struct Adam {
  static constexpr int kColumns = int(kExtra) + int(sizeof...(Extra));

  static SPEED_INLINE BiasCorrection advance(const Row<kColumns>& row, const AdamOptions& options) {
    const double step = *static_cast<float*>(row.data[kStep]) += 1.0f;
    const double root = sqrt(1.0 - pow(options.beta2, step));
    return {float(options.lr * root / (1.0 - pow(options.beta1, step))), float(options.eps * root)};
  }

  static SPEED_INLINE void update(const Chunk<kColumns>& chunk, const AdamOptions& options, BiasCorrection corrected,
                                  const float* grad_scale) {
    const float scale = (grad_scale ? *grad_scale : 1.0f) * options.grad_sign;
    // On a CPU the 16-bit formats are short of arithmetic as well as bandwidth, so the usual case gets a leaner loop.
    if (options.l2 == 0.0f && bit_cast<i32>(options.grad_limit) == kInfinity) {
      walk(chunk, AdamElement<false>{options, corrected, scale});
    } else {
      walk(chunk, AdamElement<true>{options, corrected, scale});
    }
  }

  template <class F>
  static SPEED_INLINE void walk(const Chunk<kColumns>& chunk, const F& f) {
    for_each_element(f, chunk.count, chunk.template column<Weight>(kWeight), chunk.template column<const Grad>(kGrad),
                     chunk.template column<Moment>(kExpAvg), chunk.template column<Moment>(kExpAvgSq),
                     chunk.template column<Extra>(kExtra)...);
  }
};

}  // namespace SPEED_TARGET
