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

// Asks for a piece of an operand, a few cache lines at each of so many turns, so that it arrives during arithmetic.
// Hardware doesn't foresee the short rows of a panel or a head.
class Prefetcher {
 public:
  SPEED_INLINE Prefetcher(Operand from, i64 lines, i64 depth, i64 turns)
      : row_(static_cast<const char*>(from.data)),
        rows_(from.depth_stride == 1 ? lines : depth),
        bytes_((from.depth_stride == 1 ? depth : lines) * size_of(from.type)),
        stride_((from.depth_stride == 1 ? from.line_stride : from.depth_stride) * size_of(from.type)),
        each_turn_(divide_up(rows_, turns)) {}

  SPEED_INLINE void take_turn() {
    for (i64 count = smaller(each_turn_, rows_); count > 0; --count, --rows_, row_ += stride_) {
      for (i64 offset = 0; offset < bytes_; offset += 64) _mm_prefetch(row_ + offset, _MM_HINT_T0);
    }
  }

 private:
  const char* row_;
  i64 rows_, bytes_, stride_, each_turn_;
};

SPEED_INLINE void prefetch(Operand from, i64 lines, i64 depth) { Prefetcher(from, lines, depth, 1).take_turn(); }

SPEED_INLINE i64 steps_in(i64 depth, bool pairs) { return pairs ? divide_up(depth, 2) : depth; }

// Both fill whole vectors, with zeros after the end, so the stride is a multiple of kLanes.

// A left operand: a row for each line.
void pack_left(Operand from, i64 lines, i64 depth, bool pairs, Words to);

// A right operand: a row for each step.
void pack_right(Operand from, i64 lines, i64 depth, bool pairs, Words to);

}  // namespace SPEED_TARGET
