#include "cpu/update.h"
#include "common/lamb.h"

namespace SPEED_TARGET {

// Two sums for each chunk, added up in order, so that the result doesn't depend on which thread took which.
template <class Op>
void lamb_norms(i64 threads, const Table<Op::kColumns>& table, const Adam::Options& options, const float* grad_scale,
                double (*sums)[2], double (*totals)[2]) {
  table.for_each_chunk(threads, [&](const Chunk<Op::kColumns>& chunk, i64 index) {
    const typename Op::DirectionSquared direction{options, Op::rates(chunk.row, options),
                                                  signed_scale(options, grad_scale)};
    Op::with_arrays(chunk, [&](const auto*... arrays) {
      sums[index][1] = sum_elements(direction, chunk.count, arrays...);
      sums[index][0] = sum_elements(typename Op::WeightSquared{}, chunk.count, arrays...);
    });
  });
  for (i64 row = 0; row < table.row_count; ++row) {
    const i64 end = row + 1 < table.row_count ? table.rows[row + 1].first_chunk : table.chunk_count;
    totals[row][0] = totals[row][1] = 0.0;
    for (i64 index = table.rows[row].first_chunk; index < end; ++index) {
      totals[row][0] += sums[index][0];
      totals[row][1] += sums[index][1];
    }
  }
}

#define NORMS(name, Op)                                                                                      \
  SPEED_KERNEL(name)(i64 threads, Table<Op::kColumns> table, Adam::Options options, const float* grad_scale, \
                     double (*sums)[2], double (*totals)[2]) {                                               \
    lamb_norms<Op>(threads, table, options, grad_scale, sums, totals);                                       \
  }

SPEED_MASTER_FORMATS(NORMS, lamb_norms, Norms, Lamb)

}  // namespace SPEED_TARGET
