// Element types and conversions. NVRTC has no system headers, so nothing under common/ may need one on the GPU.
#pragma once

#if defined(__CUDACC_RTC__)
// The tests' emulator defines this too, and so runs the GPU's arithmetic.
#define SPEED_GPU
#define SPEED_INLINE __device__ __forceinline__
#else
#include <math.h>
#include <string.h>
#if defined(_MSC_VER)
#define SPEED_INLINE __forceinline
#else
#define SPEED_INLINE inline __attribute__((always_inline))
#endif
#if defined(_MSC_VER) && !defined(__clang__)
// Visual Studio 2019 would fuse multiply-adds in the AVX2 and AVX-512 builds.
#pragma fp_contract(off)
#endif
#endif

// The CPU library holds this code once for each instruction set. A namespace for each keeps the linker from merging
// them, which would hand AVX-512 code to a CPU without it.
#ifndef SPEED_TARGET
#define SPEED_TARGET gpu
#endif

namespace SPEED_TARGET {

using i8 = signed char;
using u8 = unsigned char;
using i16 = short;
using u16 = unsigned short;
using i32 = int;
using u32 = unsigned int;
using i64 = long long;
using u64 = unsigned long long;
using f32 = float;

struct bf16 {
  u16 bits;
};
struct f16 {
  u16 bits;
};

constexpr u32 kSign = 0x80000000u;
constexpr i32 kMagnitude = 0x7fffffff;
constexpr i32 kInfinity = 0x7f800000;
constexpr u32 kNan = 0x7fc00000u;

template <class T>
SPEED_INLINE T smaller(T a, T b) {
  return b < a ? b : a;
}

template <class T>
SPEED_INLINE T larger(T a, T b) {
  return a < b ? b : a;
}

template <class To, class From>
SPEED_INLINE To bit_cast(From from) {
#if defined(__CUDACC_RTC__) || (defined(__GNUC__) && __GNUC__ < 11 && !defined(__clang__))
  To to;
  memcpy(&to, &from, sizeof(to));
  return to;
#else
  return __builtin_bit_cast(To, from);
#endif
}

SPEED_INLINE float load(float x) { return x; }
SPEED_INLINE void store(float& x, float value) { x = value; }

SPEED_INLINE float load(const bf16& x) { return bit_cast<float>(u32(x.bits) << 16); }

// Rounding could carry a NaN's payload into the sign bit and leave a zero.
SPEED_INLINE u32 bits_to_round(float value) { return value != value ? kNan : bit_cast<u32>(value); }

SPEED_INLINE void store(bf16& x, float value) {
  const u32 bits = bits_to_round(value);
  x.bits = u16((bits + 0x7fffu + ((bits >> 16) & 1u)) >> 16);
}

#if defined(__CUDACC_RTC__)

SPEED_INLINE float load(const f16& x) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(x.bits));
  return value;
}

SPEED_INLINE void store(f16& x, float value) { asm("cvt.rn.f16.f32 %0, %1;" : "=h"(x.bits) : "f"(value)); }

#else

// Compilers don't vectorise their own half type, where they have one, but they do vectorise these. No step passes
// through an fp32 subnormal, so flush-to-zero changes nothing.
constexpr i32 kHalfRebias = (127 - 15) << 23;
constexpr i32 kHalfSmallestNormal = (127 - 14) << 23;

SPEED_INLINE float load(const f16& x) {
  const i32 magnitude = x.bits & 0x7fff;
  const i32 normal = (magnitude << 13) + (magnitude >= 0x7c00 ? 2 * kHalfRebias : kHalfRebias);
  const i32 subnormal = bit_cast<i32>(float(magnitude) * 0x1p-24f);
  return bit_cast<float>(u32(magnitude < 0x400 ? subnormal : normal) | ((u32(x.bits) << 16) & kSign));
}

SPEED_INLINE void store(f16& x, float value) {
  const u32 bits = bit_cast<u32>(value);
  const i32 magnitude = i32(bits) & kMagnitude;
  const i32 normal = smaller((magnitude - kHalfRebias + 0xfff + ((magnitude >> 13) & 1)) >> 13, 0x7c00);
  // Floats just above 0.5 are 2^-24 apart, as fp16's subnormals are, so the addition does the rounding.
  const i32 subnormal = bit_cast<i32>(bit_cast<float>(magnitude) + 0.5f) - bit_cast<i32>(0.5f);
  const i32 rounded = magnitude < kHalfSmallestNormal ? subnormal : normal;
  x.bits = u16(u32(magnitude > kInfinity ? 0x7e00 : rounded) | ((bits & kSign) >> 16));
}

#endif

}  // namespace SPEED_TARGET
