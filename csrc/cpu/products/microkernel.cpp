#include "cpu/products/microkernel.h"

namespace SPEED_TARGET {
namespace {

template <bool Pairs, int Rows, int Vectors>
SPEED_INLINE void multiply_run(Words sums, Words left, Words right, i64 steps, bool adds) {
  Vec tile[Rows][Vectors];
  SPEED_UNROLL
  for (int row = 0; row < Rows; ++row) {
    SPEED_UNROLL
    for (int v = 0; v < Vectors; ++v) tile[row][v] = splat(0.0f);
  }
  // A step of AVX2 is so short that the loop's own instructions count.
#if defined(__GNUC__) && !defined(__AVX512F__)
#pragma GCC unroll 4
#endif
  for (i64 step = 0; step < steps; ++step) {
    Vec across[Vectors];
    SPEED_UNROLL
    for (int v = 0; v < Vectors; ++v) across[v] = load_vec(right.row(step) + v * kLanes);
    SPEED_UNROLL
    for (int row = 0; row < Rows; ++row) {
      float word;
      memcpy(&word, left.row(row) + step, sizeof(word));
      const Vec each = splat(word);
      SPEED_UNROLL
      for (int v = 0; v < Vectors; ++v) {
        if constexpr (Pairs) {
          tile[row][v] = fused_pairs(each, across[v], tile[row][v]);
        } else {
          tile[row][v] = fused(each, across[v], tile[row][v]);
        }
      }
    }
  }
  SPEED_UNROLL
  for (int row = 0; row < Rows; ++row) {
    SPEED_UNROLL
    for (int v = 0; v < Vectors; ++v) {
      float* to = sums.row(row) + v * kLanes;
      store_vec(to, adds ? add(load_vec(to), tile[row][v]) : tile[row][v]);
    }
  }
}

// All the rows of one to four vectors of columns.
template <bool Pairs, int Vectors, int Rows = kTileRows>
void multiply_rows(Words sums, Words left, Words right, i64 rows, i64 steps, bool adds, i64 run) {
  i64 row = 0;
  for (; row + Rows <= rows; row += Rows) {
    for (i64 step = 0; step < steps; step += run) {
      multiply_run<Pairs, Rows, Vectors>(sums.from(row, 0), left.from(row, step), right.from(step, 0),
                                         smaller(run, steps - step), adds || step);
    }
  }
  if constexpr (Rows > 1) {
    constexpr int kFewer = Rows > 4 ? 4 : Rows / 2;
    if (row == rows) return;
    multiply_rows<Pairs, Vectors, kFewer>(sums.from(row, 0), left.from(row, 0), right, rows - row, steps, adds, run);
  }
}

template <bool Pairs, int Vectors = kTileVectors>
SPEED_INLINE void multiply_columns(Words sums, Words left, Words right, i64 rows, i64 vectors, i64 steps, bool adds,
                                   i64 run) {
  for (; vectors >= Vectors; vectors -= Vectors) {
    multiply_rows<Pairs, Vectors>(sums, left, right, rows, steps, adds, run);
    sums.data += Vectors * kLanes, right.data += Vectors * kLanes;
  }
  if constexpr (Vectors > 1) multiply_columns<Pairs, Vectors - 1>(sums, left, right, rows, vectors, steps, adds, run);
}

}  // namespace

void multiply(Words sums, Words left, Words right, i64 rows, i64 columns, i64 steps, bool pairs, bool adds, i64 run) {
  const i64 vectors = divide_up(columns, kLanes);
  if (pairs) return multiply_columns<kHasPairs>(sums, left, right, rows, vectors, steps, adds, run);
  multiply_columns<false>(sums, left, right, rows, vectors, steps, adds, run);
}

}  // namespace SPEED_TARGET
