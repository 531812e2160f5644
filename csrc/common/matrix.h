// A tensor seen as rows. speed_strategy/ops/core/tensors.py writes these structs.
#pragma once
#include "common/numeric.h"

namespace SPEED_TARGET {

// The order of KERNEL_DTYPES in speed_strategy/ops/core/tensors.py.
enum ElementType : i64 { kF32, kBf16, kF16 };

// The elements of a row are adjacent. A vector is a matrix of one row, and a tensor that is absent has null data.
struct Matrix {
  void* data;
  i64 stride;
  ElementType type;

  template <class T>
  SPEED_INLINE T* row(i64 index) const {
    return static_cast<T*>(data) + index * stride;
  }

  SPEED_INLINE void set(i64 column, float value) const {
    if (type == kF32) return store(row<f32>(0)[column], value);
    if (type == kBf16) return store(row<bf16>(0)[column], value);
    store(row<f16>(0)[column], value);
  }
};

SPEED_INLINE i64 divide_up(i64 count, i64 size) { return (count + size - 1) / size; }

}  // namespace SPEED_TARGET
