// Loops over rows of logits.
#pragma once
#include "cpu/loops.h"

namespace SPEED_TARGET {

// Calls f(row) in parallel. A row is never split, so its sums don't depend on the threads, and it stays in one core's
// cache.
template <class F>
void for_each_row(i64 threads, i64 count, i64 classes, const F& f) {
  constexpr i64 kLogitsInTask = 1 << 15;
  const i64 step = larger<i64>(1, kLogitsInTask / classes);
  parallel_for(threads, (count + step - 1) / step, [&](i64 task) {
    for (i64 row = task * step; row < smaller(count, (task + 1) * step); ++row) f(row);
  });
}

// Flips the magnitude of negative floats, which then compare as integers do. It is its own inverse.
template <class Bits>
SPEED_INLINE Bits ordered(Bits bits) {
  constexpr int kSignBit = 8 * sizeof(Bits) - 1;
  return Bits(bits ^ ((bits >> kSignBit) & Bits((1u << kSignBit) - 1)));
}

SPEED_INLINE i32 bits_of(const f32& x) { return bit_cast<i32>(x); }
SPEED_INLINE i16 bits_of(const bf16& x) { return i16(x.bits); }
SPEED_INLINE i16 bits_of(const f16& x) { return i16(x.bits); }

// Compilers vectorise a maximum of integers, but not of floats. It may miss a NaN, which shows up in the sum instead.
template <class T>
SPEED_INLINE float largest(const T* values, i64 count) {
  auto result = ordered(bits_of(values[0]));
  for (i64 i = 0; i < count; ++i) result = larger(result, ordered(bits_of(values[i])));
  return load(bit_cast<T>(ordered(result)));
}

// The sum of f(arrays[i]...) in a fixed order. Unlike sum_elements, it vectorises all of a short row.
template <class F, class... T>
SPEED_INLINE double sum_row(const F f, i64 count, const T*... arrays) {
  constexpr int kLanes = 16, kTile = 16 * kLanes;
  double total = 0.0;
  for (i64 start = 0; start < count; start += kTile) {
    const int length = int(smaller<i64>(kTile, count - start));
    float terms[kTile + kLanes], lanes[kLanes] = {};
    for (int lane = 0; lane < kLanes; ++lane) terms[length + lane] = 0.0f;
    for_each_element([f](float& term, const T&... x) { term = f(x...); }, length, terms, (arrays + start)...);
    for (int i = 0; i < length; i += kLanes) {
      for (int lane = 0; lane < kLanes; ++lane) lanes[lane] += terms[i + lane];
    }
    double parts[4];
    for (int i = 0; i < 4; ++i) parts[i] = (double(lanes[i]) + lanes[i + 4]) + (double(lanes[i + 8]) + lanes[i + 12]);
    total += (parts[0] + parts[2]) + (parts[1] + parts[3]);
  }
  return total;
}

}  // namespace SPEED_TARGET
