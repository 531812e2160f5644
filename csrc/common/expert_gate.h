// The gate between an expert's two products, times the weight that the router gave the row.
#pragma once
#include "common/activation.h"

namespace SPEED_TARGET {

// speed_strategy/ops/experts/gate.py writes this struct. The matrices are contiguous, and have one dtype.
struct ExpertGate {
  const void* both;  // [rows, 2 * width]
  const float* scales;
  void* output;      // [rows, width], or null.
  const void* grad;  // That of the output. If it is null, so are the next two.
  void* grad_both;
  float* grad_scales;
  i64 rows, width, kind, interleaved;
  float limit, sharpness, shift;
  float edge;  // What lies beyond it is clamped to the limit, and gets no gradient.
};

// The unscaled value, and its derivatives.
struct Gated {
  float value, by_gate, by_up;
};

struct GateShape {
  float limit, edge, sharpness, softness, shift;

  SPEED_INLINE explicit GateShape(const ExpertGate& a)
      : limit(a.limit), edge(a.edge), sharpness(a.sharpness), softness(1.0f / a.sharpness), shift(a.shift) {}

  // The comparisons keep a NaN.
  template <i64 Kind>
  SPEED_INLINE Gated at(float gate, float up) const {
    const bool closed = gate > edge, high = up > edge, low = up < -edge;
    const Activated activated = activate<Kind>(sharpness * (closed ? limit : gate));
    const float opening = activated.value * softness, factor = (high ? limit : low ? -limit : up) + shift;
    const float by_gate = activated.slope * factor;
    return {opening * factor, closed ? 0.0f : by_gate, high | low ? 0.0f : opening};
  }
};

}  // namespace SPEED_TARGET
