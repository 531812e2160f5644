// The gradient of a weight or bias: a sum over rows that is the same for any number of threads.
//
// The rows are cut into parts, by their number alone. A task sums one part, and then the parts are added in order.
#pragma once
#include "cpu/tiles.h"

namespace SPEED_TARGET {

class ColumnSums {
 public:
  // `scratch` has 12 bytes for each column of each part. Nothing is summed if `result` is absent.
  ColumnSums(const Matrix& result, double* scratch, i64 rows, i64 part_rows, i64 width)
      : result_(result), totals_(scratch), rows_(rows), part_rows_(part_rows), width_(width),
        parts_(divide_up(rows, part_rows)) {}

  explicit operator bool() const { return result_.data != nullptr; }

  // Calls add(sums), which adds the span's terms to those floats. A part's rows have to come in order.
  template <class F>
  SPEED_INLINE void with_sums(i64 part, const Span& span, const F& add) const {
    // An fp32 sum of many terms drifts, and one in double is slow, so short runs in the first go into the second.
    const i64 index = span.row - part * part_rows_, offset = part * width_ + span.start;
    float* run = reinterpret_cast<float*>(totals_ + parts_ * width_) + offset;
    if (index == 0) {
      memset(totals_ + offset, 0, size_t(span.count) * sizeof(double));
      memset(run, 0, size_t(span.count) * sizeof(float));
    }
    add(run);
    if (index % kRun == kRun - 1 || index == part_rows_ - 1 || span.row == rows_ - 1) {
      for_each_element([](double& total, float& sum) { total += sum, sum = 0.0f; }, span.count, totals_ + offset, run);
    }
  }

  void finish(i64 threads) const {
    if (!result_.data) return;
    constexpr i64 kColumns = 256;
    parallel_for(parts_ * width_ >= 4 * kTaskElements ? threads : 1, divide_up(width_, kColumns), [&](i64 task) {
      const Span span{0, task * kColumns, smaller(kColumns, width_ - task * kColumns)};
      double sums[kColumns] = {};
      for (i64 part = 0; part < parts_; ++part) {
        const double* totals = totals_ + part * width_ + span.start;
        for_each_element([](double& sum, double total) { sum += total; }, span.count, sums, totals);
      }
      float rounded[kColumns];
      for_each_element([](float& x, double& sum) { x = float(sum); }, span.count, rounded, sums);
      write(result_, span, rounded);
    });
  }

 private:
  static constexpr i64 kRun = 8;

  Matrix result_;
  double* totals_;
  i64 rows_, part_rows_, width_, parts_;
};

}  // namespace SPEED_TARGET
