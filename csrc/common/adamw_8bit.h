// AdamW on moments that are stored in 8 bits. speed_strategy/ops/optim/block_codes.py defines the format.
#pragma once
#include "common/adamw.h"

namespace SPEED_TARGET {

constexpr int kBlock = 64;
constexpr float kSignedLevels = 127.0f, kUnsignedLevels = 255.0f, kSmallestScale = 1e-30f;

struct Adam8bit : Adam {
  // The codes and the scales of the first moment, then those of the second one's root.
  static constexpr int kMoments = 4;

  struct Rates {
    Adam::Rates adam;
    float dither;
  };

  static SPEED_INLINE Rates advance(const Options& options, float& step) {
    const Adam::Rates adam = Adam::advance(options, step);
    const double turns = step * 0.6180339887498949;
    return {adam, float(turns - floor(turns))};
  }

  static SPEED_INLINE float step(const Options& options, Rates rates, float w, float g, float& m, float& v) {
    return Adam::step(options, rates.adam, w, g, m, v);
  }
};

// The bits of magnitudes are in the order of their values, with NaN last. Unlike floats, their maximum vectorises.
SPEED_INLINE i32 magnitude_bits(float value) { return bit_cast<i32>(value) & kMagnitude; }
SPEED_INLINE float scale_for(i32 largest) { return bit_cast<float>(larger(largest, magnitude_bits(kSmallestScale))); }

struct Encode {
  float m_inverse, root_inverse, dither;

  SPEED_INLINE i32 code(float fraction, float levels) const {
    return i32(smaller(levels, levels * sqrtf(fraction) + dither));
  }

  SPEED_INLINE void operator()(i8& m_code, u8& root_code, const float& m, const float& root) const {
    const i32 magnitude = code(fabsf(m) * m_inverse, kSignedLevels);
    m_code = i8(m < 0.0f ? -magnitude : magnitude);
    root_code = u8(larger(code(root * root_inverse, kUnsignedLevels), i32(root > 0.0f)));
  }
};

// Each device derives from this, and adds the `update` that walks a chunk's blocks.
template <class Rule, class Weight, class Grad, class Moment, class... Remainder>
struct Blocks : Update<Rule, Weight, Grad, Moment, Remainder...> {
  using Base = Update<Rule, Weight, Grad, Moment, Remainder...>;
  using Element = typename Base::template Element<true>;
  static constexpr int kMCodes = Base::kMoment, kMScales = kMCodes + 1, kRootCodes = kMCodes + 2;
  static constexpr int kRootScales = kMCodes + 3;

  // Updates the weight, and leaves the new moments, as yet unrounded, in `m` and `root`.
  struct Step {
    Element element;
    float m_scale, root_scale;

    SPEED_INLINE void operator()(Weight& weight, const Grad& grad, const i8& m_code, const u8& root_code, float& m,
                                 float& root, Remainder&... remainder) const {
      const float m_level = m_code, root_level = root_code;
      const float before = root_level * root_level * (root_scale * (1.0f / (kUnsignedLevels * kUnsignedLevels)));
      float first = m_level * fabsf(m_level) * (m_scale * (1.0f / (kSignedLevels * kSignedLevels)));
      float second = before * before;
      element(weight, grad, remainder..., first, second);
      m = first;
      root = sqrtf(second);
    }
  };

  // The scale of the block that holds the chunk's element `index`.
  static SPEED_INLINE float& scale(const Chunk<Base::kColumns>& chunk, int column, int index) {
    return static_cast<float*>(chunk.row.data[column])[(chunk.start + index) / kBlock];
  }
};

}  // namespace SPEED_TARGET
