#include "cpu/loops.h"

namespace SPEED_TARGET {

// The running sums of a tile stay in the L1 cache, so memory sees one pass whatever the number of sources.
constexpr i64 kTile = 256;
constexpr i64 kTask = 256 * kTile;

template <class T>
SPEED_INLINE void scale_into(float* out, const T* values, i64 count, float scale, bool add) {
  if (add) {
    for_each_element([scale](float& x, const T& value) { x += scale * load(value); }, count, out, values);
  } else {
    for_each_element([scale](float& x, const T& value) { x = scale * load(value); }, count, out, values);
  }
}

template <class T>
void sum_into(i64 threads, float* out, const T* const* sources, i64 source_count, i64 numel, float scale, bool add) {
  parallel_for(threads, (numel + kTask - 1) / kTask, [=](i64 task) {
    const i64 begin = task * kTask, end = smaller(numel, begin + kTask);
    if (source_count == 1) return scale_into(out + begin, sources[0] + begin, end - begin, scale, add);

    for (i64 start = begin; start < end; start += kTile) {
      const i64 count = smaller(kTile, end - start);
      float sums[kTile];
      for_each_element([](float& sum, const T& a, const T& b) { sum = load(a) + load(b); }, count, sums,
                       sources[0] + start, sources[1] + start);
      for (i64 source = 2; source < source_count; ++source) {
        for_each_element([](float& sum, const T& x) { sum += load(x); }, count, sums, sources[source] + start);
      }
      scale_into(out + start, sums, count, scale, add);
    }
  });
}

#define VARIANT(T)                                                                                          \
  SPEED_KERNEL(sum_into_##T)(i64 threads, float* out, const T* const* sources, i64 source_count, i64 numel, \
                             float scale, i64 add) {                                                        \
    sum_into<T>(threads, out, sources, source_count, numel, scale, add != 0);                               \
  }

VARIANT(f32)
VARIANT(bf16)
VARIANT(f16)

}  // namespace SPEED_TARGET
