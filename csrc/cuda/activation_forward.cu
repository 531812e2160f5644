#include "common/activation.h"
#include "cuda/patches.h"

using namespace gpu;

template <class T, class Bias, i64 Kind, bool Gated, int N>
SPEED_INLINE void activate_patch(const ActivationForward& a, const Patches& patches) {
  const Patch<N> patch(patches, a.rows, a.width);
  const auto bias = patch.template read_bias<Bias>(a.bias);
  struct Inputs {
    Packed<T, N> x, up;
  };
  patch.template for_each_row<Gated ? 2 : 4>(
      [&](i64 row) {
        return Inputs{read<T, N>(a.input, row, patch.column),
                      Gated ? read<T, N>(a.up, row, patch.column) : Packed<T, N>{}};
      },
      [&](i64 row, const Inputs& in) {
        const auto sum = add_bias<Bias>(in.x, bias);
        write(a.output, row, patch.column, Packed<T, N>::of([&](int i) {
                return Gated ? activate<Kind>(in.x[i]).value * in.up[i] : activate<Kind>(sum[i]).value;
              }));
      });
}

extern "C" __global__ void __launch_bounds__(kThreads)
    activation_forward(SPEED_IN_PLACE ActivationForward a, Patches patches) {
  activate_patch<SPEED_VARIANT>(a, patches);
}
