// An optimizer's kernels. Define `Op`, an Update from common/update.h, before including this.
#pragma once

// A launch of its own, because the blocks of the update would race to read and advance a step count, and each would
// repeat the double-precision powers.
extern "C" __global__ void __launch_bounds__(kThreads)
    optimizer_advance(SPEED_IN_PLACE Table<Op::kColumns> table, Op::Options options, Op::Rates* rates,
                      const float* skip) {
  static_assert(sizeof(table.rows) / sizeof(table.rows[0]) <= kThreads, "one thread a row");
  if (skip && *skip != 0.0f) return;
  if (threadIdx.x < table.row_count) rates[threadIdx.x] = Op::advance(table.rows[threadIdx.x], options);
}

extern "C" __global__ void __launch_bounds__(kThreads)
    optimizer_update(SPEED_IN_PLACE Table<Op::kColumns> table, Op::Options options, const Op::Rates* rates,
                     const float* grad_scale, const float* skip) {
  if (skip && *skip != 0.0f) return;
  const auto chunk = table.chunk();
  Op::update(chunk, options, Op::kAdvances ? rates[chunk.row_index] : Op::Rates{}, grad_scale);
}
