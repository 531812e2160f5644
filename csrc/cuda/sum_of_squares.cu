#include "cuda/loops.h"

using namespace gpu;
using Element = SPEED_VARIANT;

// One sum for each chunk, rather than atomic additions, whose order would change the result from run to run.
extern "C" __global__ void __launch_bounds__(kThreads) sum_of_squares(SPEED_IN_PLACE Table<1> table, double* sums) {
  const auto chunk = table.chunk();
  float sum = 0.0f;
  for_each_element([&](const Element& x) { sum += load(x) * load(x); }, chunk.count, chunk.column<const Element>(0));
  sum = block_sum(sum);
  if (threadIdx.x == 0) sums[table.chunk_index()] = sum;
}
