#include "cpu/loops.h"

namespace SPEED_TARGET {

// One sum for each chunk, added up in order, so that the result doesn't depend on which thread took which.
template <class T>
void sum_of_squares(i64 threads, const Table<1>& table, double* sums, double* total) {
  table.for_each_chunk(threads, [&](const Chunk<1>& chunk, i64 index) {
    sums[index] = sum_elements([](const T& x) { return load(x) * load(x); }, chunk.count, chunk.column<const T>(0));
  });
  *total = 0.0;
  for (i64 index = 0; index < table.chunk_count; ++index) *total += sums[index];
}

#define VARIANT(T)                                                                             \
  SPEED_KERNEL(sum_of_squares_##T)(i64 threads, Table<1> table, double* sums, double* total) { \
    sum_of_squares<T>(threads, table, sums, total);                                            \
  }

VARIANT(f32)
VARIANT(bf16)
VARIANT(f16)

}  // namespace SPEED_TARGET
