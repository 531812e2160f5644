#include "cpu/tiles.h"

#if defined(__AVX2__)
#include <immintrin.h>
#endif

namespace SPEED_TARGET {
namespace {

template <class T>
void widen(const T* from, float* to, i64 count) {
  for_each_element([](const T& x, float& y) { y = load(x); }, count, from, to);
}

template <class T>
void narrow(const float* from, T* to, i64 count) {
  for_each_element([](const float& x, T& y) { store(y, x); }, count, from, to);
}

#if defined(__AVX2__)

// The F16C instructions round as numeric.h does, in a tenth of the steps.
void widen(const f16* from, float* to, i64 count) {
  i64 i = 0;
  for (; i + 8 <= count; i += 8) {
    _mm256_storeu_ps(to + i, _mm256_cvtph_ps(_mm_loadu_si128(reinterpret_cast<const __m128i*>(from + i))));
  }
  for (; i < count; ++i) to[i] = load(from[i]);
}

void narrow(const float* from, f16* to, i64 count) {
  i64 i = 0;
  for (; i + 8 <= count; i += 8) {
    const __m128i halves = _mm256_cvtps_ph(_mm256_loadu_ps(from + i), _MM_FROUND_TO_NEAREST_INT);
    _mm_storeu_si128(reinterpret_cast<__m128i*>(to + i), halves);
  }
  for (; i < count; ++i) store(to[i], from[i]);
}

#endif

// In 16-bit lanes, which takes about half the steps that compilers find. The average adds one, and keeps the carry of
// low + 0x7fff + (high & 1) as its top bit.
#if defined(__AVX512F__)

void narrow(const float* from, bf16* to, i64 count) {
  alignas(64) static constexpr u16 kLowHalves[32] = {0,  2,  4,  6,  8,  10, 12, 14, 16, 18, 20, 22, 24, 26, 28, 30,
                                                     32, 34, 36, 38, 40, 42, 44, 46, 48, 50, 52, 54, 56, 58, 60, 62};
  const __m512i one = _mm512_set1_epi16(1), lows = _mm512_load_si512(kLowHalves), highs = _mm512_add_epi16(lows, one);
  __mmask16 no_nan = 0xffff;
  i64 i = 0;
  for (; i + 32 <= count; i += 32) {
    const __m512 first = _mm512_loadu_ps(from + i), second = _mm512_loadu_ps(from + i + 16);
    no_nan &= _mm512_cmp_ps_mask(first, second, _CMP_ORD_Q);
    const __m512i a = _mm512_castps_si512(first), b = _mm512_castps_si512(second);
    const __m512i low = _mm512_permutex2var_epi16(a, lows, b), high = _mm512_permutex2var_epi16(a, highs, b);
    const __m512i bias = _mm512_or_si512(_mm512_and_si512(high, one), _mm512_set1_epi16(0x7ffe));
    _mm512_storeu_si512(to + i, _mm512_add_epi16(high, _mm512_srli_epi16(_mm512_avg_epu16(low, bias), 15)));
  }
  if (no_nan != 0xffff) i = 0;
  narrow<bf16>(from + i, to + i, count - i);
}

#elif defined(__AVX2__)

void narrow(const float* from, bf16* to, i64 count) {
  const __m256i low_halves_first = _mm256_setr_epi8(0, 1, 4, 5, 8, 9, 12, 13, 2, 3, 6, 7, 10, 11, 14, 15,  //
                                                    0, 1, 4, 5, 8, 9, 12, 13, 2, 3, 6, 7, 10, 11, 14, 15);
  __m256 any_nan = _mm256_setzero_ps();
  i64 i = 0;
  for (; i + 16 <= count; i += 16) {
    const __m256 first = _mm256_loadu_ps(from + i), second = _mm256_loadu_ps(from + i + 8);
    any_nan = _mm256_or_ps(any_nan, _mm256_cmp_ps(first, second, _CMP_UNORD_Q));
    const __m256i a = _mm256_shuffle_epi8(_mm256_castps_si256(first), low_halves_first);
    const __m256i b = _mm256_shuffle_epi8(_mm256_castps_si256(second), low_halves_first);
    const __m256i low = _mm256_unpacklo_epi64(a, b), high = _mm256_unpackhi_epi64(a, b);
    const __m256i bias = _mm256_or_si256(_mm256_and_si256(high, _mm256_set1_epi16(1)), _mm256_set1_epi16(0x7ffe));
    const __m256i rounded = _mm256_add_epi16(high, _mm256_srli_epi16(_mm256_avg_epu16(low, bias), 15));
    _mm256_storeu_si256(reinterpret_cast<__m256i*>(to + i), _mm256_permute4x64_epi64(rounded, 0xd8));
  }
  if (_mm256_movemask_ps(any_nan)) i = 0;
  narrow<bf16>(from + i, to + i, count - i);
}

#endif

}  // namespace

void read_narrow(const Matrix& matrix, const Span& span, float* values) {
  if (matrix.type == kBf16) return widen(matrix.row<const bf16>(span.row) + span.start, values, span.count);
  widen(matrix.row<const f16>(span.row) + span.start, values, span.count);
}

void write(const Matrix& matrix, const Span& span, const float* values) {
  if (!matrix.data) return;
  if (matrix.type == kBf16) return narrow(values, matrix.row<bf16>(span.row) + span.start, span.count);
  if (matrix.type == kF16) return narrow(values, matrix.row<f16>(span.row) + span.start, span.count);
  float* target = matrix.row<f32>(span.row) + span.start;
  if (target != values) memcpy(target, values, size_t(span.count) * sizeof(float));
}

}  // namespace SPEED_TARGET
