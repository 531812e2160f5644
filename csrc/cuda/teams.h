// How the norms share a row among threads.
#pragma once
#include "cuda/rows.h"

namespace gpu {

// A team of Threads threads takes a row, a tile at a time. Each thread holds Packs packs of N elements of a tile. With
// OneTile, a row fits in one tile, and stays in registers between the passes over it.
template <int N, int Threads, int Packs, bool OneTile>
struct Team {
  static constexpr int kPerBlock = kThreads / Threads, kTile = N * Threads * Packs;

  template <class T>
  struct Tile {
    Packed<T, N> packs[Packs];
    SPEED_INLINE Packed<T, N>& operator[](int pack) { return packs[pack]; }
  };

  static SPEED_INLINE int index() { return threadIdx.x / Threads; }
  static SPEED_INLINE int lane() { return threadIdx.x % Threads; }

  template <class F>
  static SPEED_INLINE void for_each_tile(i64 width, const F& f) {
    if constexpr (OneTile) {
      f(0);
    } else {
      for (i64 start = 0; start < width; start += kTile) f(start);
    }
  }

  // Calls f(pack, column) for this thread's packs, up to the end of the row.
  template <class Index, class F>
  static SPEED_INLINE void for_each_pack(Index start, i64 width, const F& f) {
#pragma unroll
    for (int pack = 0; pack < Packs; ++pack) {
      const Index column = start + (pack * Threads + lane()) * N;
      if (column < Index(width)) f(pack, column);
    }
  }

  // Packs past the end of the row repeat its start: loads with no branch between them are all in flight at once.
  template <class T, class Index>
  static SPEED_INLINE Tile<T> read_tile(const Matrix& matrix, i64 row, Index start, i64 width) {
    Tile<T> tile;
#pragma unroll
    for (int pack = 0; pack < Packs; ++pack) {
      const Index column = start + (pack * Threads + lane()) * N;
      tile[pack] = read<T, N>(matrix, row, column < Index(width) ? column : 0);
    }
    return tile;
  }

  template <class T, class Index>
  static SPEED_INLINE Tile<T> read_tile_or(float otherwise, const Matrix& matrix, i64 row, Index start, i64 width) {
    if (matrix.data) return read_tile<T>(matrix, row, start, width);
    Tile<T> tile;
#pragma unroll
    for (int pack = 0; pack < Packs; ++pack) tile[pack] = Packed<T, N>::of([=](int) { return otherwise; });
    return tile;
  }
};

}  // namespace gpu
