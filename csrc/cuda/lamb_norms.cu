#include "cuda/loops.h"
#include "common/lamb.h"

using namespace gpu;
using Op = Norms<Lamb, SPEED_VARIANT>;

// A launch of its own, or each block would repeat the double-precision powers.
extern "C" __global__ void __launch_bounds__(kThreads)
    lamb_rates(SPEED_IN_PLACE Table<Op::kColumns> table, Adam::Options options, Adam::Rates* rates) {
  static_assert(sizeof(table.rows) / sizeof(table.rows[0]) <= kThreads, "one thread a row");
  if (threadIdx.x < table.row_count) rates[threadIdx.x] = Op::rates(table.rows[threadIdx.x], options);
}

// Sums for each chunk, rather than atomic additions, whose order would change the result from run to run.
extern "C" __global__ void __launch_bounds__(kThreads)
    lamb_chunk_sums(SPEED_IN_PLACE Table<Op::kColumns> table, Adam::Options options, const Adam::Rates* rates,
                    const float* grad_scale, Two* sums) {
  const auto chunk = table.chunk();
  const Op::DirectionSquared direction{options, rates[chunk.row_index], signed_scale(options, grad_scale)};
  Two sum{};
  const auto add = [&](const auto&... values) {
    sum = sum + Two{Op::WeightSquared{}(values...), direction(values...)};
  };
  Op::with_arrays(chunk, [&](const auto*... arrays) { for_each_element(add, chunk.count, arrays...); });
  sum = block_sum(sum);
  if (threadIdx.x == 0) sums[blockIdx.x] = sum;
}

// One block for each row.
extern "C" __global__ void __launch_bounds__(kThreads)
    lamb_row_sums(SPEED_IN_PLACE Table<Op::kColumns> table, const Two* sums, double* totals) {
  const auto& row = table.rows[blockIdx.x];
  const Two* own = sums + (row.first_chunk - table.rows[0].first_chunk);
  Two sum{};
  for (i64 index = threadIdx.x; index * table.chunk_size < row.numel; index += kThreads) sum = sum + own[index];
  sum = block_sum(sum);
  if (threadIdx.x == 0) {
    totals[2 * blockIdx.x] = sum.first;
    totals[2 * blockIdx.x + 1] = sum.second;
  }
}
