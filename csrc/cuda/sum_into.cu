#include "cuda/rows.h"

using namespace gpu;
using Element = SPEED_VARIANT;

// _CUDA_CHUNK and _CUDA_SOURCES in speed_strategy/ops/accumulate.py.
constexpr int kPerThread = 8;
constexpr int kChunk = kPerThread * kThreads;
constexpr int kMostSources = 256;

// Passed by value, so the pointers need no copy to the device of their own.
struct Sources {
  const Element* data[kMostSources];
};

// A thread's running sums. They stay in registers, so memory sees one pass whatever the number of sources.
// It moves N adjacent elements at a time. Unless N is 1, the chunk is whole and its arrays are aligned.
template <int N>
struct Sums {
  static constexpr int kPacks = kPerThread / N;
  float values[kPacks][N];
  int count;

  SPEED_INLINE explicit Sums(int count) : count(count) {
    // Adding to -0 changes no value, where adding to 0 would change -0.
    for_each([&](int pack, int i) { values[pack][i] = -0.0f; });
  }

  SPEED_INLINE int start(int pack) const { return (pack * kThreads + threadIdx.x) * N; }
  SPEED_INLINE bool exists(int pack) const { return N > 1 || start(pack) < count; }

  template <class F>
  static SPEED_INLINE void for_each(const F& f) {
#pragma unroll
    for (int i = 0; i < kPerThread; ++i) f(i / N, i % N);
  }

  template <class T>
  SPEED_INLINE void add(const T* chunk) {
    Packed<T, N> terms[kPacks] = {};
#pragma unroll
    for (int pack = 0; pack < kPacks; ++pack) {
      if (exists(pack)) terms[pack] = *reinterpret_cast<const Packed<T, N>*>(chunk + start(pack));
    }
    for_each([&](int pack, int i) { values[pack][i] += terms[pack][i]; });
  }

  SPEED_INLINE void scale(float factor) {
    for_each([&](int pack, int i) { values[pack][i] *= factor; });
  }

  SPEED_INLINE void write_to(float* chunk) const {
#pragma unroll
    for (int pack = 0; pack < kPacks; ++pack) {
      const auto packed = Packed<f32, N>::of([&](int i) { return values[pack][i]; });
      if (exists(pack)) write(Matrix{chunk, 0, kF32}, 0, start(pack), packed);
    }
  }
};

// `earlier` is the sum of the sources that came before these, or null. It may be `out`, and so may any source.
extern "C" __global__ void __launch_bounds__(kThreads)
    sum_into(float* out, const float* earlier, SPEED_IN_PLACE Sources sources, i64 source_count, i64 numel, float scale,
             i64 add, i64 aligned) {
  const i64 start = i64(blockIdx.x) * kChunk;
  const int count = int(smaller(i64(kChunk), numel - start));
  const auto sum_with = [&](auto sums) {
    if (earlier) sums.add(earlier + start);
#pragma unroll 2
    for (int source = 0; source < source_count; ++source) sums.add(sources.data[source] + start);
    sums.scale(scale);
    if (add) sums.add(out + start);
    sums.write_to(out + start);
  };
  if (aligned && count == kChunk) {
    sum_with(Sums<4>(count));
  } else {
    sum_with(Sums<1>(count));
  }
}
