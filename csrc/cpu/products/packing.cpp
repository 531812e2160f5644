#include "cpu/products/packing.h"

namespace SPEED_TARGET {
namespace {

// `words(row, i)` is the vector that starts at word i of a row, where rows run as the source's memory does.
template <class Read>
void pack_words(const Read words, i64 rows, i64 count, bool transposes, Words to) {
  if (!transposes) {
    for (i64 row = 0; row < rows; ++row) {
      for (i64 i = 0; i < count; i += kLanes) store_vec(to.row(row) + i, words(row, i));
    }
    return;
  }
  for (i64 first = 0; first < rows; first += kLanes) {
    for (i64 i = 0; i < count; i += kLanes) {
      Vec square[kLanes];
      SPEED_UNROLL
      for (int row = 0; row < kLanes; ++row) square[row] = first + row < rows ? words(first + row, i) : splat(0.0f);
      transpose(square);
      SPEED_UNROLL
      for (int row = 0; row < kLanes; ++row) {
        if (i + row < count) store_vec(to.row(i + row) + first, square[row]);
      }
    }
  }
}

template <bool Available = kHasPairs>
void pack_pairs(Operand from, i64 lines, i64 depth, bool left, Words to) {
  if constexpr (Available) {
    const bf16* data = static_cast<const bf16*>(from.data);
    const i64 steps = steps_in(depth, true);
    if (from.depth_stride == 1) {
      const i64 apart = from.line_stride;
      const auto words = [=](i64 line, i64 step) {
        return load_pairs(data + line * apart + 2 * step, depth - 2 * step);
      };
      return pack_words(words, lines, steps, !left, to);
    }
    const i64 apart = from.depth_stride;
    const auto words = [=](i64 step, i64 line) {
      const bf16* first = data + 2 * step * apart + line;
      return load_pairs(first, 2 * step + 1 < depth ? first + apart : nullptr, lines - line);
    };
    pack_words(words, steps, lines, left, to);
  }
}

void pack(Operand from, i64 lines, i64 depth, bool pairs, bool left, Words to) {
  if (pairs) return pack_pairs(from, lines, depth, left, to);
  const bool along = from.depth_stride == 1;
  const i64 rows = along ? lines : depth, count = along ? depth : lines;
  const i64 apart = along ? from.line_stride : from.depth_stride;
  const auto of_type = [&](auto type) {
    const auto* data = static_cast<const decltype(type)*>(from.data);
    const auto words = [=](i64 row, i64 i) { return load_some(data + row * apart + i, count - i); };
    pack_words(words, rows, count, along != left, to);
  };
  from.type == kBool ? of_type(u8()) : with_type(from.type, of_type);
}

}  // namespace

void pack_left(Operand from, i64 lines, i64 depth, bool pairs, Words to) { pack(from, lines, depth, pairs, true, to); }

void pack_right(Operand from, i64 lines, i64 depth, bool pairs, Words to) {
  pack(from, lines, depth, pairs, false, to);
}

}  // namespace SPEED_TARGET
