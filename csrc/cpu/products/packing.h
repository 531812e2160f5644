// Copies a piece of an operand into the words that the microkernel reads, whatever its dtype and orientation.
#pragma once
#include "cpu/products/simd.h"

namespace SPEED_TARGET {

// A matrix as *lines* that run along the dimension that is summed over, its *depth*. One of the strides is 1.
struct Operand {
  void* data;
  ElementType type;
  i64 line_stride, depth_stride;

  SPEED_INLINE Operand from(i64 line, i64 depth) const {
    const i64 offset = (line * line_stride + depth * depth_stride) * size_of(type);
    return {static_cast<char*>(data) + offset, type, line_stride, depth_stride};
  }

  template <class T>
  SPEED_INLINE T* line(i64 index) const {
    return static_cast<T*>(data) + index * line_stride;
  }

  SPEED_INLINE Operand transposed() const { return {data, type, depth_stride, line_stride}; }
};

SPEED_INLINE i64 steps_in(i64 depth, bool pairs) { return pairs ? divide_up(depth, 2) : depth; }

// Both fill whole vectors, with zeros after the end, so the stride is a multiple of kLanes.

// A left operand: a row for each line.
void pack_left(Operand from, i64 lines, i64 depth, bool pairs, Words to);

// A right operand: a row for each step.
void pack_right(Operand from, i64 lines, i64 depth, bool pairs, Words to);

}  // namespace SPEED_TARGET
