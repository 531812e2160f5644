#include "common/functions.h"
#include "common/rotary.h"
#include "cuda/rows.h"

using namespace gpu;

constexpr int kHeads = 4;  // _HEADS_PER_THREAD in speed_strategy/ops/rotation.py.

// N pairs, as the two packs that hold them in memory.
template <class T, int N, bool Interleaved>
struct Pairs {
  Packed<T, N> low, high;

  // `pair` is the first of them, in a row whose pairs start at column `origin`, `gap` apart unless interleaved.
  static SPEED_INLINE i64 low_column(i64 origin, i64 pair) { return origin + (Interleaved ? 2 * pair : pair); }
  static SPEED_INLINE i64 step(i64 gap) { return Interleaved ? N : gap; }

  SPEED_INLINE float at(int i) const { return i < N ? low[i % N] : high[i % N]; }
  SPEED_INLINE float first(int i) const { return at(Interleaved ? 2 * i : i); }
  SPEED_INLINE float second(int i) const { return at(Interleaved ? 2 * i + 1 : N + i); }

  template <class First, class Second>
  static SPEED_INLINE Pairs of(const First& first, const Second& second) {
    const auto at = [&](int i) {
      const int pair = Interleaved ? i / 2 : i % N;
      return (Interleaved ? i % 2 : i / N) ? second(pair) : first(pair);
    };
    return {Packed<T, N>::of(at), Packed<T, N>::of([&](int i) { return at(N + i); })};
  }
};

// A thread takes the same N pairs in up to kHeads heads of one token, and reads cos and sin once for them all. The
// heads of query and key are numbered together. Neighbouring threads take neighbouring pairs and then heads, which is
// the order of a projection's output. Those past a head's last pair copy 2 N of its other columns.
template <class T, class Angle, int N, int Layout>
SPEED_INLINE void rotate(const Rotary& a) {
  using Input = Pairs<T, N, (Layout & kInterleavedInput) != 0>;
  using Output = Pairs<T, N, (Layout & kInterleavedOutput) != 0>;
  using Angles = Pairs<Angle, N, (Layout & kInterleavedAngles) != 0>;
  const i64 passed = Layout & (kPassesAfter | kPassesBefore) ? a.passed : 0;
  const i64 origin = Layout & kPassesBefore ? passed : 0;
  const int heads = int(a.query_heads + a.key_heads), slots = (heads + kHeads - 1) / kHeads;
  const u64 packs = (a.pairs + passed / 2) / N, item = u64(blockIdx.x) * kThreads + threadIdx.x;
  const u64 token = item / (packs * slots), in_token = item % (packs * slots);
  if (token >= u64(a.tokens)) return;
  const i64 batch = token / u64(a.length), position = token % u64(a.length);
  const int slot = int(in_token / packs);
  const i64 pair = in_token % packs * N;
  const bool copies = passed && pair >= a.pairs;
  const i64 column = copies ? 2 * (origin ? pair - a.pairs : pair) : Input::low_column(origin, pair);

  const auto head_of = [&](const Heads& query, const Heads& key, int head) {
    const bool is_query = head < a.query_heads;
    Matrix matrix = is_query ? query.at(batch, position) : key.at(batch, position);
    matrix.data = matrix.row<T>(is_query ? head : head - a.query_heads);
    return matrix;
  };

  Input x[kHeads];
#pragma unroll
  for (int h = 0; h < kHeads; ++h) {
    // Heads past the last repeat it: loads with no branch between them are all in flight at once.
    const Matrix input = head_of(a.query, a.key, smaller(slot + h * slots, heads - 1));
    x[h] = {read<T, N>(input, 0, column), read<T, N>(input, 0, column + (copies ? N : Input::step(a.pairs)))};
  }
  const auto angles_of = [&](const Heads& table) {
    const Matrix row = table.at(batch, position);
    const i64 low = Angles::low_column(0, copies ? 0 : pair), step = Angles::step(Layout & kSharedAngles ? 0 : a.pairs);
    return Angles{read<Angle, N>(row, 0, low), read<Angle, N>(row, 0, low + step)};
  };
  const Angles cos = angles_of(a.cos), sin = angles_of(a.sin);
  const bool transposed = a.layout & kTransposed;

#pragma unroll
  for (int h = 0; h < kHeads; ++h) {
    if (slot + h * slots >= heads) break;
    const auto y1 = [&](int i) {
      return multiply_add(x[h].first(i), cos.first(i), x[h].second(i) * (transposed ? sin.second(i) : -sin.first(i)));
    };
    const auto y2 = [&](int i) {
      return multiply_add(x[h].second(i), cos.second(i), x[h].first(i) * (transposed ? -sin.first(i) : sin.second(i)));
    };
    const Output y = copies ? Output{x[h].low, x[h].high} : Output::of(y1, y2);
    const Matrix output = head_of(a.new_query, a.new_key, slot + h * slots);
    const i64 low = copies ? column : Output::low_column(origin, pair);
    write(output, 0, low, y.low);
    write(output, 0, low + (copies ? N : Output::step(a.pairs)), y.high);
  }
}

extern "C" __global__ void __launch_bounds__(kThreads) rotary(SPEED_IN_PLACE Rotary a) { rotate<SPEED_VARIANT>(a); }
