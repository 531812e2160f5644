#include "common/norm.h"

#include "cpu/column_sums.h"
#include "cpu/vectors.h"

namespace SPEED_TARGET {
namespace {

// A row of one tile is converted once for all the passes over it.
constexpr i64 kTile = 4096;

// bf16 is so cheap to widen that it is better done in every pass, leaving the L1 cache to the rest.
struct Bf16Reader {
  Matrix matrix;
  explicit Bf16Reader(const Matrix& source) : matrix(source) {}
  const bf16* operator()(const Span& span) const { return matrix.row<bf16>(span.row) + span.start; }
};

using AnyReader = TileReader<kTile>;

// Results are rounded this many at a time, again to leave room in the L1 cache.
constexpr i64 kPiece = 512;
using Draft = TileDraft<kPiece>;

template <class F>
SPEED_INLINE void for_each_piece(const Span& span, const F& f) {
  for_each_span<kPiece>(span.row, span.start, span.start + span.count,
                        [&](const Span& piece) { f(piece, piece.start - span.start); });
}

void add_residual(const NormForward& a, i64 row) {
  TileReader<kPiece> input(a.input), residual(a.residual);
  Draft draft;
  for_each_span<kPiece>(row, 0, a.width, [&](const Span& span) {
    float* sum = draft(a.total, span);
    const auto f = [](float& y, float x, float r) { y = x + r; };
    map_span(f, Upcoming(a.residual, row + 1, span.start), span.count, sum, input(span), residual(span));
    write(a.total, span, sum);
  });
}

template <bool Centered, class Reader>
void forward(const NormForward& a, float eps, i64 first_row, i64 end_row) {
  // The sum is read back after rounding, because that is all that backward will have.
  Reader source(a.residual.data ? a.total : a.input);
  AnyReader weight(a.weight, a.width, 1.0f), bias(a.bias, Centered ? a.width : 0, 0.0f);
  Draft draft;
  const double per_column = 1.0 / double(a.width);

  for (i64 row = first_row; row < end_row; ++row) {
    if (a.residual.data) add_residual(a, row);
    const auto mean_of = [&](const Matrix& upcoming, i64 upcoming_row, const auto f) {
      double sum = 0.0, unused = 0.0;
      for_each_span<kTile>(row, 0, a.width, [&](const Span& span) {
        const auto term = [f](auto& first, auto&, auto x) { first = f(x); };
        add_sums(sum, unused, term, Upcoming(upcoming, upcoming_row, span.start), span.count, source(span));
      });
      return sum * per_column;
    };
    RowStatistics statistics{};
    if (Centered) statistics.mean = float(mean_of(a.input, row + 1, [](auto x) { return x; }));
    const double variance = mean_of(a.output, row, [statistics](auto x) {
      const auto deviation = statistics.deviation<Centered>(x);
      return deviation * deviation;
    });
    statistics.scale = float(1.0 / sqrt(variance + eps));
    static_cast<RowStatistics*>(a.statistics.data)[row] = statistics;

    const auto f = [statistics](auto& y, auto x, auto w, [[maybe_unused]] const auto& b) {
      y = statistics.normalize<Centered>(x) * w;
      if (Centered) y += b;
    };
    for_each_span<kTile>(row, 0, a.width, [&](const Span& span) {
      const auto* xs = source(span);
      const float *ws = weight(span.columns()), *bs = Centered ? bias(span.columns()) : ws;
      for_each_piece(span, [&](const Span& piece, i64 offset) {
        float* output = draft(a.output, piece);
        const TwoUpcoming next{{a.input, row + 1, piece.start}, {a.total, row + 1, piece.start}};
        map_vectors(f, next, piece.count, output, xs + offset, ws + offset, bs + offset);
        write(a.output, piece, output);
      });
    });
  }
}

struct Sums {
  ColumnSums weight, bias;
};

template <bool Centered, class Reader>
void backward(const NormBackward& a, const Sums& sums, i64 part, i64 first_row, i64 end_row) {
  Reader grad_output(a.grad_output), input(a.input);
  AnyReader weight(a.weight, a.width, 1.0f);
  TileReader<kPiece> grad_total(a.grad_total, a.width, 0.0f);
  Draft draft;
  const double per_column = 1.0 / double(a.width);

  for (i64 row = first_row; row < end_row; ++row) {
    const RowStatistics statistics = static_cast<const RowStatistics*>(a.statistics.data)[row];
    const auto normal = [statistics](auto x) { return statistics.normalize<Centered>(x); };

    double products = 0.0, grads = 0.0;
    for_each_span<kTile>(row, 0, a.width, [&](const Span& span) {
      const auto *dys = grad_output(span), *xs = input(span);
      const float* ws = weight(span.columns());
      const TwoUpcoming next{{a.grad_input, row, span.start}, {a.grad_total, row, span.start}};
      // The row's sums, in one pass with those of the weight's columns and then the bias's, if they are given.
      const auto add_all = [&](auto*... columns) {
        const auto f = [=](auto& product, auto& grad, auto dy, auto w, auto x, auto&... column_sums) {
          [[maybe_unused]] const decltype(dy) terms[] = {dy * normal(x), dy};
          [[maybe_unused]] int index = 0;
          ((column_sums += terms[index++]), ...);
          product = terms[0] * w;
          if (Centered) grad = dy * w;
        };
        add_sums(products, grads, f, next, span.count, dys, ws, xs, columns...);
      };
      if (Centered && sums.bias && sums.weight) {
        add_all(sums.weight.begin(part, span), sums.bias.begin(part, span));
      } else if (sums.weight) {
        add_all(sums.weight.begin(part, span));
      } else {
        add_all();
        if (Centered && sums.bias) {
          map_vectors([](auto& sum, auto dy) { sum += dy; }, next, span.count, sums.bias.begin(part, span), dys);
        }
      }
      if (sums.weight) sums.weight.end(part, span);
      if (sums.bias) sums.bias.end(part, span);
    });
    if (!a.grad_input.data) continue;

    const float mean_grad = float(grads * per_column), mean_product = float(products * per_column);
    const auto f = [=](auto& dx, auto dy, auto w, auto x, auto passed) {
      dx = statistics.gradient<Centered>(normal(x), dy * w, mean_grad, mean_product) + passed;
    };
    for_each_span<kTile>(row, 0, a.width, [&](const Span& span) {
      const auto *dys = grad_output(span), *xs = input(span);
      const float* ws = weight(span.columns());
      for_each_piece(span, [&](const Span& piece, i64 offset) {
        float* grad = draft(a.grad_input, piece);
        const TwoUpcoming next{{a.grad_output, row + 1, piece.start}, {a.input, row + 1, piece.start}};
        map_vectors(f, next, piece.count, grad, dys + offset, ws + offset, xs + offset, grad_total(piece));
        write(a.grad_input, piece, grad);
        write(a.grad_copy, piece, grad);
      });
    });
  }
}

}  // namespace

SPEED_KERNEL(norm_forward)(i64 threads, const NormForward& a, float eps) {
  const bool is_bf16 = (a.residual.data ? a.total : a.input).type == kBf16;
  const auto run = a.centered ? (is_bf16 ? &forward<true, Bf16Reader> : &forward<true, AnyReader>)
                              : (is_bf16 ? &forward<false, Bf16Reader> : &forward<false, AnyReader>);
  // A task starts by widening the parameters, and its first row isn't prefetched.
  const i64 step = larger(divide_up(kTaskElements, a.width), smaller<i64>(32, a.rows / (4 * threads)));
  parallel_for(threads, divide_up(a.rows, step),
               [&](i64 task) { run(a, eps, task * step, smaller(a.rows, (task + 1) * step)); });
}

SPEED_KERNEL(norm_backward)(i64 threads, const NormBackward& a, i64 part_rows, double* for_weight, double* for_bias) {
  const bool is_bf16 = a.input.type == kBf16 && a.grad_output.type == kBf16;
  const auto run = a.centered ? (is_bf16 ? &backward<true, Bf16Reader> : &backward<true, AnyReader>)
                              : (is_bf16 ? &backward<false, Bf16Reader> : &backward<false, AnyReader>);
  const Sums sums{{a.grad_weight, for_weight, a.rows, part_rows, a.width},
                  {a.grad_bias, for_bias, a.rows, part_rows, a.width}};
  parallel_for(threads, divide_up(a.rows, part_rows),
               [&](i64 part) { run(a, sums, part, part * part_rows, smaller(a.rows, (part + 1) * part_rows)); });
  sums.weight.finish(threads);
  sums.bias.finish(threads);
}

}  // namespace SPEED_TARGET
