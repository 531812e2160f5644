#include "common/norm.h"
#include "cuda/teams.h"

using namespace gpu;

// A block takes every gridDim.x-th group of rows, so that it has one row of partial sums to write for all of them.
// Sums says whether the weight or the bias needs a gradient; `for_weight` and `for_bias` are [gridDim.x, width].
template <class Copy, class Input, class Output, class Parameter, bool Centered, bool Sums, int N, int Threads,
          int Packs, bool OneTile>
SPEED_INLINE void differentiate(const NormBackward& a, float* for_weight, float* for_bias) {
  using Row = Team<N, Threads, Packs, OneTile>;
  // The sums leave registers for few blocks, so where there is room, each reads a row ahead to keep memory busy.
  constexpr bool kReadsAhead = OneTile && Packs * N <= 16;
  const auto* all_statistics = static_cast<const RowStatistics*>(a.statistics.data);
  const i64 step = i64(gridDim.x) * Row::kPerBlock, first_row = i64(blockIdx.x) * Row::kPerBlock;
  const i64 partial = blockIdx.x * a.width;

  typename Row::template Tile<Input> x, next_x;
  typename Row::template Tile<Output> dy, next_dy;
  typename Row::template Tile<Parameter> weight;
  RowStatistics next_statistics;
  float weight_sums[Packs][N] = {}, bias_sums[Packs][N] = {};

  const auto read_next = [&](i64 row) {
    row = smaller(row, a.rows - 1);
    next_statistics = all_statistics[row];
    if (!OneTile) return;
    next_x = Row::template read_tile<Input>(a.input, row, 0, a.width);
    next_dy = Row::template read_tile<Output>(a.grad_output, row, 0, a.width);
  };
  if (OneTile) weight = Row::template read_tile_or<Parameter>(1.0f, a.weight, 0, 0, a.width);
  if (kReadsAhead) read_next(first_row + Row::index());

  for (i64 group = first_row; group < a.rows; group += step) {
    // A team past the last row writes nothing, but has to take part in the reduction.
    const i64 wanted_row = group + Row::index();
    const i64 row = smaller(wanted_row, a.rows - 1), width = wanted_row < a.rows ? a.width : 0;
    if (!kReadsAhead) read_next(row);
    const RowStatistics statistics = next_statistics;
    typename Row::template Tile<Input> passed;
    if (OneTile) {
      x = next_x;
      dy = next_dy;
      passed = Row::template read_tile_or<Input>(0.0f, a.grad_total, row, 0, width);
    }
    if (kReadsAhead && group + step < a.rows) read_next(wanted_row + step);
    const auto fetch = [&](auto start) {
      if (OneTile) return;
      x = Row::template read_tile<Input>(a.input, row, start, width);
      dy = Row::template read_tile<Output>(a.grad_output, row, start, width);
      weight = Row::template read_tile_or<Parameter>(1.0f, a.weight, 0, start, width);
    };

    // A row too wide for registers has the block to itself, and keeps its partial sums in memory.
    const auto add_in_memory = [&](float* partials, i64 column, const auto& term) {
      if (!partials) return;
      auto& sums = *reinterpret_cast<Packed<f32, N>*>(partials + partial + column);
      const auto before = group == first_row ? Packed<f32, N>{} : sums;
      sums = Packed<f32, N>::of([&](int i) { return before[i] + term(i); });
    };

    Two sums{};
    Row::for_each_tile(width, [&](auto start) {
      fetch(start);
      Two of_tile{};
      Row::for_each_pack(start, width, [&](int p, auto column) {
        const auto normal = [&](int i) { return statistics.normalize<Centered>(x[p][i]); };
#pragma unroll
        for (int i = 0; i < N; ++i) {
          const float grad = dy[p][i] * weight[p][i];
          of_tile = {of_tile.first + grad, multiply_add(grad, normal(i), of_tile.second)};
          weight_sums[p][i] = multiply_add(dy[p][i], normal(i), weight_sums[p][i]);
          bias_sums[p][i] += dy[p][i];
        }
        if (Sums && !OneTile) {
          add_in_memory(for_weight, column, [&](int i) { return dy[p][i] * normal(i); });
          if (Centered) add_in_memory(for_bias, column, [&](int i) { return dy[p][i]; });
        }
      });
      sums = sums + of_tile;
    });
    if (!a.grad_input.data) continue;

    sums = Centered ? block_sum<Threads>(sums) : Two{0.0f, block_sum<Threads>(sums.second)};
    const float mean_grad = sums.first / float(a.width), mean_product = sums.second / float(a.width);
    Row::for_each_tile(width, [&](auto start) {
      fetch(start);
      if (!OneTile) passed = Row::template read_tile_or<Input>(0.0f, a.grad_total, row, start, width);
      Row::for_each_pack(start, width, [&](int p, auto column) {
        const auto dx = [&](int i) {
          const float normal = statistics.normalize<Centered>(x[p][i]), grad = dy[p][i] * weight[p][i];
          return statistics.gradient<Centered>(normal, grad, mean_grad, mean_product) + passed[p][i];
        };
        write(a.grad_input, row, column, Packed<Input, N>::of(dx));
        if (sizeof(Copy) < sizeof(Input)) write(a.grad_copy, row, column, Packed<Copy, N>::of(dx));
      });
    });
  }

  if constexpr (Sums && OneTile) {
#pragma unroll
    for (int p = 0; p < Packs; ++p) {
      const int start = p * Threads * N;
      if (for_weight) write_partial_sums(weight_sums[p], Threads, for_weight + partial + start, a.width - start);
      if (Centered && for_bias) write_partial_sums(bias_sums[p], Threads, for_bias + partial + start, a.width - start);
    }
  }
}

extern "C" __global__ void __launch_bounds__(kThreads)
    norm_backward(SPEED_IN_PLACE NormBackward a, float* for_weight, float* for_bias) {
  differentiate<SPEED_VARIANT>(a, for_weight, for_bias);
}

// The weight's blocks come first, if it has any.
extern "C" __global__ void __launch_bounds__(kThreads)
    norm_sums(SPEED_IN_PLACE NormBackward a, const float* for_weight, const float* for_bias, i64 parts) {
  const i64 weight_blocks = for_weight ? divide_up(a.width, kWarp) : 0;
  if (blockIdx.x < weight_blocks) return add_partial_sums(for_weight, parts, a.width, blockIdx.x, a.grad_weight);
  add_partial_sums(for_bias, parts, a.width, blockIdx.x - weight_blocks, a.grad_bias);
}
