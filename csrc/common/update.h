// The loop that all optimizers share. Include cpu/loops.h or cuda/loops.h first: they supply for_each_element.
//
// A Rule is one optimizer's arithmetic. It has:
//   Options             Its settings, among them `l2`, `grad_sign` and `grad_limit`, which are applied here.
//   kMoments, kScalars  How many arrays, and how many single floats such as a step count, it has for each tensor.
//   Rates, advance      If it has scalars: what it works out from them, once for each tensor and step.
//   step                Updates an element's moments, and returns its new weight.
#pragma once
#include "common/master.h"
#include "common/table.h"

namespace SPEED_TARGET {

struct NoRates {};

template <class Options>
SPEED_INLINE float signed_scale(const Options& options, const float* grad_scale) {
  return (grad_scale ? *grad_scale : 1.0f) * options.grad_sign;
}

// In this order of arguments a NaN passes through, as it does in torch.clamp.
SPEED_INLINE float clamped(float g, float limit) { return smaller(larger(g, -limit), limit); }

// The columns are in the order of `tables` in speed_strategy/ops/optim/update.py.
template <class Rule, class Weight, class Grad, class Moment, class... Remainder>
struct Update {
  using Options = typename Rule::Options;
  using Rates = typename Rule::Rates;
  static constexpr int kWeight = 0, kGrad = 1, kMoment = 2, kScalar = kMoment + Rule::kMoments;
  static constexpr int kRemainder = kScalar + Rule::kScalars, kColumns = kRemainder + int(sizeof...(Remainder));
  static constexpr bool kAdvances = Rule::kScalars > 0;

  template <bool kClampsOrDecaysGrad>
  struct Element {
    Options options;
    Rates rates;
    float scale;

    template <class... Moments>
    SPEED_INLINE void operator()(Weight& weight, const Grad& grad, Remainder&... remainder, Moments&... moments) const {
      const float w = load(weight, remainder...);
      float g = load(grad) * scale;
      if constexpr (kClampsOrDecaysGrad) {
        g = clamped(g, options.grad_limit);
        g = options.l2 != 0.0f ? g + options.l2 * w : g;
      }
      store(weight, remainder..., Rule::step(options, rates, w, g, moments...));
    }
  };

  static SPEED_INLINE Rates advance(const Row<kColumns>& row, const Options& options) {
    if constexpr (Rule::kScalars == 0) {
      return {};
    } else if constexpr (Rule::kScalars == 1) {
      return Rule::advance(options, scalar(row, 0));
    } else {
      return Rule::advance(options, scalar(row, 0), scalar(row, 1));
    }
  }

  static SPEED_INLINE void update(const Chunk<kColumns>& chunk, const Options& options, Rates rates,
                                  const float* grad_scale) {
    const float scale = signed_scale(options, grad_scale);
    // On a CPU the 16-bit formats are short of arithmetic as well as bandwidth, so the usual case gets a leaner loop.
    if (options.l2 == 0.0f && bit_cast<i32>(options.grad_limit) == kInfinity) {
      walk(chunk, Element<false>{options, rates, scale});
    } else {
      walk(chunk, Element<true>{options, rates, scale});
    }
  }

  // Calls f(weight, grad, remainder..., moments...) for each element. Each level of the recursion adds a moment.
  template <class F, class... Moments>
  static SPEED_INLINE void walk(const Chunk<kColumns>& chunk, const F& f, Moments*... moments) {
    if constexpr (int(sizeof...(Moments)) < Rule::kMoments) {
      walk(chunk, f, moments..., chunk.template column<Moment>(kMoment + int(sizeof...(Moments))));
    } else {
      for_each_element(f, chunk.count, chunk.template column<Weight>(kWeight), chunk.template column<const Grad>(kGrad),
                       chunk.template column<Remainder>(kRemainder)..., moments...);
    }
  }

  static SPEED_INLINE float& scalar(const Row<kColumns>& row, int index) {
    return *static_cast<float*>(row.data[kScalar + index]);
  }
};

}  // namespace SPEED_TARGET
