#include "common/norm.h"

#include "cpu/column_sums.h"

namespace SPEED_TARGET {
namespace {

// A row of one tile is converted once for all the passes over it.
constexpr i64 kTile = 4096;
using Reader = TileReader<kTile>;
using Draft = TileDraft<kTile>;

template <bool Centered>
void forward(const NormForward& a, float eps, i64 first_row, i64 end_row) {
  Reader input(a.input), residual(a.residual), total(a.total), weight(a.weight, a.width, 1.0f);
  Reader bias(a.bias, Centered ? a.width : 0, 0.0f);
  // The sum is read back after rounding, because that is all that backward will have.
  Reader& source = a.residual.data ? total : input;
  Draft draft;
  const double per_column = 1.0 / double(a.width);

  for (i64 row = first_row; row < end_row; ++row) {
    if (a.residual.data) {
      for_each_span<kTile>(row, 0, a.width, [&](const Span& span) {
        float* sum = draft(a.total, span);
        const auto f = [](float& y, float x, float r) { y = x + r; };
        map_span(f, Upcoming(a.residual, row + 1, span.start), span.count, sum, input(span), residual(span));
        write(a.total, span, sum);
      });
    }
    const auto mean_of = [&](const Matrix& upcoming, i64 upcoming_row, const auto f) {
      double sum = 0.0;
      for_each_span<kTile>(row, 0, a.width, [&](const Span& span) {
        sum += sum_span(f, Upcoming(upcoming, upcoming_row, span.start), span.count, source(span));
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

    for_each_span<kTile>(row, 0, a.width, [&](const Span& span) {
      float* output = draft(a.output, span);
      const auto f = [statistics](float& y, float x, float w, const float& b) {
        y = Centered ? statistics.normalize<true>(x) * w + b : statistics.normalize<false>(x) * w;
      };
      const TwoUpcoming next{{a.input, row + 1, span.start}, {a.total, row + 1, span.start}};
      map_span(f, next, span.count, output, source(span), weight(span.columns()), bias(span.columns()));
      write(a.output, span, output);
    });
  }
}

template <bool Centered>
void backward(const NormBackward& a, const ColumnSums& weight_sums, const ColumnSums& bias_sums, i64 part,
              i64 first_row, i64 end_row) {
  Reader grad_output(a.grad_output), input(a.input), weight(a.weight, a.width, 1.0f);
  Reader grad_total(a.grad_total, a.width, 0.0f);
  Draft draft;
  const double per_column = 1.0 / double(a.width);

  for (i64 row = first_row; row < end_row; ++row) {
    const RowStatistics statistics = static_cast<const RowStatistics*>(a.statistics.data)[row];
    const auto normal = [statistics](auto x) { return statistics.normalize<Centered>(x); };

    double grads = 0.0, products = 0.0;
    for_each_span<kTile>(row, 0, a.width, [&](const Span& span) {
      const float *dys = grad_output(span), *xs = input(span), *ws = weight(span.columns());
      const TwoUpcoming target{{a.grad_input, row, span.start}, {a.grad_total, row, span.start}};
      const Upcoming next{a.input, row + 1, span.start};
      const i64 count = span.count;
      if (weight_sums) {
        const auto f = [=](auto& sum, auto dy, auto w, auto x) {
          const auto product = dy * normal(x);
          sum += product;
          return product * w;
        };
        weight_sums.with_sums(part, span, [&](float* to) { products += sum_span(f, target, count, to, dys, ws, xs); });
      } else {
        const auto f = [=](auto dy, auto w, auto x) { return dy * normal(x) * w; };
        products += sum_span(f, target, count, dys, ws, xs);
      }
      if (Centered && bias_sums) {
        const auto f = [](auto& sum, auto dy, auto w) { return sum += dy, dy * w; };
        bias_sums.with_sums(part, span, [&](float* to) { grads += sum_span(f, next, count, to, dys, ws); });
      } else if (Centered) {
        grads += sum_span([](auto dy, auto w) { return dy * w; }, next, count, dys, ws);
      }
    });
    if (!a.grad_input.data) continue;

    const float mean_grad = float(grads * per_column), mean_product = float(products * per_column);
    for_each_span<kTile>(row, 0, a.width, [&](const Span& span) {
      float* grad = draft(a.grad_input, span);
      const auto f = [=](float& dx, float dy, float w, float x, float passed) {
        dx = statistics.gradient<Centered>(normal(x), dy * w, mean_grad, mean_product) + passed;
      };
      const TwoUpcoming next{{a.grad_output, row + 1, span.start}, {a.input, row + 1, span.start}};
      map_span(f, next, span.count, grad, grad_output(span), weight(span.columns()), input(span), grad_total(span));
      write(a.grad_input, span, grad);
      write(a.grad_copy, span, grad);
    });
  }
}

}  // namespace

SPEED_KERNEL(norm_forward)(i64 threads, const NormForward& a, float eps) {
  const i64 step = divide_up(2 * kTaskElements, a.width);
  parallel_for(threads, divide_up(a.rows, step), [&](i64 task) {
    (a.centered ? forward<true> : forward<false>)(a, eps, task * step, smaller(a.rows, (task + 1) * step));
  });
}

SPEED_KERNEL(norm_backward)(i64 threads, const NormBackward& a, i64 part_rows, double* for_weight, double* for_bias) {
  const ColumnSums weight_sums(a.grad_weight, for_weight, a.rows, part_rows, a.width);
  const ColumnSums bias_sums(a.grad_bias, for_bias, a.rows, part_rows, a.width);
  parallel_for(threads, divide_up(a.rows, part_rows), [&](i64 part) {
    const i64 first = part * part_rows, end = smaller(a.rows, first + part_rows);
    (a.centered ? backward<true> : backward<false>)(a, weight_sums, bias_sums, part, first, end);
  });
  weight_sums.finish(threads);
  bias_sums.finish(threads);
}

}  // namespace SPEED_TARGET
