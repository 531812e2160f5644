// out = alpha * left @ right + beta * addend, for a batch of matrices. speed_strategy/ops/products/matmul.py calls it.
//
// A task has a block of the result. For each slice of the depth, it packs one panel of the right operand at a time,
// which stays in the L2 cache while all the block's rows pass by. Blocks don't bear on the order of a sum.
#include "cpu/products/packing.h"
#include "cpu/products/workspace.h"

namespace SPEED_TARGET {
namespace {

constexpr i64 kSliceSteps = 512, kPanelColumns = 64;
// MKL sums a thin product in shorter runs, and so do we. A 16-bit product's error hides that of a long run.
constexpr i64 kThinSide = 16, kThinRunSteps = 32;
// A block's sides. Packing costs least beside arithmetic if the block is long where an operand is packed once.
constexpr i64 kShortSide = 512, kLongSide = 1024;

struct Matrices {
  Operand first;
  i64 batch_stride;

  Operand at(i64 index) const {
    Operand matrix = first;
    matrix.data = static_cast<char*>(first.data) + index * batch_stride * size_of(first.type);
    return matrix;
  }
};

// The lines of `out` and `addend` are rows, whose elements are adjacent. They have one dtype, and may be one tensor.
struct Product {
  Matrices out, addend, left, right;
  i64 batch, rows, columns, depth;
  double alpha, beta;
};

struct Scratch {
  Words left, right, sums;
};

template <class T>
SPEED_INLINE void write_rows(const Product& p, Operand out, Operand addend, Words sums, i64 rows, i64 columns) {
  const Vec alpha = splat(float(p.alpha)), beta = splat(float(p.beta));
  const bool adds = p.addend.first.data;
  for (i64 row = 0; row < rows; ++row) {
    for (i64 i = 0; i < columns; i += kLanes) {
      Vec value = mul(load_vec(sums.row(row) + i), alpha);
      if (adds) value = fused(load_some(addend.line<T>(row) + i, columns - i), beta, value);
      store_some(out.line<T>(row) + i, value, columns - i);
    }
  }
}

// A whole panel's width in bf16, which the instructions for pairs round in a fifth of the time.
template <bool Available = kHasPairs>
SPEED_INLINE void write_pairs(const Product& p, Operand out, Operand addend, Words sums, i64 rows) {
  if constexpr (Available) {
    const Vec alpha = splat(float(p.alpha)), beta = splat(float(p.beta));
    const bool adds = p.addend.first.data;
    for (i64 row = 0; row < rows; ++row) {
      const auto value = [&](i64 i) {
        const Vec scaled = mul(load_vec(sums.row(row) + i), alpha);
        return adds ? fused(load_some(addend.line<bf16>(row) + i, kLanes), beta, scaled) : scaled;
      };
      for (i64 i = 0; i < kPanelColumns; i += 2 * kLanes) {
        store_vec(reinterpret_cast<float*>(out.line<bf16>(row) + i), round_both(value(i), value(i + kLanes)));
      }
    }
  }
}

class Blocks {
 public:
  Blocks(const Product& p, bool pairs, i64 threads) : p_(p), pairs_(pairs), slice_(kSliceSteps * (pairs ? 2 : 1)) {
    const Operand& left = p.left.first;
    run_ = left.type != kF32 ? kSliceSteps : smaller(p.rows, p.columns) < kThinSide ? kThinRunSteps : kRunSteps;
    // The last word of an odd depth would reach into whatever follows the row.
    in_place_ = left.depth_stride == 1 && (pairs ? (p.depth | left.line_stride) % 2 == 0 : left.type == kF32);
    i64 down = divide_up(p.rows, in_place_ ? kLongSide : kShortSide);
    i64 across = divide_up(p.columns, in_place_ ? kShortSide : kLongSide);
    for (;;) {
      rows_ = round_up(divide_up(p.rows, down), kTileRows);
      columns_ = round_up(divide_up(p.columns, across), kPanelColumns);
      down_ = divide_up(p.rows, rows_), across_ = divide_up(p.columns, columns_);
      if (count() % threads == 0 || count() >= 8 * threads) break;
      // Each block packs its own operands, so cutting columns is free only if the left one is read in place.
      if (columns_ > kPanelColumns && (in_place_ || columns_ >= rows_)) {
        ++across;
      } else if (rows_ > 8 * kTileRows) {
        ++down;
      } else {
        break;
      }
    }
  }

  i64 count() const { return p_.batch * down_ * across_; }

  Scratch lay_out(Arena& arena) const {
    const i64 steps = steps_in(smaller(p_.depth, slice_), pairs_);
    const bool whole = p_.depth <= slice_;
    // A stride that isn't a power of two spreads the rows over the cache's sets.
    const Words left = arena.take(in_place_ ? 0 : rows_, steps + kLineWords);
    const Words right = arena.take(kPanelColumns / kTileColumns, steps * kTileColumns);
    return {left, right, arena.take(whole ? kTileRows : rows_ * (columns_ / kPanelColumns), kPanelColumns)};
  }

  void run(i64 task, const Scratch& scratch) const {
    const i64 index = task / (down_ * across_), top = task / across_ % down_ * rows_, edge = task % across_ * columns_;
    const i64 rows = smaller(rows_, p_.rows - top), columns = smaller(columns_, p_.columns - edge);
    const Operand left = p_.left.at(index).from(top, 0), right = p_.right.at(index).from(edge, 0);
    const Operand out = p_.out.at(index).from(top, edge), addend = p_.addend.at(index).from(top, edge);

    for (i64 start = 0; start < p_.depth; start += slice_) {
      const i64 depth = smaller(slice_, p_.depth - start), steps = steps_in(depth, pairs_);
      const bool first = start == 0, last = start + depth == p_.depth;
      const Operand slice = left.from(0, start);
      const Words words = in_place_ ? Words{slice.line<f32>(0), steps_in(slice.line_stride, pairs_)} : scratch.left;
      if (!in_place_) pack_left(slice, rows, depth, pairs_, words);

      for (i64 panel = 0; panel < columns; panel += kPanelColumns) {
        const i64 width = smaller(kPanelColumns, columns - panel);
        const auto strip = [&](i64 column) { return Words{scratch.right.row(column / kTileColumns), kTileColumns}; };
        const auto strip_width = [&](i64 column) { return smaller<i64>(kTileColumns, width - column); };
        for (i64 i = 0; i < width; i += kTileColumns) {
          pack_right(right.from(panel + i, start), strip_width(i), depth, pairs_, strip(i));
        }
        const i64 next = panel + width < columns ? panel + width : 0, next_start = next ? start : start + depth;
        Prefetcher next_panel(right.from(next, next_start), smaller(kPanelColumns, columns - next),
                              smaller(slice_, p_.depth - next_start),
                              divide_up(rows, kTileRows) * divide_up(width, kTileColumns));

        for (i64 row = 0; row < rows; row += kTileRows) {
          const i64 height = smaller<i64>(kTileRows, rows - row);
          const Words sums = scratch.sums.from(first && last ? 0 : panel / kPanelColumns * rows_ + row, 0);
          const Operand target = out.from(row, panel);
          for (i64 i = 0; i < width; i += kTileColumns) {
            // Asking for more at once would stall the arithmetic.
            next_panel.take_turn();
            if (last) prefetch(target.from(0, i), height, strip_width(i));
            multiply(sums.from(0, i), words.from(row, 0), strip(i), height, strip_width(i), steps, pairs_, !first,
                     run_);
          }
          if (last) write(target, addend.from(row, panel), sums, height, width);
        }
      }
    }
  }

 private:
  SPEED_INLINE void write(Operand out, Operand addend, Words sums, i64 rows, i64 columns) const {
    if (pairs_ && out.type == kBf16 && columns == kPanelColumns) return write_pairs(p_, out, addend, sums, rows);
    with_type(out.type, [&](auto type) { write_rows<decltype(type)>(p_, out, addend, sums, rows, columns); });
  }

  const Product& p_;
  bool pairs_;
  i64 slice_, run_, rows_, columns_, down_, across_;
  bool in_place_;
};

}  // namespace

SPEED_KERNEL(matmul)(i64 threads, const Product& product, i64 pairs, Workspace& workspace) {
  const Blocks blocks(product, pairs, threads);
  Arena sizes;
  blocks.lay_out(sizes);
  Arena arena = workspace.arena();
  const Words scratch = arena.take(smaller(threads, blocks.count()), sizes.used());
  if (!workspace.holds(arena)) return;
  for_each_task(threads, blocks.count(), scratch, [&](i64 task, float* memory) {
    Arena own(memory);
    blocks.run(task, blocks.lay_out(own));
  });
}

}  // namespace SPEED_TARGET
