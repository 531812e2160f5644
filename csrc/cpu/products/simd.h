// One vocabulary for AVX2 and AVX-512, in intrinsics that every compiler has. Only those two build this folder.
//
// A *word* is 32 bits of an operand: one float, or with `Pairs` two bf16 numbers that follow each other in the sum.
// Words are kept in arrays of float either way. A *step* multiplies one word of each operand.
#pragma once
#if defined(__GNUC__) && !defined(__clang__)
// GCC 12 warns of the undefined values that its own intrinsics start from.
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#pragma GCC diagnostic ignored "-Wuninitialized"
// GCC 9 warns of parameters that only a discarded branch uses.
#pragma GCC diagnostic ignored "-Wunused-but-set-parameter"
#endif
#include <immintrin.h>

#include "common/matrix.h"

#if defined(__GNUC__) || defined(__clang__)
#define SPEED_UNROLL _Pragma("GCC unroll 16")
#else
#define SPEED_UNROLL
#endif

namespace SPEED_TARGET {

#if defined(__AVX512F__)

using Vec = __m512;
using Ints = __m512i;
constexpr int kLanes = 16;

SPEED_INLINE Vec splat(float x) { return _mm512_set1_ps(x); }
SPEED_INLINE Vec load_vec(const float* from) { return _mm512_loadu_ps(from); }
SPEED_INLINE void store_vec(float* to, Vec x) { _mm512_storeu_ps(to, x); }
SPEED_INLINE Vec add(Vec a, Vec b) { return _mm512_add_ps(a, b); }
SPEED_INLINE Vec sub(Vec a, Vec b) { return _mm512_sub_ps(a, b); }
SPEED_INLINE Vec mul(Vec a, Vec b) { return _mm512_mul_ps(a, b); }
SPEED_INLINE Vec div(Vec a, Vec b) { return _mm512_div_ps(a, b); }
SPEED_INLINE Vec fused(Vec a, Vec b, Vec sum) { return _mm512_fmadd_ps(a, b, sum); }
// These two give `b` if either is NaN.
SPEED_INLINE Vec maximum(Vec a, Vec b) { return _mm512_max_ps(a, b); }
SPEED_INLINE Vec minimum(Vec a, Vec b) { return _mm512_min_ps(a, b); }
SPEED_INLINE Vec shifted_to_exponent(Vec x) {
  return _mm512_castsi512_ps(_mm512_slli_epi32(_mm512_castps_si512(x), 23));
}

// A bit for each lane in which the comparison holds.
template <int Comparison>
SPEED_INLINE u32 lanes_where(Vec a, Vec b) {
  return _mm512_cmp_ps_mask(a, b, Comparison);
}

// `inside` in the lanes whose range, from `starts` up to `ends`, has the index.
SPEED_INLINE Vec within(i32 index, const i32* starts, const i32* ends, Vec inside, Vec outside) {
  const Ints each = _mm512_set1_epi32(index);
  const __mmask16 begun = _mm512_cmpge_epi32_mask(each, _mm512_loadu_si512(starts));
  return _mm512_mask_blend_ps(_mm512_mask_cmplt_epi32_mask(begun, each, _mm512_loadu_si512(ends)), outside, inside);
}

// The loads and stores below touch `count` elements, or a vector's worth if that is fewer. Other lanes read as zero.
SPEED_INLINE __mmask16 first_lanes(i64 count) { return __mmask16(count >= kLanes ? 0xffff : (1u << count) - 1); }

SPEED_INLINE Ints load_halves(const void* from, i64 count) {
  return _mm512_cvtepu16_epi32(_mm256_maskz_loadu_epi16(first_lanes(count), from));
}

SPEED_INLINE Vec load_some(const f32* from, i64 count) { return _mm512_maskz_loadu_ps(first_lanes(count), from); }
SPEED_INLINE Vec load_some(const bf16* from, i64 count) {
  return _mm512_castsi512_ps(_mm512_slli_epi32(load_halves(from, count), 16));
}
SPEED_INLINE Vec load_some(const f16* from, i64 count) {
  return _mm512_cvtph_ps(_mm256_maskz_loadu_epi16(first_lanes(count), from));
}
// A boolean mask as the bias that it stands for.
SPEED_INLINE Vec load_some(const u8* from, i64 count) {
  const __mmask16 lanes = first_lanes(count);
  const __mmask16 hidden = _mm_mask_cmpeq_epi8_mask(lanes, _mm_maskz_loadu_epi8(lanes, from), _mm_setzero_si128());
  return _mm512_maskz_mov_ps(hidden, splat(-INFINITY));
}

SPEED_INLINE void store_some(f32* to, Vec x, i64 count) { _mm512_mask_storeu_ps(to, first_lanes(count), x); }
SPEED_INLINE void store_some(bf16* to, Vec x, i64 count) {
  const Ints bits = _mm512_castps_si512(x), odd = _mm512_and_si512(_mm512_srli_epi32(bits, 16), _mm512_set1_epi32(1));
  const Ints rounded = _mm512_add_epi32(_mm512_add_epi32(bits, _mm512_set1_epi32(0x7fff)), odd);
  const Ints kept = _mm512_mask_blend_epi32(_mm512_cmp_ps_mask(x, x, _CMP_UNORD_Q), rounded, _mm512_set1_epi32(kNan));
  _mm256_mask_storeu_epi16(to, first_lanes(count), _mm512_cvtepi32_epi16(_mm512_srli_epi32(kept, 16)));
}
SPEED_INLINE void store_some(f16* to, Vec x, i64 count) {
  _mm256_mask_storeu_epi16(to, first_lanes(count), _mm512_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
}

SPEED_INLINE Vec low_words(Vec a, Vec b) { return _mm512_unpacklo_ps(a, b); }
SPEED_INLINE Vec high_words(Vec a, Vec b) { return _mm512_unpackhi_ps(a, b); }
SPEED_INLINE Vec low_twos(Vec a, Vec b) { return _mm512_shuffle_ps(a, b, 0x44); }
SPEED_INLINE Vec high_twos(Vec a, Vec b) { return _mm512_shuffle_ps(a, b, 0xee); }
SPEED_INLINE Vec even_fours(Vec a, Vec b) { return _mm512_shuffle_f32x4(a, b, 0x88); }
SPEED_INLINE Vec odd_fours(Vec a, Vec b) { return _mm512_shuffle_f32x4(a, b, 0xdd); }

#else

using Vec = __m256;
using Ints = __m256i;
constexpr int kLanes = 8;

SPEED_INLINE Vec splat(float x) { return _mm256_set1_ps(x); }
SPEED_INLINE Vec load_vec(const float* from) { return _mm256_loadu_ps(from); }
SPEED_INLINE void store_vec(float* to, Vec x) { _mm256_storeu_ps(to, x); }
SPEED_INLINE Vec add(Vec a, Vec b) { return _mm256_add_ps(a, b); }
SPEED_INLINE Vec sub(Vec a, Vec b) { return _mm256_sub_ps(a, b); }
SPEED_INLINE Vec mul(Vec a, Vec b) { return _mm256_mul_ps(a, b); }
SPEED_INLINE Vec div(Vec a, Vec b) { return _mm256_div_ps(a, b); }
SPEED_INLINE Vec fused(Vec a, Vec b, Vec sum) { return _mm256_fmadd_ps(a, b, sum); }
SPEED_INLINE Vec maximum(Vec a, Vec b) { return _mm256_max_ps(a, b); }
SPEED_INLINE Vec minimum(Vec a, Vec b) { return _mm256_min_ps(a, b); }
SPEED_INLINE Vec shifted_to_exponent(Vec x) {
  return _mm256_castsi256_ps(_mm256_slli_epi32(_mm256_castps_si256(x), 23));
}

template <int Comparison>
SPEED_INLINE u32 lanes_where(Vec a, Vec b) {
  return u32(_mm256_movemask_ps(_mm256_cmp_ps(a, b, Comparison)));
}

SPEED_INLINE Vec within(i32 index, const i32* starts, const i32* ends, Vec inside, Vec outside) {
  const Ints each = _mm256_set1_epi32(index);
  const Ints early = _mm256_cmpgt_epi32(_mm256_loadu_si256(reinterpret_cast<const Ints*>(starts)), each);
  const Ints unfinished = _mm256_cmpgt_epi32(_mm256_loadu_si256(reinterpret_cast<const Ints*>(ends)), each);
  return _mm256_blendv_ps(outside, inside, _mm256_castsi256_ps(_mm256_andnot_si256(early, unfinished)));
}

// AVX2 has no masks for elements of 16 bits, so the end of a row goes through a copy.
template <class Register, class T>
SPEED_INLINE Register load_bits(const T* from, i64 count) {
  if (count >= kLanes) {
    Register whole{};
    memcpy(&whole, from, kLanes * sizeof(T));
    return whole;
  }
  Register part{};
  memcpy(&part, from, size_t(count) * sizeof(T));
  return part;
}

template <class Register, class T>
SPEED_INLINE void store_bits(T* to, Register bits, i64 count) {
  if (count >= kLanes) return void(memcpy(to, &bits, sizeof(bits)));
  const Register part[1] = {bits};
  memcpy(to, part, size_t(count) * sizeof(T));
}

SPEED_INLINE Vec load_some(const f32* from, i64 count) { return load_bits<Vec>(from, count); }
SPEED_INLINE Vec load_some(const bf16* from, i64 count) {
  return _mm256_castsi256_ps(_mm256_slli_epi32(_mm256_cvtepu16_epi32(load_bits<__m128i>(from, count)), 16));
}
SPEED_INLINE Vec load_some(const f16* from, i64 count) { return _mm256_cvtph_ps(load_bits<__m128i>(from, count)); }
SPEED_INLINE Vec load_some(const u8* from, i64 count) {
  const Ints hidden = _mm256_cmpeq_epi32(_mm256_cvtepu8_epi32(load_bits<__m128i>(from, count)), _mm256_setzero_si256());
  const Ints there = _mm256_cmpgt_epi32(_mm256_set1_epi32(i32(smaller<i64>(count, kLanes))),
                                        _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7));
  return _mm256_and_ps(_mm256_castsi256_ps(_mm256_and_si256(hidden, there)), splat(-INFINITY));
}

SPEED_INLINE void store_some(f32* to, Vec x, i64 count) { store_bits(to, x, count); }
SPEED_INLINE void store_some(bf16* to, Vec x, i64 count) {
  const Vec nan = _mm256_castsi256_ps(_mm256_set1_epi32(kNan));
  const Ints bits = _mm256_castps_si256(_mm256_blendv_ps(x, nan, _mm256_cmp_ps(x, x, _CMP_UNORD_Q)));
  const Ints odd = _mm256_and_si256(_mm256_srli_epi32(bits, 16), _mm256_set1_epi32(1));
  const Ints high = _mm256_srli_epi32(_mm256_add_epi32(_mm256_add_epi32(bits, _mm256_set1_epi32(0x7fff)), odd), 16);
  store_bits(to, _mm_packus_epi32(_mm256_castsi256_si128(high), _mm256_extracti128_si256(high, 1)), count);
}
SPEED_INLINE void store_some(f16* to, Vec x, i64 count) {
  store_bits(to, _mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT), count);
}

SPEED_INLINE Vec low_words(Vec a, Vec b) { return _mm256_unpacklo_ps(a, b); }
SPEED_INLINE Vec high_words(Vec a, Vec b) { return _mm256_unpackhi_ps(a, b); }
SPEED_INLINE Vec low_twos(Vec a, Vec b) { return _mm256_shuffle_ps(a, b, 0x44); }
SPEED_INLINE Vec high_twos(Vec a, Vec b) { return _mm256_shuffle_ps(a, b, 0xee); }
SPEED_INLINE Vec even_fours(Vec a, Vec b) { return _mm256_permute2f128_ps(a, b, 0x20); }
SPEED_INLINE Vec odd_fours(Vec a, Vec b) { return _mm256_permute2f128_ps(a, b, 0x31); }

#endif

#if defined(__AVX512BF16__)

constexpr bool kHasPairs = true;

SPEED_INLINE Vec fused_pairs(Vec a, Vec b, Vec sum) { return _mm512_dpbf16_ps(sum, __m512bh(a), __m512bh(b)); }

// Adjacent elements as pairs. `count` is in elements.
SPEED_INLINE Vec load_pairs(const bf16* from, i64 count) {
  return Vec(_mm512_maskz_loadu_epi16(__mmask32(count >= 2 * kLanes ? ~0u : (1u << count) - 1), from));
}

// A pair from each place in two rows. A second row that is null has zeros.
SPEED_INLINE Vec load_pairs(const bf16* first, const bf16* second, i64 count) {
  if (!second) return Vec(load_halves(first, count));
  return Vec(_mm512_or_si512(load_halves(first, count), _mm512_slli_epi32(load_halves(second, count), 16)));
}

// Both vectors in bf16, one after the other.
SPEED_INLINE Vec round_both(Vec first, Vec second) { return Vec(_mm512_cvtne2ps_pbh(second, first)); }

SPEED_INLINE void store_halves(float* first, float* second, Vec both) {
  _mm256_storeu_ps(first, _mm512_castps512_ps256(both));
  _mm256_storeu_ps(second, _mm512_extractf32x8_ps(both, 1));
}

SPEED_INLINE Vec interleave_halves(Vec both) {
  const Ints places = _mm512_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15);
  const Ints order =
      _mm512_add_epi32(_mm512_mullo_epi32(places, _mm512_set1_epi32(0x10001)), _mm512_set1_epi32(16 << 16));
  return Vec(_mm512_permutexvar_epi16(order, Ints(both)));
}

#else

// Declared for the templates that name them, which are then never instantiated with `Pairs`.
constexpr bool kHasPairs = false;
Vec fused_pairs(Vec a, Vec b, Vec sum);
Vec load_pairs(const bf16* from, i64 count);
Vec load_pairs(const bf16* first, const bf16* second, i64 count);
Vec round_both(Vec first, Vec second);
void store_halves(float* first, float* second, Vec both);
Vec interleave_halves(Vec both);

#endif

SPEED_INLINE void transpose(Vec (&x)[kLanes]) {
  SPEED_UNROLL
  for (int i = 0; i < kLanes; i += 4) {
    const Vec a = low_words(x[i], x[i + 1]), b = high_words(x[i], x[i + 1]);
    const Vec c = low_words(x[i + 2], x[i + 3]), d = high_words(x[i + 2], x[i + 3]);
    x[i] = low_twos(a, c), x[i + 1] = high_twos(a, c), x[i + 2] = low_twos(b, d), x[i + 3] = high_twos(b, d);
  }
  SPEED_UNROLL
  for (int apart = 4; apart < kLanes; apart *= 2) {
    SPEED_UNROLL
    for (int pair = 0; pair < kLanes / 2; ++pair) {
      const int i = pair / apart * 2 * apart + pair % apart;
      const Vec even = even_fours(x[i], x[i + apart]), odd = odd_fours(x[i], x[i + apart]);
      x[i] = even, x[i + apart] = odd;
    }
  }
}

// e to the x, for x that isn't far above zero: fast_exp2 of common/functions.h, with fused multiply-adds.
SPEED_INLINE Vec exponential(Vec x) {
  const Vec rounder = splat(0x1.8p23f + 127);
  x = minimum(splat(128.0f), maximum(splat(-127.0f), mul(x, splat(1.44269504f))));
  const Vec shifted = add(x, rounder), r = sub(x, sub(shifted, rounder));
  Vec power = fused(splat(0.000153533746f), r, splat(0.0013398879f));
  power = fused(fused(power, r, splat(0.00961843735f)), r, splat(0.0555033246f));
  power = fused(fused(power, r, splat(0.240226479f)), r, splat(0.693147203f));
  return mul(fused(power, r, splat(1.0f)), shifted_to_exponent(shifted));
}

SPEED_INLINE i64 round_up(i64 count, i64 multiple) { return divide_up(count, multiple) * multiple; }

// Rows of words.
struct Words {
  float* data;
  i64 stride;

  SPEED_INLINE float* row(i64 index) const { return data + index * stride; }
  SPEED_INLINE Words from(i64 index, i64 word) const { return {row(index) + word, stride}; }
  SPEED_INLINE void clear(i64 rows) const { memset(data, 0, size_t(rows * stride) * sizeof(float)); }
};

// A boolean tensor's code, after those of common/matrix.h.
constexpr ElementType kBool = ElementType(3);

SPEED_INLINE i64 size_of(ElementType type) { return type == kF32 ? 4 : type == kBool ? 1 : 2; }

// Calls f with a value of the type, which is one of the three that hold numbers.
template <class F>
SPEED_INLINE void with_type(ElementType type, const F& f) {
  if (type == kF32) return f(f32());
  if (type == kBf16) return f(bf16());
  f(f16());
}

}  // namespace SPEED_TARGET
