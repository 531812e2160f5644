// Many tensors in one call. speed_strategy/ops/core/table.py writes these structs.
#pragma once
#include "common/numeric.h"

namespace SPEED_TARGET {

// N tensors that are walked together, such as a weight, its gradient and its moments.
template <int N>
struct Row {
  i64 first_chunk;
  i64 numel;
  void* data[N];
};

// A run of one row's elements: the work of one GPU block or one CPU task.
template <int N>
struct Chunk {
  const Row<N>& row;
  int row_index;
  i64 start;
  int count;

  template <class T>
  SPEED_INLINE T* column(int index) const {
    return static_cast<T*>(row.data[index]) + start;
  }
};

template <int N>
SPEED_INLINE Chunk<N> find_chunk(const Row<N>* rows, i64 row_count, i64 chunk_size, i64 index) {
  // An empty row has the same first_chunk as the row after it, so it is the last match that counts.
  int low = 0, high = int(row_count) - 1;
  while (low < high) {
    const int middle = (low + high + 1) / 2;
    if (rows[middle].first_chunk <= index) {
      low = middle;
    } else {
      high = middle - 1;
    }
  }
  const i64 start = (index - rows[low].first_chunk) * chunk_size;
  return {rows[low], low, start, int(smaller(chunk_size, rows[low].numel - start))};
}

}  // namespace SPEED_TARGET
