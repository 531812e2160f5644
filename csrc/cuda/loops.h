// What every CUDA kernel is built from: the table of tensors, the element loop and the block reduction.
#pragma once
#include "common/table.h"

// Lets a kernel index an argument where it lies, instead of every thread copying it to local memory.
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 700
#define SPEED_IN_PLACE const __grid_constant__
#else
#define SPEED_IN_PLACE const
#endif

namespace gpu {

constexpr int kThreads = 256;  // THREADS in speed_strategy/ops/native/cuda.py.
constexpr int kWarp = 32;
constexpr int kTableWords = 480;  // _TABLE_WORDS in speed_strategy/ops/core/table.py.

// Passed by value: a launch may carry 4 KiB of arguments, so the pointers need no copy to the device of their own.
template <int N>
struct Table {
  i64 row_count;
  i64 chunk_size;
  Row<N> rows[(kTableWords - 2) / (N + 2)];

  // Chunks are numbered across all the launches of a call.
  SPEED_INLINE i64 chunk_index() const { return rows[0].first_chunk + blockIdx.x; }
  SPEED_INLINE Chunk<N> chunk() const { return find_chunk(rows, row_count, chunk_size, chunk_index()); }
};

template <class T, int Width>
struct alignas(sizeof(T) * Width) Pack {
  T values[Width];
};

// A thread's copy in registers of Width elements of an array, written back unless the array is const.
template <class T, int Width>
struct Held {
  Pack<T, Width>* home;
  Pack<T, Width> pack;
  SPEED_INLINE Held(T* array, int index) : home(reinterpret_cast<Pack<T, Width>*>(array) + index), pack(*home) {}
  SPEED_INLINE void write_back() const { *home = pack; }
};

template <class T, int Width>
struct Held<const T, Width> {
  Pack<T, Width> pack;
  SPEED_INLINE Held(const T* array, int index) : pack(reinterpret_cast<const Pack<T, Width>*>(array)[index]) {}
  SPEED_INLINE void write_back() const {}
};

template <int Width, class F, class... T>
SPEED_INLINE void apply(const F& f, Held<T, Width>... held) {
#pragma unroll
  for (int i = 0; i < Width; ++i) f(held.pack.values[i]...);
  (held.write_back(), ...);
}

template <int Width, class... T>
SPEED_INLINE bool are_aligned(T*... arrays) {
  return ((reinterpret_cast<u64>(arrays) % (sizeof(T) * Width) == 0) && ...);
}

// The whole block calls f(arrays[i]...) for each i below count.
template <class F, class... T>
SPEED_INLINE void for_each_element(const F& f, int count, T*... arrays) {
  // The widest type moves 16 bytes at a time. Giving narrower ones as many would leave gaps between a warp's accesses
  // to the widest.
  constexpr int kWidth = ((sizeof(T) == 4) || ...) ? 4 : 8;
  // Memory is kept busy by several loads in flight in each thread: one for each array, or four from a lone array.
  constexpr int kUnroll = sizeof...(T) == 1 ? 4 : 1;

  const bool aligned = are_aligned<kWidth>(arrays...);
  const int packs = aligned ? count / kWidth : 0;
#pragma unroll kUnroll
  for (int i = threadIdx.x; i < packs; i += kThreads) apply<kWidth>(f, Held<T, kWidth>(arrays, i)...);
#pragma unroll kUnroll
  for (int i = packs * kWidth + threadIdx.x; i < count; i += kThreads) apply<1>(f, Held<T, 1>(arrays, i)...);
}

// Two sums for the barriers of one.
struct Two {
  float first, second;
  SPEED_INLINE Two operator+(Two other) const { return {first + other.first, second + other.second}; }
};

SPEED_INLINE float from_lane_at(int distance, float value) { return __shfl_xor_sync(0xffffffffu, value, distance); }

SPEED_INLINE Two from_lane_at(int distance, Two value) {
  return {from_lane_at(distance, value.first), from_lane_at(distance, value.second)};
}

// Combines the values of each run of Threads threads, in a fixed order, and gives the result to all of them. Threads is
// a power of two. The whole block has to make the call.
template <int Threads, class Value, class Combine>
SPEED_INLINE Value reduce(Value value, const Combine& combine) {
#pragma unroll
  for (int distance = (Threads < kWarp ? Threads : kWarp) / 2; distance > 0; distance /= 2) {
    value = combine(value, from_lane_at(distance, value));
  }
  if constexpr (Threads > kWarp) {
    __shared__ Value of_warp[kThreads / kWarp];
    // Slower warps may still be reading the results of an earlier call.
    __syncthreads();
    if (threadIdx.x % kWarp == 0) of_warp[threadIdx.x / kWarp] = value;
    __syncthreads();
    const int first = threadIdx.x / Threads * (Threads / kWarp);
    value = of_warp[first];
#pragma unroll
    for (int warp = 1; warp < Threads / kWarp; ++warp) value = combine(value, of_warp[first + warp]);
  }
  return value;
}

template <int Threads = kThreads, class Value>
SPEED_INLINE Value block_sum(Value value) {
  return reduce<Threads>(value, [](Value a, Value b) { return a + b; });
}

// NaN if any value is, as in torch.max.
template <int Threads = kThreads>
SPEED_INLINE float block_max(float value) {
  return reduce<Threads>(value, [](float a, float b) { return a < b || b != b ? b : a; });
}

}  // namespace gpu
