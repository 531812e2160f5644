#include "common/expert_gate.h"

#include "cpu/logits.h"

namespace SPEED_TARGET {
namespace {

constexpr i64 kTile = 256;

// A tile of a row. `gate` and `up` give way to the derivatives by them.
struct Tile {
  alignas(64) float gate[kTile], up[kTile], value[kTile];
};

template <i64 Kind>
void evaluate(const GateShape shape, Tile& tile, i64 count) {
  const auto f = [=](float& gate, float& up, float& value) {
    const Gated gated = shape.at<Kind>(gate, up);
    gate = gated.by_gate, up = gated.by_up, value = gated.value;
  };
  for_each_element(f, count, tile.gate, tile.up, tile.value);
}

// `Step` is the distance between two of a row's gates.
template <class T, int Step>
void gate_row(const ExpertGate& a, i64 row) {
  const auto activation = a.kind == kSilu   ? &evaluate<kSilu>
                          : a.kind == kGelu ? &evaluate<kGelu>
                                            : &evaluate<kGeluTanh>;
  const i64 to_up = Step == 1 ? a.width : 1;
  const float scale = a.scales[row];
  double grad_scale = 0.0;
  Tile tile;
  for (i64 start = 0; start < a.width; start += kTile) {
    const i64 count = smaller(kTile, a.width - start), narrow = row * a.width + start;
    const i64 wide = 2 * row * a.width + Step * start;
    const T* both = static_cast<const T*>(a.both) + wide;
    SPEED_INDEPENDENT
    for (i64 i = 0; i < count; ++i) tile.gate[i] = load(both[Step * i]), tile.up[i] = load(both[Step * i + to_up]);
    activation(GateShape(a), tile, count);
    if (a.output) {
      const auto write = [=](T& output, float value) { store(output, value * scale); };
      for_each_element(write, count, static_cast<T*>(a.output) + narrow, tile.value);
    }
    if (!a.grad) continue;
    const T* grad = static_cast<const T*>(a.grad) + narrow;
    T* grad_both = static_cast<T*>(a.grad_both) + wide;
    grad_scale += sum_row([](const T& g, const float& value) { return load(g) * value; }, count, grad, tile.value);
    SPEED_INDEPENDENT
    for (i64 i = 0; i < count; ++i) {
      const float scaled = load(grad[i]) * scale;
      store(grad_both[Step * i], scaled * tile.gate[i]);
      store(grad_both[Step * i + to_up], scaled * tile.up[i]);
    }
  }
  if (a.grad) a.grad_scales[row] = float(grad_scale);
}

}  // namespace

#define VARIANT(T)                                                             \
  SPEED_KERNEL(expert_gate_##T)(i64 threads, ExpertGate a) {                   \
    const auto run = a.interleaved ? &gate_row<T, 2> : &gate_row<T, 1>;        \
    for_each_row(threads, a.rows, 2 * a.width, [&](i64 row) { run(a, row); }); \
  }

VARIANT(f32)
VARIANT(bf16)
VARIANT(f16)

}  // namespace SPEED_TARGET
