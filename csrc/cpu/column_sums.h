// The gradient of a weight or bias: a sum over rows that is the same for any number of threads.
//
// The rows are cut into parts, by their number alone. A task sums one part, and then the parts are added in order.
#pragma once
#include "cpu/tiles.h"

namespace SPEED_TARGET {

class ColumnSums {
 public:
  // `workspace` has 12 bytes for each column of each part. Nothing is summed if `result` is absent.
  ColumnSums(const Matrix& result, double* workspace, i64 rows, i64 part_rows, i64 width)
      : result_(result), totals_(workspace), rows_(rows), part_rows_(part_rows), width_(width),
        parts_(divide_up(rows, part_rows)) {}

  explicit operator bool() const { return result_.data != nullptr; }

  // The floats to add a span's terms to, before calling `end`. A part's rows have to come in order.
  float* begin(i64 part, const Span& span) const {
    if (span.row == part * part_rows_) {
      memset(totals(part, span), 0, size_t(span.count) * sizeof(double));
      memset(run(part, span), 0, size_t(span.count) * sizeof(float));
    }
    return run(part, span);
  }

  // An fp32 sum of many terms drifts, and one in double is slow, so short runs in the first go into the second.
  void end(i64 part, const Span& span) const {
    const i64 index = span.row - part * part_rows_;
    if (index % kRun == kRun - 1 || index == part_rows_ - 1 || span.row == rows_ - 1) {
      const auto f = [](double& total, float& sum) { total += sum, sum = 0.0f; };
      for_each_element(f, span.count, totals(part, span), run(part, span));
    }
  }

  void finish(i64 threads) const {
    if (!result_.data) return;
    constexpr i64 kColumns = 256;
    parallel_for(parts_ * width_ >= 4 * kTaskElements ? threads : 1, divide_up(width_, kColumns), [&](i64 task) {
      const Span span{0, task * kColumns, smaller(kColumns, width_ - task * kColumns)};
      double sums[kColumns] = {};
      for (i64 part = 0; part < parts_; ++part) {
        for_each_element([](double& sum, double total) { sum += total; }, span.count, sums, totals(part, span));
      }
      float rounded[kColumns];
      for_each_element([](float& x, double& sum) { x = float(sum); }, span.count, rounded, sums);
      write(result_, span, rounded);
    });
  }

 private:
  static constexpr i64 kRun = 8;

  double* totals(i64 part, const Span& span) const { return totals_ + part * width_ + span.start; }

  float* run(i64 part, const Span& span) const {
    return reinterpret_cast<float*>(totals_ + parts_ * width_) + part * width_ + span.start;
  }

  Matrix result_;
  double* totals_;
  i64 rows_, part_rows_, width_, parts_;
};

}  // namespace SPEED_TARGET
