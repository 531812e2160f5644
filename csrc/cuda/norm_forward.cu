#include "common/norm.h"
#include "cuda/teams.h"

using namespace gpu;

// Sum is the type of input + residual, which is what gets normalised. Without a residual it is Input.
template <class Input, class Sum, class Output, class Parameter, bool Centered, bool Adds, int N, int Threads,
          int Packs, bool OneTile>
SPEED_INLINE void normalize(const NormForward& a, float eps) {
  using Row = Team<N, Threads, Packs, OneTile>;
  const i64 wanted_row = i64(blockIdx.x) * Row::kPerBlock + Row::index();
  // A team past the last row writes nothing, but has to take part in the reductions.
  const i64 row = smaller(wanted_row, a.rows - 1), width = wanted_row < a.rows ? a.width : 0;

  typename Row::template Tile<Sum> x;
  if constexpr (Adds) {
    Row::for_each_tile(width, [&](auto start) {
      auto input = Row::template read_tile<Input>(a.input, row, start, width);
      x = Row::template read_tile<Sum>(a.residual, row, start, width);
      Row::for_each_pack(start, width, [&](int p, auto column) {
        x[p] = Packed<Sum, N>::of([&](int i) { return input[p][i] + x[p][i]; });
        write(a.total, row, column, x[p]);
      });
    });
  } else if constexpr (OneTile) {
    x = Row::template read_tile<Sum>(a.input, row, 0, width);
  }
  const auto fetch = [&](auto start) {
    if (!OneTile) x = Row::template read_tile<Sum>(Adds ? a.total : a.input, row, start, width);
  };

  // `add(value, sum)` gives the next sum.
  const auto mean_of = [&](const auto& add) {
    float sum = 0.0f;
    Row::for_each_tile(width, [&](auto start) {
      fetch(start);
      float of_tile = 0.0f;
      Row::for_each_pack(start, width, [&](int p, auto) {
#pragma unroll
        for (int i = 0; i < N; ++i) of_tile = add(x[p][i], of_tile);
      });
      sum += of_tile;
    });
    return block_sum<Threads>(sum) / float(a.width);
  };
  RowStatistics statistics{};
  if (Centered) statistics.mean = mean_of([](float value, float sum) { return sum + value; });
  const float variance = mean_of([&](float value, float sum) {
    const float deviation = statistics.deviation<Centered>(value);
    return multiply_add(deviation, deviation, sum);
  });
  statistics.scale = 1.0f / sqrtf(variance + eps);
  if (Row::lane() == 0 && width) static_cast<RowStatistics*>(a.statistics.data)[row] = statistics;

  Row::for_each_tile(width, [&](auto start) {
    fetch(start);
    auto weight = Row::template read_tile_or<Parameter>(1.0f, a.weight, 0, start, width);
    auto bias = Row::template read_tile_or<Parameter>(0.0f, a.bias, 0, start, width);
    Row::for_each_pack(start, width, [&](int p, auto column) {
      write(a.output, row, column, Packed<Output, N>::of([&](int i) {
              const float normal = statistics.normalize<Centered>(x[p][i]);
              return Centered ? multiply_add(normal, weight[p][i], bias[p][i]) : normal * weight[p][i];
            }));
    });
  });
}

extern "C" __global__ void __launch_bounds__(kThreads) norm_forward(SPEED_IN_PLACE NormForward a, float eps) {
  normalize<SPEED_VARIANT>(a, eps);
}
