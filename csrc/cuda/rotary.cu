#include "common/functions.h"
#include "common/rotary.h"
#include "cuda/rows.h"

using namespace gpu;

constexpr int kHeads = 4;  // _HEADS_PER_THREAD in speed_strategy/ops/rotation.py.

// A thread takes the same N columns of both halves in up to kHeads heads of one token, and reads cos and sin once for
// them all. The heads of query and key are numbered together. Neighbouring threads take neighbouring columns and then
// heads, which is the order of a projection's output.
template <class T, class Angle, int N>
SPEED_INLINE void rotate(const Rotary& a) {
  const int heads = int(a.query_heads + a.key_heads), slots = (heads + kHeads - 1) / kHeads;
  const u64 packs = a.half / N, item = u64(blockIdx.x) * kThreads + threadIdx.x;
  const u64 token = item / (packs * slots), in_token = item % (packs * slots);
  if (token >= u64(a.tokens)) return;
  const i64 batch = token / u64(a.length), position = token % u64(a.length);
  const int slot = int(in_token / packs);
  const i64 first = in_token % packs * N, second = first + a.half;

  const auto head_of = [&](const Heads& query, const Heads& key, int head) {
    const bool is_query = head < a.query_heads;
    Matrix matrix = is_query ? query.at(batch, position) : key.at(batch, position);
    matrix.data = matrix.row<T>(is_query ? head : head - a.query_heads);
    return matrix;
  };

  Packed<T, N> x1[kHeads], x2[kHeads];
#pragma unroll
  for (int h = 0; h < kHeads; ++h) {
    // Heads past the last repeat it: loads with no branch between them are all in flight at once.
    const Matrix input = head_of(a.query, a.key, smaller(slot + h * slots, heads - 1));
    x1[h] = read<T, N>(input, 0, first);
    x2[h] = read<T, N>(input, 0, second);
  }
  const Matrix cos = a.cos.at(batch, position), sin = a.sin.at(batch, position);
  const auto cos1 = read<Angle, N>(cos, 0, first), cos2 = read<Angle, N>(cos, 0, second);
  const auto sin1 = read<Angle, N>(sin, 0, a.transposed ? second : first);
  const auto sin2 = read<Angle, N>(sin, 0, a.transposed ? first : second);
  const float sign = a.transposed ? -1.0f : 1.0f;

#pragma unroll
  for (int h = 0; h < kHeads; ++h) {
    if (slot + h * slots >= heads) break;
    const Matrix output = head_of(a.new_query, a.new_key, slot + h * slots);
    const auto y1 = [&](int i) { return multiply_add(x1[h][i], cos1[i], x2[h][i] * (-sign * sin1[i])); };
    const auto y2 = [&](int i) { return multiply_add(x2[h][i], cos2[i], x1[h][i] * (sign * sin2[i])); };
    write(output, 0, first, Packed<T, N>::of(y1));
    write(output, 0, second, Packed<T, N>::of(y2));
  }
}

extern "C" __global__ void __launch_bounds__(kThreads) rotary(SPEED_IN_PLACE Rotary a) { rotate<SPEED_VARIANT>(a); }
