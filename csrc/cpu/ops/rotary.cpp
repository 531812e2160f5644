#include "common/rotary.h"

#include "cpu/tiles.h"

namespace SPEED_TARGET {
namespace {

constexpr i64 kTile = 512;
using Reader = TileReader<kTile>;
using Draft = TileDraft<kTile>;

// The same columns in each half of a row.
class Halves {
 public:
  Halves(const Matrix& matrix, i64 half) : first_(matrix), second_(matrix), half_(half) {}

  struct Values {
    const float *first, *second;
  };

  Values operator()(const Span& span) {
    if (2 * half_ > kTile) return {first_(span), second_({span.row, span.start + half_, span.count})};
    // A head is usually so short that starting a second conversion would cost as much as doing it.
    const float* whole = first_({span.row, 0, 2 * half_});
    return {whole, whole + half_};
  }

 private:
  Reader first_, second_;
  i64 half_;
};

void rotate_token(const Rotary& a, i64 batch, i64 position) {
  Halves cos_of(a.cos.at(batch, position), a.half), sin_of(a.sin.at(batch, position), a.half);
  Draft first_draft, second_draft;
  for_each_span<kTile>(0, 0, a.half, [&](const Span& columns) {
    const Halves::Values cos = cos_of(columns), sin = sin_of(columns);
    const float *sin1 = a.transposed ? sin.second : sin.first, *sin2 = a.transposed ? sin.first : sin.second;
    const float sign = a.transposed ? -1.0f : 1.0f;
    const auto f = [sign](float& y1, float& y2, float x1, float x2, float c1, float c2, float s1, float s2) {
      y1 = x1 * c1 - x2 * (sign * s1);
      y2 = x2 * c2 + x1 * (sign * s2);
    };
    const auto rotate = [&](const Heads& from, const Heads& to, i64 heads) {
      const Matrix input = from.at(batch, position), output = to.at(batch, position);
      const i64 width = 2 * a.half;
      if (width > kTile) {
        Halves halves(input, a.half);
        for (i64 head = 0; head < heads; ++head) {
          const Span first{head, columns.start, columns.count}, second{head, columns.start + a.half, columns.count};
          const Halves::Values x = halves(first);
          float *y1 = first_draft(output, first), *y2 = second_draft(output, second);
          for_each_element(f, columns.count, y1, y2, x.first, x.second, cos.first, cos.second, sin1, sin2);
          write(output, first, y1), write(output, second, y2);
        }
        return;
      }
      // Heads that lie end to end are converted together.
      const i64 together = input.stride == width && output.stride == width ? kTile / width : 1;
      Reader read(input);
      for (i64 head = 0; head < heads; head += together) {
        const Span span{head, 0, smaller(together, heads - head) * width};
        const float* const x = read(span);
        float* const y = first_draft(output, span);
        for (i64 i = 0; i < span.count; i += width) {
          for_each_element(f, a.half, y + i, y + i + a.half, x + i, x + i + a.half, cos.first, cos.second, sin1, sin2);
        }
        write(output, span, y);
      }
    };
    rotate(a.query, a.new_query, a.query_heads);
    rotate(a.key, a.new_key, a.key_heads);
  });
}

}  // namespace

SPEED_KERNEL(rotary)(i64 threads, const Rotary& a) {
  const i64 step = divide_up(kTaskElements, (a.query_heads + a.key_heads) * a.half);
  parallel_for(threads, divide_up(a.tokens, step), [&](i64 task) {
    for (i64 token = task * step; token < smaller(a.tokens, (task + 1) * step); ++token) {
      rotate_token(a, token / a.length, token % a.length);
    }
  });
}

}  // namespace SPEED_TARGET
