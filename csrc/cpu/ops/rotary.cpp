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

struct Turn {
  bool transposed;
  float sign;
  explicit Turn(const Rotary& a) : transposed(a.layout & kTransposed), sign(transposed ? -1.0f : 1.0f) {}

  SPEED_INLINE void operator()(float& y1, float& y2, float x1, float x2, float c1, float c2, float s1, float s2) const {
    y1 = x1 * c1 - x2 * (sign * s1);
    y2 = x2 * c2 + x1 * (sign * s2);
  }
};

// The usual layout.
void rotate_halves(const Rotary& a, i64 batch, i64 position) {
  const Turn f(a);
  Halves cos_of(a.cos.at(batch, position), a.pairs), sin_of(a.sin.at(batch, position), a.pairs);
  Draft first_draft, second_draft;
  for_each_span<kTile>(0, 0, a.pairs, [&](const Span& columns) {
    const Halves::Values cos = cos_of(columns), sin = sin_of(columns);
    const float *sin1 = f.transposed ? sin.second : sin.first, *sin2 = f.transposed ? sin.first : sin.second;
    const auto rotate = [&](const Heads& from, const Heads& to, i64 heads) {
      const Matrix input = from.at(batch, position), output = to.at(batch, position);
      const i64 width = 2 * a.pairs;
      if (width > kTile) {
        Halves halves(input, a.pairs);
        for (i64 head = 0; head < heads; ++head) {
          const Span first{head, columns.start, columns.count}, second{head, columns.start + a.pairs, columns.count};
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
          for_each_element(f, a.pairs, y + i, y + i + a.pairs, x + i, x + i + a.pairs, cos.first, cos.second, sin1,
                           sin2);
        }
        write(output, span, y);
      }
    };
    rotate(a.query, a.new_query, a.query_heads);
    rotate(a.key, a.new_key, a.key_heads);
  });
}

// Up to half a tile of a row's pairs. They start at column `origin`, and are interleaved or else `gap` columns apart.
struct Pairs {
  i64 origin, gap;
  bool interleaved;
  alignas(64) float first[kTile / 2], second[kTile / 2];

  Pairs(i64 origin, i64 gap, bool interleaved) : origin(origin), gap(gap), interleaved(interleaved) {}

  void get(Reader& read, const Span& span) {
    if (interleaved) {
      const float* both = read({span.row, origin + 2 * span.start, 2 * span.count});
      SPEED_INDEPENDENT
      for (i64 i = 0; i < span.count; ++i) first[i] = both[2 * i], second[i] = both[2 * i + 1];
      return;
    }
    const auto copy = [](float& to, float from) { to = from; };
    for_each_element(copy, span.count, +first, read({span.row, origin + span.start, span.count}));
    for_each_element(copy, span.count, +second, read({span.row, origin + gap + span.start, span.count}));
  }

  void put(const Matrix& matrix, const Span& span) const {
    if (!interleaved) {
      write(matrix, {span.row, origin + span.start, span.count}, first);
      return write(matrix, {span.row, origin + gap + span.start, span.count}, second);
    }
    Draft draft;
    const Span whole{span.row, origin + 2 * span.start, 2 * span.count};
    float* both = draft(matrix, whole);
    SPEED_INDEPENDENT
    for (i64 i = 0; i < span.count; ++i) both[2 * i] = first[i], both[2 * i + 1] = second[i];
    write(matrix, whole, both);
  }
};

// Any other layout.
void rotate_pairs(const Rotary& a, i64 batch, i64 position) {
  const Turn f(a);
  const i64 origin = a.layout & kPassesBefore ? a.passed : 0, passed_from = origin ? 0 : 2 * a.pairs;
  Pairs x(origin, a.pairs, a.layout & kInterleavedInput), y(origin, a.pairs, a.layout & kInterleavedOutput);
  Pairs cos(0, a.layout & kSharedAngles ? 0 : a.pairs, a.layout & kInterleavedAngles), sin(0, cos.gap, cos.interleaved);
  const float *sin1 = f.transposed ? sin.second : sin.first, *sin2 = f.transposed ? sin.first : sin.second;
  Reader read_cos(a.cos.at(batch, position)), read_sin(a.sin.at(batch, position));
  for_each_span<kTile / 2>(0, 0, a.pairs, [&](const Span& columns) {
    cos.get(read_cos, columns), sin.get(read_sin, columns);
    const auto rotate = [&](const Heads& from, const Heads& to, i64 heads) {
      const Matrix output = to.at(batch, position);
      Reader read(from.at(batch, position));
      for (i64 head = 0; head < heads; ++head) {
        const Span span{head, columns.start, columns.count};
        x.get(read, span);
        for_each_element(f, span.count, +y.first, +y.second, +x.first, +x.second, +cos.first, +cos.second, sin1, sin2);
        y.put(output, span);
        if (columns.start > 0) continue;
        const auto pass = [&](const Span& passed) { write(output, passed, read(passed)); };
        for_each_span<kTile>(head, passed_from, passed_from + a.passed, pass);
      }
    };
    rotate(a.query, a.new_query, a.query_heads);
    rotate(a.key, a.new_key, a.key_heads);
  });
}

}  // namespace

SPEED_KERNEL(rotary)(i64 threads, const Rotary& a) {
  const i64 step = divide_up(kTaskElements, (a.query_heads + a.key_heads) * a.pairs);
  const auto rotate_token = a.layout & ~kTransposed ? rotate_pairs : rotate_halves;
  parallel_for(threads, divide_up(a.tokens, step), [&](i64 task) {
    for (i64 token = task * step; token < smaller(a.tokens, (task + 1) * step); ++token) {
      rotate_token(a, token / a.length, token % a.length);
    }
  });
}

}  // namespace SPEED_TARGET
