#include "common/activation.h"
#include "cuda/patches.h"

using namespace gpu;

// `partials` has a row for each part of the rows, or is null if the bias needs no gradient.
template <class T, class Bias, i64 Kind, bool Gated, int N>
SPEED_INLINE void differentiate(const ActivationBackward& a, const Patches& patches, float* partials) {
  const Patch<N> patch(patches, a.rows, a.width);
  const auto bias = patch.template read_bias<Bias>(a.bias);
  float bias_sums[N] = {};
  struct Inputs {
    Packed<T, N> dy, x, up;
  };
  patch.template for_each_row<2>(
      [&](i64 row) {
        return Inputs{read<T, N>(a.grad_output, row, patch.column), read<T, N>(a.input, row, patch.column),
                      Gated ? read<T, N>(a.up, row, patch.column) : Packed<T, N>{}};
      },
      [&](i64 row, const Inputs& in) {
        const auto sum = add_bias<Bias>(in.x, bias);
        float dx[N], du[N], y[N];
#pragma unroll
        for (int i = 0; i < N; ++i) {
          const Activated activated = activate<Kind>(Gated ? in.x[i] : sum[i]);
          dx[i] = (Gated ? in.dy[i] * in.up[i] : in.dy[i]) * activated.slope;
          du[i] = in.dy[i] * activated.value;
          y[i] = activated.value * in.up[i];
          bias_sums[i] += dx[i];
        }
        const auto put = [&](const Matrix& target, const float(&values)[N]) {
          if (target.data) write(target, row, patch.column, Packed<T, N>::of([&](int i) { return values[i]; }));
        };
        put(a.grad_input, dx);
        if (Gated) put(a.grad_up, du);
        if (Gated) put(a.output, y);
      });
  if (!Gated && partials) {
    float* partial = partials + patch.part * a.width + patch.strip_start;
    write_partial_sums(bias_sums, patch.lanes, partial, a.width - patch.strip_start);
  }
}

extern "C" __global__ void __launch_bounds__(kThreads)
    activation_backward(SPEED_IN_PLACE ActivationBackward a, Patches patches, float* partials) {
  differentiate<SPEED_VARIANT>(a, patches, partials);
}

extern "C" __global__ void __launch_bounds__(kThreads)
    activation_sums(SPEED_IN_PLACE ActivationBackward a, const float* partials, i64 parts) {
  add_partial_sums(partials, parts, a.width, blockIdx.x, a.grad_bias);
}
