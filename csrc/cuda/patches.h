// How the activations share a matrix among threads.
#pragma once
#include "cuda/rows.h"

namespace gpu {

// A block takes `rows` rows of a strip of columns, with 2^lane_bits threads across it. A thread stays in its N columns,
// so it needs no division for each element, and keeps their bias and that bias's gradient in registers.
struct Patches {
  i64 lane_bits, strips, rows;
};

template <int N>
struct Patch {
  int lanes;
  i64 part, strip_start, column, first_row, end_row;

  SPEED_INLINE Patch(const Patches& patches, i64 rows, i64 width) : lanes(1 << patches.lane_bits) {
    part = blockIdx.x / u32(patches.strips);
    strip_start = (blockIdx.x - part * patches.strips) * lanes * N;
    column = strip_start + (threadIdx.x & (lanes - 1)) * N;
    first_row = part * patches.rows + (threadIdx.x >> patches.lane_bits);
    end_row = column < width ? smaller(rows, (part + 1) * patches.rows) : 0;
    step_ = kThreads >> patches.lane_bits;
  }

  // Calls finish(row, fetch(row)) for this thread's rows. InFlight fetches come first: the compiler can't tell that
  // the stores leave the inputs alone, so it would keep each load behind them.
  template <int InFlight, class Fetch, class Finish>
  SPEED_INLINE void for_each_row(const Fetch& fetch, const Finish& finish) const {
    for (i64 row = first_row; row < end_row; row += InFlight * step_) {
      decltype(fetch(row)) fetched[InFlight];
#pragma unroll
      for (int i = 0; i < InFlight; ++i) fetched[i] = fetch(smaller(row + i * step_, end_row - 1));
#pragma unroll
      for (int i = 0; i < InFlight; ++i) {
        if (row + i * step_ < end_row) finish(row + i * step_, fetched[i]);
      }
    }
  }

  // Adding -0 changes nothing, not even the sign of a zero.
  template <class T>
  SPEED_INLINE Packed<f32, N> read_bias(const Matrix& bias) const {
    if (!bias.data || !end_row) return Packed<f32, N>::of([](int) { return -0.0f; });
    const auto packed = read<T, N>(bias, 0, column);
    return Packed<f32, N>::of([&](int i) { return packed[i]; });
  }

 private:
  int step_;
};

template <class A, class B>
constexpr bool kSame = false;
template <class A>
constexpr bool kSame<A, A> = true;

// As in torch, the sum of an input and a bias of one dtype has that dtype too.
template <class Bias, class T, int N, bool Paired>
SPEED_INLINE auto add_bias(const Packed<T, N, Paired>& x, const Packed<f32, N>& bias) {
  const auto sum = [&](int i) { return x[i] + bias[i]; };
  if constexpr (kSame<T, Bias>) {
    return Packed<T, N>::of(sum);
  } else {
    return Packed<f32, N>::of(sum);
  }
}

}  // namespace gpu
