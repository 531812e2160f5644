#include "cpu/loops.h"
#include "common/adamw.h"

namespace SPEED_TARGET {

template <class Op>
void adamw(i64 threads, const Table<Op::kColumns>& table, const AdamOptions& options, BiasCorrection* corrections,
           const float* grad_scale, const float* skip) {
  if (skip && *skip != 0.0f) return;
  for (i64 row = 0; row < table.row_count; ++row) corrections[row] = Op::advance(table.rows[row], options);
  table.for_each_chunk(threads, [&](const Chunk<Op::kColumns>& chunk, i64) {
    Op::update(chunk, options, corrections[chunk.row_index], grad_scale);
  });
}

#define VARIANT(name, ...)                                                                              \
  SPEED_KERNEL(adamw_##name)(i64 threads, Table<Adam<__VA_ARGS__>::kColumns> table, AdamOptions options, \
                             BiasCorrection* corrections, const float* grad_scale, const float* skip) { \
    adamw<Adam<__VA_ARGS__>>(threads, table, options, corrections, grad_scale, skip);                   \
  }

VARIANT(f32_f32_f32, f32, f32, f32)
VARIANT(bf16_bf16_f32_i16, bf16, bf16, f32, i16)
VARIANT(bf16_f32_f32_i16, bf16, f32, f32, i16)
VARIANT(f16_f16_f32_f32, f16, f16, f32, f32)
VARIANT(f16_f32_f32_f32, f16, f32, f32, f32)
VARIANT(bf16_bf16_bf16, bf16, bf16, bf16)
VARIANT(bf16_f32_bf16, bf16, f32, bf16)
VARIANT(f16_f16_f16, f16, f16, f16)
VARIANT(f16_f32_f16, f16, f32, f16)

}  // namespace SPEED_TARGET
