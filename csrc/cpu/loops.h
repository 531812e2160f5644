// What every CPU kernel is built from. The loops are plain C++, for the compiler to vectorise for each instruction set.
#pragma once
#include "common/table.h"
#include "cpu/library.h"

// SPEED_KERNEL(adamw_f32_f32_f32) exports speed_adamw_f32_f32_f32_avx2, and likewise for the other instruction sets.
#define SPEED_KERNEL(name) SPEED_EXPORT void SPEED_SYMBOL(name, SPEED_TARGET)
#define SPEED_SYMBOL(name, target) SPEED_PASTE(name, target)
#define SPEED_PASTE(name, target) speed_##name##_##target

// Promises that the next loop's arrays don't overlap. `restrict` says the same, but compilers lose it when they inline.
#if defined(__clang__)
#define SPEED_INDEPENDENT _Pragma("clang loop vectorize(assume_safety)")
#elif defined(_MSC_VER)
#define SPEED_INDEPENDENT __pragma(loop(ivdep))
#else
#define SPEED_INDEPENDENT _Pragma("GCC ivdep")
#endif

namespace SPEED_TARGET {

template <class F>
void parallel_for(i64 threads, i64 count, const F& f) {
  speed::run_tasks(threads, count, [](const void* context, i64 i) { (*static_cast<const F*>(context))(i); }, &f);
}

template <int N>
struct Table {
  i64 row_count;
  i64 chunk_size;
  i64 chunk_count;
  const Row<N>* rows;

  // Calls f(chunk, index) for every chunk, in parallel.
  template <class F>
  void for_each_chunk(i64 threads, const F& f) const {
    parallel_for(threads, chunk_count, [&](i64 index) { f(find_chunk(rows, row_count, chunk_size, index), index); });
  }
};

// Calls f(arrays[i]...) for each i below count. f is a copy, so that no store can be suspected of changing it.
template <class F, class... T>
SPEED_INLINE void for_each_element(const F f, i64 count, T*... arrays) {
  SPEED_INDEPENDENT
  for (i64 i = 0; i < count; ++i) f(arrays[i]...);
}

// The sum of f(arrays[i]...). The running sums are written out, so their order is the same at every vector width.
template <class F, class... T>
SPEED_INLINE double sum_elements(const F f, i64 count, const T*... arrays) {
  constexpr int kLanes = 64;
  // An fp32 sum of many terms drifts, so each lane moves into a double after this many.
  constexpr i64 kRun = 32;
  double lanes[kLanes] = {};
  i64 i = 0;
  while (i + kLanes <= count) {
    float run[kLanes] = {};
    for (const i64 end = smaller(count, i + kRun * kLanes); i + kLanes <= end; i += kLanes) {
      for (int lane = 0; lane < kLanes; ++lane) run[lane] += f(arrays[i + lane]...);
    }
    for (int lane = 0; lane < kLanes; ++lane) lanes[lane] += run[lane];
  }
  double total = 0.0;
  for (; i < count; ++i) total += f(arrays[i]...);
  for (int lane = 0; lane < kLanes; ++lane) total += lanes[lane];
  return total;
}

}  // namespace SPEED_TARGET
