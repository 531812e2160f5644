#include "common/cross_entropy.h"
#include "cuda/rows.h"

using namespace gpu;
using Element = SPEED_VARIANT;

constexpr int kPack = 16 / sizeof(Element);
// Loads that each thread has in flight.
constexpr int kUnroll = 4;

using Wide = Packed<Element, kPack>;
using Single = Packed<Element, 1>;

// A team of threads calls f(pack, column) on all of a row. With an odd number of classes, rows start anywhere, so the
// few elements before the first 16-byte boundary and after the last go one by one.
template <int Team, bool Backwards, class F>
SPEED_INLINE void for_each_pack(const Element* row, i64 classes, const F& f) {
  const int lane = threadIdx.x % Team;
  const int past_boundary = int(reinterpret_cast<u64>(row) % sizeof(Wide) / sizeof(Element));
  const int head = int(smaller<i64>((kPack - past_boundary) % kPack, classes));
  const i64 packs = (classes - head) / kPack;

  const i64 edge = lane < head ? lane : packs * kPack + lane;
  if (edge < classes) f(Single{{row[edge]}}, edge);

  constexpr int kStep = Backwards ? -Team : Team;
  i64 index = Backwards ? packs - 1 - lane : lane;
  for (i64 left = packs - lane; left > 0; left -= kUnroll * Team, index += kUnroll * kStep) {
    const Wide* source = reinterpret_cast<const Wide*>(row + head) + index;
    // All loads come first: f may store to the row, and the compiler couldn't move a load past that.
    Wide loaded[kUnroll];
#pragma unroll
    for (int i = 0; i < kUnroll; ++i) {
      if (i * Team < left) loaded[i] = source[i * kStep];
    }
#pragma unroll
    for (int i = 0; i < kUnroll; ++i) {
      if (i * Team < left) f(loaded[i], head + (index + i * kStep) * kPack);
    }
  }
}

// A softmax of the logits seen so far, so that one read of the row gives both its maximum and its sum.
struct RunningSoftmax {
  float maximum = kLowest, sum = 0.0f;
  // For label smoothing: the sum of maximum - logit, and its number of terms.
  float gaps = 0.0f, count = 0.0f;

  SPEED_INLINE void raise_to(float higher) {
    sum *= softmax_exp(maximum - higher);
    if (count > 0.0f) gaps = multiply_add(count, higher - maximum, gaps);
    maximum = higher;
  }

  template <int Width, bool Paired, class Cap>
  SPEED_INLINE void add(const Packed<Element, Width, Paired>& pack, const Cap& cap) {
    float values[Width], higher = maximum;
#pragma unroll
    for (int i = 0; i < Width; ++i) {
      values[i] = cap(pack[i]).value;
      // Passes over NaN, which shows up in the sum instead.
      higher = fmaxf(higher, values[i]);
    }
    raise_to(higher);
    float pack_sum = 0.0f, pack_gaps = 0.0f;
#pragma unroll
    for (int i = 0; i < Width; ++i) {
      pack_sum += softmax_exp(values[i] - maximum);
      pack_gaps += maximum - values[i];
    }
    sum += pack_sum;
    gaps += pack_gaps;
    count += Width;
  }
};

// A team past the last row reads nothing and writes nothing, but has to take part in the reductions.
template <int Team, class Cap>
SPEED_INLINE Softmax write_loss(const LossRows& rows, i64 row, const Cap& cap) {
  const bool exists = row < rows.count, leads = exists && threadIdx.x % Team == 0;
  const Element* logits = rows.logits_of<Element>(exists ? row : 0);
  const i64 label = leads ? rows.target[row] : -1;
  const float labelled = rows.is_class(label) ? load(logits[label]) : 0.0f;

  RunningSoftmax running;
  for_each_pack<Team, false>(logits, exists ? rows.classes : 0, [&](const auto& pack, i64) { running.add(pack, cap); });
  running.raise_to(block_max<Team>(running.maximum));
  const Softmax softmax{running.maximum, block_sum<Team>(running.sum)};

  float gap = leads ? (1.0f - rows.smoothing) * (softmax.maximum - cap(labelled).value) : 0.0f;
  if (rows.smoothing != 0.0f) gap += rows.smoothing * (running.gaps / float(rows.classes));
  // Needed without smoothing too: no thread may replace the labelled logit before the leader has read it.
  gap = block_sum<Team>(gap);
  if (leads) {
    rows.losses[row] = rows.loss(label, softmax, gap);
    if (rows.softmax) rows.softmax[row] = softmax;
  }
  return softmax;
}

template <int Width, bool Paired>
SPEED_INLINE void write(Element* to, const Packed<Element, Width, Paired>& pack, bool aligned) {
  if (aligned) return write(to, pack);
  const auto elements = bit_cast<Pack<Element, Width>>(pack);
#pragma unroll
  for (int i = 0; i < Width; ++i) to[i] = elements.values[i];
}

template <int Team, class Cap>
SPEED_INLINE void write_gradient(const LossRows& rows, i64 row, Softmax softmax, const Cap& cap) {
  const Element* logits = rows.logits_of<Element>(row);
  Element* grad = rows.grad_of<Element>(row);
  const i64 label = rows.target[row];

  if (label == rows.ignore_index) {
    // Nothing uses the loaded values, so the compiler drops the loads.
    return for_each_pack<Team, false>(grad, rows.classes, [&](auto pack, i64 column) {
      write(grad + column, pack.of([&](int) { return ignored_gradient(softmax); }));
    });
  }

  const LogitGradient gradient(rows, row, label, softmax);
  const bool aligned = (reinterpret_cast<u64>(grad) - reinterpret_cast<u64>(logits)) % sizeof(Wide) == 0;
  // Backwards, because the end of a row that was just read is the part most likely to be still in the L2 cache.
  for_each_pack<Team, true>(logits, rows.classes, [&](auto pack, i64 column) {
    constexpr int kWidth = sizeof(pack) / sizeof(Element);
    const int labelled = int(smaller<u64>(u64(label) - u64(column), kWidth));
    const auto of_logit = [&](int i) {
      return gradient(cap(pack[i]), i == labelled ? gradient.on_label : gradient.off_label);
    };
    write(grad + column, pack.of(of_logit), aligned);
  });
}

template <int Team, class Cap>
SPEED_INLINE void cross_entropy(const LossRows& rows, const Cap& cap) {
  const i64 row = i64(blockIdx.x) * (kThreads / Team) + threadIdx.x / Team;
  Softmax softmax{};
  if (rows.losses) {
    softmax = write_loss<Team>(rows, row, cap);
  } else if (row < rows.count) {
    softmax = rows.softmax[row];
  }
  if (rows.grad && row < rows.count) write_gradient<Team>(rows, row, softmax, cap);
}

template <int Team>
SPEED_INLINE void cross_entropy(const LossRows& rows) {
  if (rows.cap != 0.0f) return cross_entropy<Team>(rows, Capped(rows.cap, rows.scale));
  if (rows.scale != 1.0f) return cross_entropy<Team>(rows, Scaled{rows.scale});
  cross_entropy<Team>(rows, Uncapped());
}

extern "C" __global__ void __launch_bounds__(kThreads) block_for_each_row(SPEED_IN_PLACE LossRows rows) {
  cross_entropy<kThreads>(rows);
}

extern "C" __global__ void __launch_bounds__(kThreads) warp_for_each_row(SPEED_IN_PLACE LossRows rows) {
  cross_entropy<kWarp>(rows);
}
