// What the kernels that work on matrices share: wide loads and stores, and the sums of columns.
#pragma once
#include "common/matrix.h"
#include "cuda/loops.h"

namespace gpu {

// Two 16-bit values in one register, the first in the low bits.
template <class T>
SPEED_INLINE u32 round_pair(float first, float second) {
  T low, high;
  store(low, first);
  store(high, second);
  return u32(high.bits) << 16 | low.bits;
}

#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 800
// Rounding bf16 by hand takes five instructions a value, of the forty or so that memory leaves time for.
template <>
SPEED_INLINE u32 round_pair<bf16>(float first, float second) {
  u32 pair;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(second), "f"(first));
  return pair;
}

template <>
SPEED_INLINE u32 round_pair<f16>(float first, float second) {
  u32 pair;
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(second), "f"(first));
  return pair;
}
#endif

// N adjacent elements, moved in accesses of up to 16 bytes. `of(f)` rounds f(i) into element i.
template <class T, int N, bool Paired = (sizeof(T) == 2 && N > 1)>
struct alignas(sizeof(T) * N < 16 ? sizeof(T) * N : 16) Packed {
  T values[N];

  SPEED_INLINE float operator[](int i) const { return load(values[i]); }

  template <class F>
  static SPEED_INLINE Packed of(const F& f) {
    Packed packed;
#pragma unroll
    for (int i = 0; i < N; ++i) store(packed.values[i], f(i));
    return packed;
  }
};

// Whole words, or the compiler would give each 16-bit value a register of its own.
template <class T, int N>
struct alignas(2 * N) Packed<T, N, true> {
  u32 pairs[N / 2];

  SPEED_INLINE float operator[](int i) const { return half(pairs[i / 2], i % 2, T()); }

  template <class F>
  static SPEED_INLINE Packed of(const F& f) {
    Packed packed;
#pragma unroll
    for (int i = 0; i < N / 2; ++i) packed.pairs[i] = round_pair<T>(f(2 * i), f(2 * i + 1));
    return packed;
  }

  static SPEED_INLINE float half(u32 pair, bool high, bf16) {
    return bit_cast<float>(high ? pair & 0xffff0000u : pair << 16);
  }
  static SPEED_INLINE float half(u32 pair, bool high, f16) { return load(f16{u16(high ? pair >> 16 : pair)}); }
};

template <class T, int N>
SPEED_INLINE Packed<T, N> read(const Matrix& matrix, i64 row, i64 column) {
  return *reinterpret_cast<const Packed<T, N>*>(matrix.row<T>(row) + column);
}

template <class T, int N, bool Paired>
SPEED_INLINE void write(T* target, const Packed<T, N, Paired>& packed) {
#if defined(__CUDACC_RTC__)
  // NVRTC splits some assignments of a pack into 4-byte stores.
  if constexpr (sizeof(packed) == 16) {
    const auto words = bit_cast<Pack<u32, 4>>(packed);
    asm volatile("st.global.v4.u32 [%0], {%1, %2, %3, %4};" ::"l"(target), "r"(words.values[0]), "r"(words.values[1]),
                 "r"(words.values[2]), "r"(words.values[3]) : "memory");
  } else if constexpr (sizeof(packed) == 8) {
    const auto words = bit_cast<Pack<u32, 2>>(packed);
    asm volatile("st.global.v2.u32 [%0], {%1, %2};" ::"l"(target), "r"(words.values[0]), "r"(words.values[1])
                 : "memory");
  } else
#endif
    *reinterpret_cast<Packed<T, N>*>(target) = packed;
}

template <class T, int N, bool Paired>
SPEED_INLINE void write(const Matrix& matrix, i64 row, i64 column, const Packed<T, N, Paired>& packed) {
  write(matrix.row<T>(row) + column, packed);
}

// A weight's or bias's gradient is summed in two stages, not with atomics, whose order would change from run to run.
//
// The first stage, by the whole block. Each run of `lanes` threads holds sums for the same `lanes * N` columns, of
// which `count` exist. Their totals go to `partial`.
template <int N>
SPEED_INLINE void write_partial_sums(const float (&sums)[N], int lanes, float* partial, i64 count) {
  __shared__ Packed<f32, N> shared[kThreads];
  // Slower warps may still be reading the sums of an earlier call.
  __syncthreads();
  shared[threadIdx.x] = Packed<f32, N>::of([&](int i) { return sums[i]; });
  __syncthreads();
  for (int column = threadIdx.x; column < lanes * N && column < count; column += kThreads) {
    // Narrow rows have up to a whole block of terms here, enough for an fp32 sum to drift.
    double total = 0.0;
    for (int thread = column / N; thread < kThreads; thread += lanes) total += shared[thread][column % N];
    partial[column] = float(total);
  }
}

// The second stage, in a launch of its own. A block adds up kWarp columns of `partials`, which is [parts, width].
SPEED_INLINE void add_partial_sums(const float* partials, i64 parts, i64 width, i64 block, const Matrix& result) {
  constexpr int kWarps = kThreads / kWarp, kInFlight = 8;
  __shared__ float of_warp[kWarps][kWarp];
  const int lane = threadIdx.x % kWarp, warp = threadIdx.x / kWarp;
  const i64 column = block * kWarp + lane;
  float sum = 0.0f;
  for (i64 first = warp; first < parts && column < width; first += kWarps * kInFlight) {
    float values[kInFlight], run = 0.0f;
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const i64 part = first + i * kWarps;
      values[i] = part < parts ? partials[part * width + column] : 0.0f;
    }
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) run += values[i];
    sum += run;
  }
  of_warp[warp][lane] = sum;
  __syncthreads();
  if (warp > 0 || column >= width) return;
#pragma unroll
  for (int other = 1; other < kWarps; ++other) sum += of_warp[other][lane];
  result.set(column, sum);
}

}  // namespace gpu
