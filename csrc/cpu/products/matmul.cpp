// out = alpha * left @ right + beta * addend, for a batch of matrices. speed_strategy/ops/products/matmul.py calls it.
//
// A task has a block of the result. For each slice of the depth, it packs one panel of the right operand at a time,
// which stays in the L2 cache while all the block's rows pass by. The slices alone decide the order of a sum.
#include "cpu/products/packing.h"
#include "cpu/products/workspace.h"

namespace SPEED_TARGET {
namespace {

#ifndef KC
#define KC 512
#endif
#ifndef PF
#define PF 7
#endif
#ifndef MC
#define MC 516
#endif
constexpr i64 kSliceSteps = KC, kPanelColumns = 64;
constexpr i64 kMostRows = MC, kMostColumns = 1024;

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

// Asks for a piece of a matrix, a few cache lines at a time, so that it arrives from memory during arithmetic.
class Prefetcher {
 public:
  Prefetcher(const Operand& from, i64 lines, i64 depth, i64 turns) {
    const bool along = from.depth_stride == 1;
    row_ = static_cast<const char*>(from.data);
    rows_ = along ? lines : depth;
    bytes_ = (along ? depth : lines) * size_of(from.type);
    stride_ = (along ? from.line_stride : from.depth_stride) * size_of(from.type);
    each_turn_ = divide_up(rows_ * divide_up(bytes_, 64), turns);
    if (!bytes_) rows_ = 0;
  }

  SPEED_INLINE void take_turn() {
    for (i64 i = 0; i < each_turn_ && rows_ > 0; ++i) {
      _mm_prefetch(row_ + offset_, _MM_HINT_T1);
      if ((offset_ += 64) >= bytes_) offset_ = 0, row_ += stride_, --rows_;
    }
  }

 private:
  const char* row_;
  i64 rows_, bytes_, stride_, each_turn_, offset_ = 0;
};

template <class T>
SPEED_INLINE void write_rows(const Product& p, Operand out, Operand addend, Words sums, i64 rows, i64 columns) {
  const Vec alpha = splat(float(p.alpha)), beta = splat(float(p.beta));
  for (i64 row = 0; row < rows; ++row) {
    T* to = out.line<T>(row);
    for (i64 i = 0; i < columns; i += kLanes) {
      Vec value = mul(load_vec(sums.row(row) + i), alpha);
      if (p.addend.first.data) {
        value = fused(load_some(addend.line<T>(row) + i, columns - i), beta, value);
      }
      store_some(to + i, value, columns - i);
    }
  }
}

class Blocks {
 public:
  Blocks(const Product& p, bool pairs, i64 threads) : p_(p), pairs_(pairs), slice_(kSliceSteps * (pairs ? 2 : 1)) {
    const Operand& left = p.left.first;
    // The last word of an odd depth would reach into whatever follows the row.
    in_place_ = left.depth_stride == 1 && (pairs ? (p.depth | left.line_stride) % 2 == 0 : left.type == kF32);
    i64 down = divide_up(p.rows, kMostRows), across = divide_up(p.columns, kMostColumns);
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
    const i64 turns = divide_up(rows, kTileRows);

    for (i64 start = 0; start < p_.depth; start += slice_) {
      const i64 depth = smaller(slice_, p_.depth - start), steps = steps_in(depth, pairs_);
      const bool last = start + depth == p_.depth;
      Words words = scratch.left;
      if (in_place_) {
        words = {static_cast<float*>(left.from(0, start).data), left.line_stride / (pairs_ ? 2 : 1)};
      } else {
        pack_left(left.from(0, start), rows, depth, pairs_, words);
      }
      for (i64 panel = 0; panel < columns; panel += kPanelColumns) {
        const i64 width = smaller(kPanelColumns, columns - panel);
        for (i64 i = 0; i < width; i += kTileColumns) {
          const Words to{scratch.right.row(i / kTileColumns), kTileColumns};
          pack_right(right.from(panel + i, start), smaller<i64>(kTileColumns, width - i), depth, pairs_, to);
        }
        const i64 next_panel = panel + width < columns ? panel + width : 0, next_start = next_panel ? start : start + depth;
        Prefetcher next(right.from(next_panel, next_start), smaller(kPanelColumns, columns - next_panel),
                        smaller(slice_, p_.depth - next_start), turns);
        for (i64 row = 0; row < rows; row += kTileRows) {
          const i64 height = smaller<i64>(kTileRows, rows - row);
          const Words sums = scratch.sums.from(p_.depth <= slice_ ? 0 : panel / kPanelColumns * rows_ + row, 0);
          if (PF & 1) next.take_turn();
          if (last && (PF & 2)) Prefetcher(out.from(row, panel), height, width, 1).take_turn();
          for (i64 i = 0; i < width; i += kTileColumns) {
            const Words across{scratch.right.row(i / kTileColumns), kTileColumns};
            multiply(sums.from(0, i), words.from(row, 0), across, height, smaller<i64>(kTileColumns, width - i), steps, pairs_, start > 0);
          }
          if (!last) continue;
          with_type(out.type, [&](auto type) {
            write_rows<decltype(type)>(p_, out.from(row, panel), addend.from(row, panel), sums, height, width);
          });
        }
      }
    }
  }

 private:
  const Product& p_;
  bool pairs_;
  i64 slice_, rows_, columns_, down_, across_;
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
