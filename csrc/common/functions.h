// Transcendental functions of a float. A call to libm would keep a CPU loop from vectorising, so there they are plain
// arithmetic without branches. A GPU has instructions for the hard parts. NaN gives NaN in all of them.
//
// The polynomials are minimax fits over the ranges that their comments name.
#pragma once
#include "common/numeric.h"

namespace SPEED_TARGET {

constexpr float kLog2E = 1.44269504f;

SPEED_INLINE float infinity() { return bit_cast<float>(kInfinity); }

#if defined(__CUDACC_RTC__)

SPEED_INLINE float hardware_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

SPEED_INLINE float hardware_reciprocal(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

#endif

#if defined(SPEED_GPU)
SPEED_INLINE float multiply_add(float a, float b, float c) { return fmaf(a, b, c); }
SPEED_INLINE float quotient(float a, float b) { return a * hardware_reciprocal(b); }
#else
// Not fused, so that instruction sets with and without that instruction give the same bits.
template <class A, class B, class C>
SPEED_INLINE auto multiply_add(A a, B b, C c) {
  return a * b + c;
}
SPEED_INLINE float quotient(float a, float b) { return a / b; }
#endif

SPEED_INLINE float reciprocal(float x) { return quotient(1.0f, x); }

// The coefficients run from the constant term up.
template <class... Higher>
SPEED_INLINE float polynomial([[maybe_unused]] float x, float lowest, Higher... higher) {
  if constexpr (sizeof...(higher) == 0) {
    return lowest;
  } else {
    return multiply_add(polynomial(x, higher...), x, lowest);
  }
}

#if defined(SPEED_GPU)

SPEED_INLINE float fast_exp2(float x) { return hardware_exp2(x); }

// The relative error is about 2 + |x| units in the last place: negligible beside 1 for x <= 0, as in a softmax.
SPEED_INLINE float fast_exp(float x) { return hardware_exp2(x * kLog2E); }
SPEED_INLINE float fast_log(float x) { return logf(x); }
SPEED_INLINE float fast_tanh(float x) { return tanhf(x); }

#else

// ln 2 in two parts. The first has so few bits that its product with any exponent is exact.
constexpr float kLn2High = 0.693359375f, kLn2Low = -2.12194440e-4f;

// Cheaper than fast_exp, for where the argument has been rounded anyway. It is 0 below -126.5 and infinite from 127.5.
SPEED_INLINE float fast_exp2(float x) {
  // Floats of this size are whole numbers, so the addition rounds, and leaves a biased exponent in the low bits.
  constexpr float kRounder = 0x1.8p23f + 127;
  // In this order of arguments a NaN passes through.
  x = smaller(larger(x, -127.0f), 128.0f);
  const float shifted = x + kRounder;
  // |r| <= 1 / 2.
  const float r = x - (shifted - kRounder);
  const float power =
      polynomial(r, 1.0f, 0.693147203f, 0.240226479f, 0.0555033246f, 0.00961843735f, 0.0013398879f, 0.000153533746f);
  return power * bit_cast<float>(bit_cast<u32>(shifted) << 23);
}

// Results below the smallest normal float are zero: subnormals take a slow path on many CPUs.
SPEED_INLINE float fast_exp(float x) {
  constexpr float kRounder = 0x1.8p23f;
  const float shifted = x * kLog2E + kRounder;
  const float n = shifted - kRounder;
  const float r = x - n * kLn2High - n * kLn2Low;
  // |r| <= ln(2) / 2.
  const float power =
      polynomial(r, 1.0f, 1.0f, 0.499999934f, 0.166665205f, 0.0416683899f, 0.00836873837f, 0.001381457f);
  const float scaled = bit_cast<float>(bit_cast<u32>(power) + (bit_cast<u32>(shifted) << 23));
  return x < -87.33f ? 0.0f : x < 88.72283f ? scaled : x + infinity();
}

SPEED_INLINE float fast_log(float x) {
  const bool subnormal = x < 0x1p-126f;
  const u32 bits = bit_cast<u32>(subnormal ? x * 0x1p23f : x);
  // x = 2^exponent (1 + f), with 1 + f between sqrt(1/2) and sqrt(2).
  const i32 exponent = i32(bits - bit_cast<u32>(0.707106781f)) >> 23;
  const float f = bit_cast<float>(bits - (u32(exponent) << 23)) - 1.0f;
  const float n = float(subnormal ? exponent - 23 : exponent);
  // log(1 + f) = 2 atanh(s), as a series whose first term, 2s, is rewritten as f - s f to keep f exact.
  const float s = f / (2.0f + f);
  const float rest = s * s * polynomial(s * s, 2.0f / 3, 2.0f / 5, 2.0f / 7, 2.0f / 9);
  const float result = n * kLn2High + (f - (s * (f - rest) - n * kLn2Low));
  const float outside = x == 0.0f ? -infinity() : bit_cast<float>(kNan);
  return x > 0.0f ? (x < infinity() ? result : x) : outside;
}

SPEED_INLINE float fast_tanh(float x) {
  const float a = fabsf(x), z = x * x;
  // Below 0.6, where the subtraction in the other form would cancel.
  const float small =
      a + a * z * polynomial(z, -0.33333298f, 0.13331924f, -0.0537838195f, 0.0207959314f, -0.00589510694f);
  const float large = 1.0f - 2.0f / (fast_exp(2.0f * a) + 1.0f);
  return bit_cast<float>(bit_cast<u32>(a < 0.6f ? small : large) | (bit_cast<u32>(x) & kSign));
}

#endif

SPEED_INLINE float sigmoid(float x) { return reciprocal(1.0f + fast_exp2(x * -kLog2E)); }

// The standard normal distribution at x. It stands in for erf: GELU's slope needs both values, which share their
// exponential, and 1 + erf would lose the left tail to cancellation.
struct Normal {
  float cumulative, density;
};

SPEED_INLINE Normal standard_normal(float x) {
  const float bell = fast_exp2(x * x * (-0.5f * kLog2E));
  // The bell is zero well before the cap, which keeps infinity from making NaN.
  const float a = smaller(fabsf(x), 20.0f), t = quotient(a, a + 3.5f);
  // For all x, to an absolute error of 3e-8 in the tail's area.
  const float tail =
      bell * polynomial(t, 0.5f, -1.39629407f, 1.66602847f, -0.970315373f, 0.04868688f, 0.246723322f, -0.0947709905f);
  return {x < 0.0f ? tail : 1.0f - tail, 0.398942280f * bell};
}

}  // namespace SPEED_TARGET
