#include "cpu/loops.h"

namespace SPEED_TARGET {

// The running sums of a tile stay in the L1 cache, so memory sees one pass whatever the number of sources.
constexpr i64 kTile = 256;
constexpr i64 kTask = 256 * kTile;

template <class T>
SPEED_INLINE void sum_tile(float* out, const T* const* sources, i64 source_count, i64 start, i64 count, float scale,
                           bool add) {
  float sums[kTile];
  for_each_element([](float& sum, const T& x) { sum = load(x); }, count, sums, sources[0] + start);
  for (i64 source = 1; source < source_count; ++source) {
    for_each_element([](float& sum, const T& x) { sum += load(x); }, count, sums, sources[source] + start);
  }
  if (add) {
    for_each_element([scale](float& x, float sum) { x += scale * sum; }, count, out + start, sums);
  } else {
    for_each_element([scale](float& x, float sum) { x = scale * sum; }, count, out + start, sums);
  }
}

template <class T>
void sum_into(i64 threads, float* out, const T* const* sources, i64 source_count, i64 numel, float scale, bool add) {
  parallel_for(threads, (numel + kTask - 1) / kTask, [=](i64 task) {
    const i64 end = smaller(numel, (task + 1) * kTask);
    for (i64 start = task * kTask; start < end; start += kTile) {
      sum_tile(out, sources, source_count, start, smaller(kTile, end - start), scale, add);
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
