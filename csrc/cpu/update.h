// Exports an optimizer's kernels. `Op` is an Update from common/update.h.
#pragma once
#include "cpu/loops.h"
#include "common/update.h"

namespace SPEED_TARGET {

template <class Op>
void update(i64 threads, const Table<Op::kColumns>& table, const typename Op::Options& options,
            typename Op::Rates* rates, const float* grad_scale, const float* skip) {
  if (skip && *skip != 0.0f) return;
  for (i64 row = 0; row < table.row_count; ++row) rates[row] = Op::advance(table.rows[row], options);
  table.for_each_chunk(threads, [&](const Chunk<Op::kColumns>& chunk, i64) {
    Op::update(chunk, options, rates[chunk.row_index], grad_scale);
  });
}

#define SPEED_UPDATE(name, Op)                                                                      \
  SPEED_KERNEL(name)(i64 threads, Table<Op::kColumns> table, Op::Options options, Op::Rates* rates, \
                     const float* grad_scale, const float* skip) {                                  \
    update<Op>(threads, table, options, rates, grad_scale, skip);                                   \
  }

// A format is the types of the weight, the gradient, the moments and any master remainder.
#define SPEED_FORMAT(KERNEL, name, Loop, Rule, ...) \
  using Op_##name = Loop<Rule, __VA_ARGS__>;        \
  KERNEL(name, Op_##name)

// MASTER_FORMATS in speed_strategy/ops/optim/update.py.
#define SPEED_MASTER_FORMATS(KERNEL, name, Loop, Rule)                             \
  SPEED_FORMAT(KERNEL, name##_f32_f32_f32, Loop, Rule, f32, f32, f32)              \
  SPEED_FORMAT(KERNEL, name##_bf16_bf16_f32_i16, Loop, Rule, bf16, bf16, f32, i16) \
  SPEED_FORMAT(KERNEL, name##_bf16_f32_f32_i16, Loop, Rule, bf16, f32, f32, i16)   \
  SPEED_FORMAT(KERNEL, name##_f16_f16_f32_f32, Loop, Rule, f16, f16, f32, f32)     \
  SPEED_FORMAT(KERNEL, name##_f16_f32_f32_f32, Loop, Rule, f16, f32, f32, f32)

// TORCH_FORMATS, likewise.
#define SPEED_TORCH_FORMATS(KERNEL, name, Loop, Rule)                       \
  SPEED_MASTER_FORMATS(KERNEL, name, Loop, Rule)                            \
  SPEED_FORMAT(KERNEL, name##_bf16_bf16_bf16, Loop, Rule, bf16, bf16, bf16) \
  SPEED_FORMAT(KERNEL, name##_bf16_f32_bf16, Loop, Rule, bf16, f32, bf16)   \
  SPEED_FORMAT(KERNEL, name##_f16_f16_f16, Loop, Rule, f16, f16, f16)       \
  SPEED_FORMAT(KERNEL, name##_f16_f32_f16, Loop, Rule, f16, f32, f16)

}  // namespace SPEED_TARGET
