#include "cuda/loops.h"
#include "common/adamw.h"

using namespace gpu;
using Op = Adam<SPEED_VARIANT>;

// A launch of its own, because the blocks of the update would race to read and advance a step count, and each would
// repeat the double-precision powers.
extern "C" __global__ void __launch_bounds__(kThreads)
    adamw_advance(SPEED_IN_PLACE Table<Op::kColumns> table, AdamOptions options, BiasCorrection* corrections,
                  const float* skip) {
  static_assert(sizeof(table.rows) / sizeof(table.rows[0]) <= kThreads, "one thread a row");
  if (skip && *skip != 0.0f) return;
  if (threadIdx.x < table.row_count) corrections[threadIdx.x] = Op::advance(table.rows[threadIdx.x], options);
}

extern "C" __global__ void __launch_bounds__(kThreads)
    adamw_update(SPEED_IN_PLACE Table<Op::kColumns> table, AdamOptions options, const BiasCorrection* corrections,
                 const float* grad_scale, const float* skip) {
  if (skip && *skip != 0.0f) return;
  const auto chunk = table.chunk();
  Op::update(chunk, options, corrections[chunk.row_index], grad_scale);
}
