// Adam's arithmetic. Include cpu/loops.h or cuda/loops.h first: they supply for_each_element.
#pragma once
#include "common/master.h"
#include "common/table.h"

namespace SPEED_TARGET {

struct AdamOptions {
  double lr, beta1, beta2;
  float keep;  // 1 - lr * weight_decay if decay is decoupled, else 1.
  float l2;    // weight_decay if it isn't, else 0.
  float blend1, keep2, blend2;  // 1 - beta1, beta2 and 1 - beta2, each rounded from double.
  float eps, grad_sign, grad_limit;
};

struct BiasCorrection {
  float step_size, root;
};

// The order of AdamTensors in speed_strategy/ops/adamw.py.
enum AdamColumn { kWeight, kGrad, kExpAvg, kExpAvgSq, kStep, kExtra };

template <class Weight, class Grad, class Moment, class... Extra>
struct Adam {
  static constexpr int kColumns = kExtra + sizeof...(Extra);

  static SPEED_INLINE BiasCorrection advance(const Row<kColumns>& row, const AdamOptions& options) {
    const double step = *static_cast<float*>(row.data[kStep]) += 1.0f;
    return {float(options.lr / (1.0 - pow(options.beta1, step))), float(1.0 / sqrt(1.0 - pow(options.beta2, step)))};
  }

  static SPEED_INLINE void update(const Chunk<kColumns>& chunk, const AdamOptions& options, BiasCorrection correction,
                                  const float* grad_scale) {
    for_each_element(Adam{options, correction, (grad_scale ? *grad_scale : 1.0f) * options.grad_sign}, chunk.count,
                     chunk.template column<Weight>(kWeight), chunk.template column<const Grad>(kGrad),
                     chunk.template column<Moment>(kExpAvg), chunk.template column<Moment>(kExpAvgSq),
                     chunk.template column<Extra>(kExtra)...);
  }

  SPEED_INLINE void operator()(Weight& weight, const Grad& grad, Moment& exp_avg, Moment& exp_avg_sq,
                               Extra&... extra) const {
    const float w = load(weight, extra...);
    // In this order of arguments a NaN passes through, as it does in torch.clamp.
    const float clipped = smaller(larger(load(grad) * scale, -options.grad_limit), options.grad_limit);
    const float g = options.l2 != 0.0f ? clipped + options.l2 * w : clipped;
    const float m = load(exp_avg) + options.blend1 * (g - load(exp_avg));
    const float v = options.keep2 * load(exp_avg_sq) + options.blend2 * g * g;
    store(exp_avg, m);
    store(exp_avg_sq, v);
    store(weight, extra..., w * options.keep - correction.step_size * m / (sqrtf(v) * correction.root + options.eps));
  }

  AdamOptions options;
  BiasCorrection correction;
  float scale;
};

}  // namespace SPEED_TARGET
