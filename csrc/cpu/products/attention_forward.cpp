// A task is a block of queries. It goes through the tiles that it sees with a running maximum and sum for each query.
#include <float.h>

#include "common/functions.h"
#include "cpu/products/attention.h"

namespace SPEED_TARGET {
namespace {

struct Tile {
  Words keys, values_transposed;

  Tile(const Attention& a, Arena& arena)
      : keys(arena.take(kBlock, a.steps(a.width))), values_transposed(arena.take(a.value_width, a.steps(kBlock))) {}
};

struct Scratch {
  Words queries, scores, weights, out_transposed;

  Scratch(const Attention& a, Arena& arena)
      : queries(arena.take(a.steps(a.width), kBlock)),
        scores(arena.take(kBlock, kBlock)),
        weights(arena.take(kBlock, kBlock)),
        out_transposed(arena.take(a.value_width, kBlock)) {}
};

// Turns a tile's scores into weights, and brings what has been summed so far down to the new maxima.
template <bool Pairs>
void weigh(const Scratch& s, Words weights, i64 queries, i64 keys, i64 rows_so_far, float scale_by, float* maxima,
           float* sums) {
  const Vec scale = splat(scale_by);
  const Words scores = s.scores, out = s.out_transposed;
  for (i64 lane = 0; lane < queries; lane += kLanes) {
    const auto score = [&](i64 key) { return mul(load_vec(scores.row(key) + lane), scale); };
    const Vec before = load_vec(maxima + lane);
    Vec even = before, odd = before;
    // This passes over a NaN, which shows in the sum instead.
    for (i64 key = 0; key < keys; key += 2) even = maximum(score(key), even), odd = maximum(score(key + 1), odd);
    const Vec top = maximum(even, odd), decay = exponential(sub(before, top));
    Vec sum = splat(0.0f);
    for (i64 key = 0; key < keys; key += 2) {
      const Vec first = exponential(sub(score(key), top)), second = exponential(sub(score(key + 1), top));
      sum = add(sum, add(first, second));
      store_right<Pairs>(weights, key, lane, first, second);
    }
    store_vec(maxima + lane, top);
    store_vec(sums + lane, fused(load_vec(sums + lane), decay, sum));
    if (!lanes_where<_CMP_NEQ_UQ>(before, top)) continue;
    for (i64 row = 0; row < rows_so_far; ++row)
      store_vec(out.row(row) + lane, mul(load_vec(out.row(row) + lane), decay));
  }
}

void attend(const Attention& a, const Visibility& visibility, const Block& block, Words tiles, const Scratch& s) {
  alignas(64) float maxima[kBlock], sums[kBlock] = {};
  // Not infinite, so that subtracting it from a hidden score gives no NaN.
  for (float& each : maxima) each = -FLT_MAX;
  pack_right(block.of(a.query), block.count, a.width, a.pairs, s.queries);
  const Words weights = a.pairs ? s.weights : s.scores;
  bool begun = false;
  for (i64 index = 0; index < a.tiles(); ++index) {
    if (!visibility.sees(block, index)) continue;
    const Tile tile = laid_out<Tile>(a, tiles.row(index));
    const i64 keys = a.keys_in(index), steps = a.steps(a.real_keys_in(index));
    multiply(s.scores, tile.keys, s.queries, keys, block.count, a.steps(a.width), a.pairs, false);
    const float scale = visibility.apply(block, index, s.scores, s.weights);
    (a.pairs ? weigh<kHasPairs> : weigh<false>)(s, weights, block.count, keys, begun ? a.value_width : 0, scale, maxima,
                                                sums);
    multiply(s.out_transposed, tile.values_transposed, weights, a.value_width, block.count, steps, a.pairs, begun);
    begun = true;
  }

  // As in torch, a query that sees no key gets zeros, and a logarithm of zero.
  alignas(64) float logs[kBlock];
  const auto finish = [](float& top, float& sum, float& log) {
    top = sum == 0.0f ? 0.0f : top;
    sum = sum == 0.0f ? 1.0f : sum;
    log = fast_log(sum);
  };
  for_each_element(finish, kBlock, maxima, sums, logs);
  for (i64 i = 0; i < block.count; ++i) {
    if (a.maxima.data) *block.of(a.maxima).line<f32>(i) = maxima[i];
    *block.of(a.log_sums).line<f32>(i) = a.maxima.data ? logs[i] : maxima[i] + logs[i];
  }
  for (i64 row = 0; row < a.value_width; ++row) {
    for (i64 lane = 0; lane < block.count; lane += kLanes) {
      float* const out = s.out_transposed.row(row) + lane;
      store_vec(out, begun ? div(load_vec(out), load_vec(sums + lane)) : splat(0.0f));
    }
  }
  write_transposed(s.out_transposed, 1.0f, block.count, a.value_width, block.of(a.out), s.scores);
}

}  // namespace

SPEED_KERNEL(attention_forward)(i64 threads, const AttentionArguments& arguments, i64 pairs, Workspace& workspace) {
  const Attention a{arguments, pairs != 0};
  const i64 tile_words = words_of<Tile>(a), at_a_time = groups_at_a_time(a, threads, a.tiles() * tile_words);
  Arena arena = workspace.arena();
  const Visibility visibility(a, arena);
  const Words tiles = arena.take(at_a_time * a.tiles(), tile_words),
              scratch = arena.take(threads, words_of<Scratch>(a));
  if (!workspace.holds(arena)) return;
  visibility.survey(threads);

  for (i64 first = 0; first < a.groups(); first += at_a_time) {
    const i64 groups = smaller(at_a_time, a.groups() - first), heads = groups * a.group_heads();
    parallel_for(threads, groups * a.tiles(), [&](i64 task) {
      const Tile tile = laid_out<Tile>(a, tiles.row(task));
      const i64 group = first + task / a.tiles(), index = task % a.tiles();
      pack_tile(a, a.key, a.width, group, index, false, tile.keys);
      pack_tile(a, a.value, a.value_width, group, index, true, tile.values_transposed);
    });
    for_each_task(threads, heads * a.blocks(), scratch, [&](i64 task, float* memory) {
      // The last queries of a causal head take longest, so they start first.
      const i64 head = task / a.blocks(), group = head / a.group_heads();
      const Block block(a, first + group, head % a.group_heads(), a.blocks() - 1 - task % a.blocks());
      attend(a, visibility, block, tiles.from(group * a.tiles(), 0), laid_out<Scratch>(a, memory));
    });
  }
}

}  // namespace SPEED_TARGET
