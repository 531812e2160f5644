#include "common/activation.h"

#include "cpu/column_sums.h"

#if defined(__SSE2__) || defined(_M_X64)
#define SPEED_SSE2
#include <emmintrin.h>
#endif

namespace SPEED_TARGET {
namespace {

// Short, so that all the buffers fit the L1 cache.
constexpr i64 kTile = 512;
using Reader = TileReader<kTile>;

// A task's part of the matrix.
struct Patch {
  i64 part, first_row, end_row, begin, end;

  template <class F>
  SPEED_INLINE void for_each(const F& f) const {
    for (i64 row = first_row; row < end_row; ++row) for_each_span<kTile>(row, begin, end, f);
  }
};

template <class F>
void for_each_patch(i64 threads, i64 rows, i64 part_rows, i64 width, const F& f) {
  const i64 across = divide_up(width, kTaskElements);
  parallel_for(threads, divide_up(rows, part_rows) * across, [&](i64 task) {
    const i64 part = task / across, first_row = part * part_rows, begin = task % across * kTaskElements;
    f(Patch{part, first_row, smaller(rows, first_row + part_rows), begin, smaller(width, begin + kTaskElements)});
  });
}

// A 16-bit input has so few values that looking them up is several times quicker than computing them.
template <i64 Kind, class T>
const Activated* table() {
  static const struct Table {
    Activated entries[1 << 16];
    Table() {
      for (i32 bits = 0; bits < 1 << 16; ++bits) entries[bits] = activate<Kind>(load(T{u16(bits)}));
    }
  } built;
  return built.entries;
}

// Gather instructions are slower than this on many CPUs.
template <bool Slopes>
void look_up(const Activated* table, const u16* indices, float* values, float* slopes, i64 count,
             [[maybe_unused]] const TwoUpcoming upcoming) {
  i64 i = 0;
#if defined(SPEED_SSE2)
  const auto two = [table](u16 a, u16 b) {
    const __m128 low = _mm_castsi128_ps(_mm_loadl_epi64(reinterpret_cast<const __m128i*>(table + a)));
    return _mm_loadh_pi(low, reinterpret_cast<const __m64*>(table + b));
  };
  while (i + Upcoming::kStep <= count) {
    upcoming.request(i);
    for (int step = 0; step < Upcoming::kStep / 4; ++step, i += 4) {
      u64 four;
      memcpy(&four, indices + i, sizeof(four));
      const __m128 a = two(u16(four), u16(four >> 16)), b = two(u16(four >> 32), u16(four >> 48));
      _mm_storeu_ps(values + i, _mm_shuffle_ps(a, b, _MM_SHUFFLE(2, 0, 2, 0)));
      if (Slopes) _mm_storeu_ps(slopes + i, _mm_shuffle_ps(a, b, _MM_SHUFFLE(3, 1, 3, 1)));
    }
  }
#endif
  for (; i < count; ++i) {
    values[i] = table[indices[i]].value;
    if (Slopes) slopes[i] = table[indices[i]].slope;
  }
}

// Fills `values`, and perhaps `slopes`, with those of the activation at input + bias.
template <i64 Kind, bool Slopes>
class Activator {
 public:
  Activator(const Matrix& input, const Matrix& bias, i64 width)
      : input_(input), adds_(bias.data), read_input_(input), read_bias_(bias, input.type == kF32 ? width : 0, -0.0f) {
    // The sum of an input and a bias of one dtype has that dtype too.
    if (input.type != kF32 && (!bias.data || bias.type == input.type)) {
      table_ = input.type == kBf16 ? table<Kind, bf16>() : table<Kind, f16>();
    }
  }

  void operator()(const Span& span, const TwoUpcoming upcoming) {
    if (!table_) {
      const auto f = [](float& value, float& slope, float x, float b) {
        const Activated activated = activate<Kind>(x + b);
        value = activated.value;
        if (Slopes) slope = activated.slope;
      };
      return map_span(f, upcoming, span.count, values, slopes, read_input_(span), read_bias_(span.columns()));
    }
    const u16* indices = input_.row<u16>(span.row) + span.start;
    alignas(64) u16 rounded[kTile];
    if (adds_) {
      const auto add = [](float& sum, float x, float b) { sum = x + b; };
      for_each_element(add, span.count, values, read_input_(span), read_bias_(span.columns()));
      write({rounded, 0, input_.type}, {0, 0, span.count}, values);
      indices = rounded;
    }
    look_up<Slopes>(table_, indices, values, slopes, span.count, upcoming);
  }

  alignas(64) float values[kTile], slopes[kTile];

 private:
  Matrix input_;
  bool adds_;
  const Activated* table_ = nullptr;
  Reader read_input_, read_bias_;
};

// What follows a span in memory, unless it ends a strided row.
Upcoming after(const Matrix& matrix, const Span& span) { return {matrix, span.row, span.start + span.count}; }
Upcoming at(const Matrix& matrix, const Span& span) { return {matrix, span.row, span.start}; }

template <i64 Kind>
void forward(const ActivationForward& a, const Patch& patch) {
  Activator<Kind, false> activator(a.input, a.bias, a.width);
  Reader up(a.up);
  patch.for_each([&](const Span& span) {
    activator(span, {at(a.output, span), a.up.data ? at(a.up, span) : after(a.input, span)});
    if (a.up.data) {
      map_span([](float& y, float u) { y *= u; }, after(a.input, span), span.count, activator.values, up(span));
    }
    write(a.output, span, activator.values);
  });
}

template <i64 Kind>
void backward(const ActivationBackward& a, const ColumnSums& bias_sums, const Patch& patch) {
  Activator<Kind, true> activator(a.input, a.bias, a.width);
  Reader grad_output(a.grad_output), up(a.up);
  // The gradients take the places of the activation's slopes and values.
  float *grad_input = activator.slopes, *grad_up = activator.values;
  patch.for_each([&](const Span& span) {
    activator(span, {at(a.grad_output, span), at(a.up.data ? a.up : a.grad_input, span)});
    if (a.output.data) {
      alignas(64) float output[kTile];
      for_each_element([](float& y, float value, float u) { y = value * u; }, span.count, output, grad_up, up(span));
      write(a.output, span, output);
    }
    if (a.up.data) {
      const auto f = [](float& dx, float& du, float dy, float u) { dx *= dy * u, du *= dy; };
      const TwoUpcoming next{after(a.input, span), after(a.grad_input, span)};
      map_span(f, next, span.count, grad_input, grad_up, grad_output(span), up(span));
      write(a.grad_up, span, grad_up);
    } else {
      map_span([](float& dx, float dy) { dx *= dy; }, after(a.input, span), span.count, grad_input, grad_output(span));
    }
    if (bias_sums) {
      float* sums = bias_sums.begin(patch.part, span);
      for_each_element([](float& sum, float dx) { sum += dx; }, span.count, sums, grad_input);
      bias_sums.end(patch.part, span);
    }
    write(a.grad_input, span, grad_input);
  });
}

}  // namespace

SPEED_KERNEL(activation_forward)(i64 threads, const ActivationForward& a) {
  const auto run = a.kind == kSilu ? &forward<kSilu> : a.kind == kGelu ? &forward<kGelu> : &forward<kGeluTanh>;
  for_each_patch(threads, a.rows, divide_up(kTaskElements, a.width), a.width, [&](const Patch& p) { run(a, p); });
}

SPEED_KERNEL(activation_backward)(i64 threads, const ActivationBackward& a, i64 part_rows, double* workspace) {
  const auto run = a.kind == kSilu ? &backward<kSilu> : a.kind == kGelu ? &backward<kGelu> : &backward<kGeluTanh>;
  const ColumnSums bias_sums(a.grad_bias, workspace, a.rows, part_rows, a.width);
  for_each_patch(threads, a.rows, part_rows, a.width, [&](const Patch& p) { run(a, bias_sums, p); });
  bias_sums.finish(threads);
}

}  // namespace SPEED_TARGET
