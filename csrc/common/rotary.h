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

// The bits of a layout, as in speed_strategy/ops/rotation.py. With none, all of each head is rotated, and in
// every tensor a pair is column i of each half.
constexpr int kTransposed = 1, kInterleavedInput = 2, kInterleavedOutput = 4, kInterleavedAngles = 8;
constexpr int kSharedAngles = 16, kPassesAfter = 32, kPassesBefore = 64;

// For a pair (x1, x2), the op is y1 = x1 cos1 - x2 sin1 and y2 = x2 cos2 + x1 sin2. Its gradient is the transpose of
// that: the same with sin1 and sin2 exchanged and negated.
struct Rotary {
  Heads query, key, cos, sin, new_query, new_key;
  i64 tokens, length, query_heads, key_heads, pairs, layout;
  i64 passed;  // The columns of a head that are only copied.
};

}  // namespace SPEED_TARGET
