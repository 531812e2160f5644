// Rows of any dtype, worked on as short runs of floats that stay in the cache. Each op chooses their length, Tile.
//
// Converting apart from computing means that an op's loops are compiled once, not for each combination of dtypes.
#pragma once
#include "common/matrix.h"
#include "cpu/loops.h"

#if defined(_M_X64)
#include <xmmintrin.h>
#endif

namespace SPEED_TARGET {

// Elements in a task: enough to hide the cost of handing it out.
constexpr i64 kTaskElements = 1 << 14;

// Up to a tile of adjacent elements of a row.
struct Span {
  i64 row, start, count;

  // The same columns of a vector.
  Span columns() const { return {0, start, count}; }
};

template <i64 Tile, class F>
SPEED_INLINE void for_each_span(i64 row, i64 begin, i64 end, const F& f) {
  for (i64 start = begin; start < end; start += Tile) f(Span{row, start, smaller(Tile, end - start)});
}

// Memory that will be needed soon, asked for a little at a time in the middle of arithmetic. Otherwise the two take
// turns: the work on a span outlasts what the processor prefetches by itself.
class Upcoming {
 public:
  static constexpr i64 kStep = 32;

  // A prefetch never faults, so the span may lie past the end of the matrix. Hence integers, not pointers.
  Upcoming(const Matrix& matrix, i64 row, i64 start)
      : size_(!matrix.data ? 0 : matrix.type == kF32 ? 4 : 2),
        address_(reinterpret_cast<u64>(matrix.data ? matrix.data : this) + (row * matrix.stride + start) * size_) {}

  // The kStep elements from `index` on.
  SPEED_INLINE void request(i64 index) const {
    const u64 first = address_ + index * size_;
    prefetch(reinterpret_cast<const char*>(first));
    prefetch(reinterpret_cast<const char*>(first + kStep / 2 * size_));
  }

 private:
  static SPEED_INLINE void prefetch([[maybe_unused]] const char* address) {
#if defined(__GNUC__) || defined(__clang__)
    __builtin_prefetch(address);
#elif defined(_M_X64)
    _mm_prefetch(address, _MM_HINT_T0);
#endif
  }

  u64 size_, address_;
};

struct TwoUpcoming {
  Upcoming first, second;
  SPEED_INLINE void request(i64 index) const { first.request(index), second.request(index); }
};

// Widens a span of a 16-bit matrix.
void read_narrow(const Matrix& matrix, const Span& span, float* values);

// Rounds floats into a span of a matrix, if the matrix is there.
void write(const Matrix& matrix, const Span& span, const float* values);

// Gives spans of a matrix as floats: fp32 in place, other types through a buffer that keeps the last span.
template <i64 Tile>
class TileReader {
 public:
  // An absent matrix reads as `otherwise`.
  TileReader(const Matrix& matrix, i64 width, float otherwise) : matrix_(matrix) {
    if (!matrix.data) for_each_element([=](float& x) { x = otherwise; }, smaller(width, Tile), buffer_);
  }

  explicit TileReader(const Matrix& matrix) : matrix_(matrix) {}

  const float* operator()(const Span& span) {
    if (!matrix_.data) return buffer_;
    if (matrix_.type == kF32) return matrix_.row<f32>(span.row) + span.start;
    const u16* source = matrix_.row<u16>(span.row) + span.start;
    if (source == held_ && span.count <= held_count_) return buffer_;
    held_ = source;
    held_count_ = span.count;
    read_narrow(matrix_, span, buffer_);
    return buffer_;
  }

 private:
  Matrix matrix_;
  const u16* held_ = nullptr;
  i64 held_count_ = 0;
  alignas(64) float buffer_[Tile];
};

// Where to compute a span before `write`: for fp32 that is the matrix itself.
template <i64 Tile>
class TileDraft {
 public:
  float* operator()(const Matrix& matrix, const Span& span) {
    return matrix.data && matrix.type == kF32 ? matrix.row<f32>(span.row) + span.start : buffer_;
  }

 private:
  alignas(64) float buffer_[Tile];
};

// for_each_element, with a prefetch on the way.
template <class F, class Ahead, class... T>
SPEED_INLINE void map_span(const F f, const Ahead upcoming, i64 count, T*... arrays) {
  i64 i = 0;
  for (; i + Upcoming::kStep <= count; i += Upcoming::kStep) {
    upcoming.request(i);
    for_each_element(f, Upcoming::kStep, (arrays + i)...);
  }
  for_each_element(f, count - i, (arrays + i)...);
}

}  // namespace SPEED_TARGET
