#include "common/expert_gate.h"
#include "cuda/rows.h"

using namespace gpu;
using Element = SPEED_VARIANT;

// A warp takes a row, and each thread N gates with their ups at a time. Those are two packs, side by side or apart.
template <i64 Kind, int N, bool Interleaved, bool Backward>
SPEED_INLINE float gate_row(const ExpertGate& a, i64 row) {
  using Values = Packed<Element, N>;
  const GateShape shape(a);
  const float scale = a.scales[row];
  float grad_scale = 0.0f;
  for (i64 column = threadIdx.x % kWarp * N; column < a.width; column += kWarp * N) {
    const i64 narrow = row * a.width + column, wide = 2 * row * a.width + (Interleaved ? 2 * column : column);
    const i64 apart = Interleaved ? N : a.width;
    const auto at = [](const void* data, i64 index) {
      return *reinterpret_cast<const Values*>(static_cast<const Element*>(data) + index);
    };
    const Values first = at(a.both, wide), second = at(a.both, wide + apart);
    const Values grad = Backward ? at(a.grad, narrow) : Values{};
    const auto input = [&](int i) { return i < N ? first[i % N] : second[i % N]; };
    Gated gated[N];
#pragma unroll
    for (int i = 0; i < N; ++i) {
      gated[i] = shape.at<Kind>(input(Interleaved ? 2 * i : i), input(Interleaved ? 2 * i + 1 : N + i));
    }
    if (a.output)
      write(static_cast<Element*>(a.output) + narrow, Values::of([&](int i) { return gated[i].value * scale; }));
    if constexpr (Backward) {
      const auto gradient = [&](int place) {
        const int i = Interleaved ? place / 2 : place % N;
        return grad[i] * scale * ((Interleaved ? place % 2 == 0 : place < N) ? gated[i].by_gate : gated[i].by_up);
      };
      Element* grad_both = static_cast<Element*>(a.grad_both) + wide;
      write(grad_both, Values::of(gradient));
      write(grad_both + apart, Values::of([&](int i) { return gradient(N + i); }));
#pragma unroll
      for (int i = 0; i < N; ++i) grad_scale += grad[i] * gated[i].value;
    }
  }
  return grad_scale;
}

template <i64 Kind, bool Backward>
SPEED_INLINE float gate_row_of_kind(const ExpertGate& a, i64 row) {
  constexpr int kPack = 16 / sizeof(Element);
  if (a.width % kPack) {
    return a.interleaved ? gate_row<Kind, 1, true, Backward>(a, row) : gate_row<Kind, 1, false, Backward>(a, row);
  }
  return a.interleaved ? gate_row<Kind, kPack, true, Backward>(a, row) : gate_row<Kind, kPack, false, Backward>(a, row);
}

template <bool Backward>
SPEED_INLINE void gate_rows(const ExpertGate& a) {
  const i64 row = i64(blockIdx.x) * (kThreads / kWarp) + threadIdx.x / kWarp;
  float grad_scale = 0.0f;
  if (row < a.rows) {
    grad_scale = a.kind == kSilu   ? gate_row_of_kind<kSilu, Backward>(a, row)
                 : a.kind == kGelu ? gate_row_of_kind<kGelu, Backward>(a, row)
                                   : gate_row_of_kind<kGeluTanh, Backward>(a, row);
  }
  if constexpr (Backward) {
    grad_scale = block_sum<kWarp>(grad_scale);
    if (row < a.rows && threadIdx.x % kWarp == 0) a.grad_scales[row] = grad_scale;
  }
}

extern "C" __global__ void __launch_bounds__(kThreads) forward(SPEED_IN_PLACE ExpertGate a) { gate_rows<false>(a); }
extern "C" __global__ void __launch_bounds__(kThreads) backward(SPEED_IN_PLACE ExpertGate a) { gate_rows<true>(a); }
