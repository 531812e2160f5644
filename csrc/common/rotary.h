// The arguments of the rotary kernel, which speed_strategy/ops/rotation.py describes.
#pragma once
#include "common/matrix.h"

namespace SPEED_TARGET {

// [batch, heads, sequence, width], with the last dimension adjacent in memory. cos and sin have one head.
struct Heads {
  void* data;
  ElementType type;
  i64 batch_stride, head_stride, position_stride;

  // The heads of one token.
  SPEED_INLINE Matrix at(i64 batch, i64 position) const {
    const i64 offset = batch * batch_stride + position * position_stride;
    return {static_cast<char*>(data) + offset * (type == kF32 ? 4 : 2), head_stride, type};
  }
};

// With halves 1 and 2, the op is y1 = x1 cos1 - x2 sin1 and y2 = x2 cos2 + x1 sin2. Its gradient is the transpose of
// that: the same with sin1 and sin2 exchanged and negated.
struct Rotary {
  Heads query, key, cos, sin, new_query, new_key;
  i64 tokens, length, query_heads, key_heads, half, transposed;
};

}  // namespace SPEED_TARGET
