// LAMB is AdamW with a learning rate for each tensor. A first pass, which only reads, measures what that depends on.
#pragma once
#include "common/adamw.h"

namespace SPEED_TARGET {

struct Lamb : Adam {
  static constexpr int kScalars = 2;

  struct Rates {
    Adam::Rates adam;
    float keep;
  };

  static SPEED_INLINE Rates advance(const Options& options, float& step, float trust) {
    const double lr = options.lr * trust;
    return {corrected(options, lr, step += 1.0f), float(1.0 - lr * options.weight_decay)};
  }

  template <class Moment>
  static SPEED_INLINE float step(const Options& options, Rates rates, float w, float g, Moment& m, Moment& v) {
    return w * rates.keep - change(options, rates.adam, g, m, v);
  }
};

// The first pass, over the same table as the update.
template <class Rule, class Weight, class Grad, class Moment, class... Remainder>
struct Norms {
  using Columns = Update<Rule, Weight, Grad, Moment, Remainder...>;
  static constexpr int kColumns = Columns::kColumns;

  // The coming step's, at a learning rate of one.
  static SPEED_INLINE Adam::Rates rates(const Row<kColumns>& row, const Adam::Options& options) {
    return Adam::corrected(options, 1.0, Columns::scalar(row, 0) + 1.0f);
  }

  struct WeightSquared {
    SPEED_INLINE float operator()(const Weight& weight, const Grad&, const Moment&, const Moment&,
                                  const Remainder&... remainder) const {
      const float w = load(weight, remainder...);
      return w * w;
    }
  };

  struct DirectionSquared {
    Adam::Options options;
    Adam::Rates rates;
    float scale;

    SPEED_INLINE float operator()(const Weight& weight, const Grad& grad, Moment m, Moment v,
                                  const Remainder&... remainder) const {
      const float g = clamped(load(grad) * scale, options.grad_limit);
      const float direction = Adam::change(options, rates, g, m, v) + options.weight_decay * load(weight, remainder...);
      return direction * direction;
    }
  };

  // Calls f with the chunk's arrays, in the order that the two above take elements.
  template <class F>
  static SPEED_INLINE void with_arrays(const Chunk<kColumns>& chunk, const F& f) {
    f(chunk.template column<const Weight>(Columns::kWeight), chunk.template column<const Grad>(Columns::kGrad),
      chunk.template column<const Moment>(Columns::kMoment), chunk.template column<const Moment>(Columns::kMoment + 1),
      chunk.template column<const Remainder>(Columns::kRemainder)...);
  }
};

}  // namespace SPEED_TARGET
