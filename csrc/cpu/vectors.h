// Loops over a span in explicit vectors, for what compilers do badly: they keep a plain loop's running sums in memory,
// and shuffle more than they need to when it reads bf16.
//
// f gets Floats, and then floats for the end of the span. An array that isn't const is passed by reference.
#pragma once
#include "cpu/tiles.h"

#if defined(__GNUC__) && defined(__AVX2__)
#include <immintrin.h>
#endif

namespace SPEED_TARGET {

#if defined(__GNUC__) && defined(__AVX512F__)

using Floats = float __attribute__((vector_size(64)));
SPEED_INLINE Floats load_floats(const bf16* from) {
  const __m256i bits = _mm256_loadu_si256(reinterpret_cast<const __m256i*>(from));
  return Floats(__v16su(_mm512_maskz_cvtepu16_epi32(0xffff, bits)) << 16);
}

#elif defined(__GNUC__) && defined(__AVX2__)

using Floats = float __attribute__((vector_size(32)));
SPEED_INLINE Floats load_floats(const bf16* from) {
  return Floats(_mm256_slli_epi32(_mm256_cvtepu16_epi32(_mm_loadu_si128(reinterpret_cast<const __m128i*>(from))), 16));
}

#elif defined(__GNUC__)

using Floats = float __attribute__((vector_size(16)));
SPEED_INLINE Floats load_floats(const bf16* from) {
  using Words = u32 __attribute__((vector_size(16)));
  u16 __attribute__((vector_size(8))) bits;
  memcpy(&bits, from, sizeof(bits));
  return Floats(__builtin_convertvector(bits, Words) << 16);
}

#else

using Floats = float;
SPEED_INLINE Floats load_floats(const bf16* from) { return load(*from); }

#endif

constexpr int kFloats = sizeof(Floats) / sizeof(float);

SPEED_INLINE Floats load_floats(const float* from) {
  Floats values;
  memcpy(&values, from, sizeof(values));
  return values;
}

// A copy of a vector's worth of an array, written back unless the array is const.
template <class T>
struct HeldFloats {
  T* home;
  Floats values;
  SPEED_INLINE explicit HeldFloats(T* array) : home(array), values(load_floats(array)) {}
  SPEED_INLINE ~HeldFloats() { write_back(home); }
  SPEED_INLINE void write_back(const void*) const {}
  SPEED_INLINE void write_back(float* to) const { memcpy(to, &values, sizeof(values)); }
};

template <class F, class... T>
SPEED_INLINE auto apply_held(const F& f, HeldFloats<T>&&... held) {
  return f(held.values...);
}

SPEED_INLINE float& element(float& x) { return x; }
SPEED_INLINE float element(const float& x) { return x; }
SPEED_INLINE float element(const bf16& x) { return load(x); }

template <class F, class Ahead, class... T>
SPEED_INLINE void map_vectors(const F f, const Ahead upcoming, i64 count, T*... arrays) {
  i64 i = 0;
  for (; i + Upcoming::kStep <= count; i += Upcoming::kStep) {
    upcoming.request(i);
    for (int k = 0; k < Upcoming::kStep; k += kFloats) apply_held(f, HeldFloats<T>(arrays + i + k)...);
  }
  for (; i < count; ++i) f(element(arrays[i])...);
}

// Adds the upper half of the values to the lower until one is left.
template <int Count, class T>
SPEED_INLINE T fold(T* values) {
  if constexpr (Count == 1) {
    return values[0];
  } else {
    for (int i = 0; i < Count / 2; ++i) values[i] += values[i + Count / 2];
    return fold<Count / 2>(values);
  }
}

// Adds to `first` and `second` the sums of the two terms that f(term, term, arrays[i]...) sets, in the same order at
// every vector width. Unlike sum_elements this stays in fp32, which suffices for a span, and is quicker to finish.
template <class F, class Ahead, class... T>
SPEED_INLINE void add_sums(double& first, double& second, const F f, const Ahead upcoming, i64 count, T*... arrays) {
  constexpr int kVectors = Upcoming::kStep / kFloats;
  Floats firsts[kVectors], seconds[kVectors];
  for (int k = 0; k < kVectors; ++k) firsts[k] = seconds[k] = Floats{};
  i64 i = 0;
  for (; i + Upcoming::kStep <= count; i += Upcoming::kStep) {
    upcoming.request(i);
    for (int k = 0; k < kVectors; ++k) {
      Floats one{}, other{};
      apply_held([&](auto&... x) { f(one, other, x...); }, HeldFloats<T>(arrays + i + k * kFloats)...);
      firsts[k] += one;
      seconds[k] += other;
    }
  }
  const auto total = [](const Floats folded) {
    float lanes[kFloats];
    memcpy(lanes, &folded, sizeof(lanes));
    return fold<kFloats>(lanes);
  };
  first += total(fold<kVectors>(firsts));
  second += total(fold<kVectors>(seconds));
  for (; i < count; ++i) {
    float one = 0.0f, other = 0.0f;
    f(one, other, element(arrays[i])...);
    first += one;
    second += other;
  }
}

}  // namespace SPEED_TARGET
