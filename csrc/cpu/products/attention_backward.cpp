// A query's gradient is summed over tiles in order, and a key's over heads and then blocks.
//
// One task can do both for a group, with five products for each tile of scores. Where that would leave threads idle,
// some tasks take blocks of queries and others take tiles of keys. That needs seven products, and gives the same bits.
#include "cpu/products/attention.h"

namespace SPEED_TARGET {
namespace {

// A task for keys packs each block of queries again, so it takes a few tiles.
constexpr i64 kTaskTiles = 4;

struct Tile {
  Words keys, values, keys_transposed, grad_keys, grad_values;

  Tile(const Attention& a, Arena& arena)
      : keys(arena.take(kBlock, a.steps(a.width))),
        values(arena.take(kBlock, a.steps(a.value_width))),
        keys_transposed(arena.take(a.width, a.steps(kBlock))),
        grad_keys(arena.take(kBlock, a.width)),
        grad_values(arena.take(kBlock, a.value_width)) {}
};

// `upstream` is the output's gradient. An operand that is `by_query` has the queries as its depth.
struct Scratch {
  Words queries, upstream, queries_by_query, upstream_by_query, grad_transposed;
  Words scores, grad_weights, spare, paired_weights, paired_slopes;

  Scratch(const Attention& a, Arena& arena)
      : queries(arena.take(a.steps(a.width), kBlock)),
        upstream(arena.take(a.steps(a.value_width), kBlock)),
        queries_by_query(arena.take(a.steps(kBlock), a.width)),
        upstream_by_query(arena.take(a.steps(kBlock), a.value_width)),
        grad_transposed(arena.take(a.width, kBlock)),
        scores(arena.take(kBlock, kBlock)),
        grad_weights(arena.take(kBlock, kBlock)),
        spare(arena.take(kBlock, kBlock)),
        paired_weights(arena.take(kBlock, kBlock / 2)),
        paired_slopes(arena.take(kBlock, kBlock / 2)) {}
};

// What backward needs of each query in a block.
struct Statistics {
  alignas(64) float maxima[kBlock], log_sums[kBlock], dots[kBlock];
};

// Each query's output times its gradient. The partial sums are the same at either vector width.
void write_dots(const Attention& a, const Block& block, const Scratch& s, float* dots) {
  const Operand out = block.of(a.out), upstream = block.of(a.grad_out);
  with_type(out.type, [&](auto type) {
    for (i64 query = 0; query < block.count; ++query) {
      const auto *one = out.line<decltype(type)>(query), *other = upstream.line<decltype(type)>(query);
      for (i64 lane = 0; lane < kLineWords; lane += kLanes) {
        Vec sum = splat(0.0f);
        for (i64 i = lane; i < a.value_width; i += kLineWords) {
          sum = fused(load_some(one + i, a.value_width - i), load_some(other + i, a.value_width - i), sum);
        }
        store_vec(s.scores.row(query) + lane, sum);
      }
    }
  });
  pack_right({s.scores.data, kF32, s.scores.stride, 1}, block.count, kLineWords, false, s.spare);
  for (i64 lane = 0; lane < block.count; lane += kLanes) {
    Vec parts[kLineWords];
    for (int i = 0; i < kLineWords; ++i) parts[i] = load_vec(s.spare.row(i) + lane);
    for (int half = kLineWords / 2; half; half /= 2) {
      for (int i = 0; i < half; ++i) parts[i] = add(parts[i], parts[i + half]);
    }
    store_vec(dots + lane, parts[0]);
  }
}

// Makes the softmax's weights and the scores' gradient, their *slopes*. In fp32 they replace what they are made from.
template <bool Pairs>
void differentiate(const Scratch s, i64 queries, i64 keys, float scale_by, const Statistics& of) {
  const Vec scale = splat(scale_by);
  for (i64 lane = 0; lane < queries; lane += kLanes) {
    const Vec top = load_vec(of.maxima + lane), log_sum = load_vec(of.log_sums + lane), dot = load_vec(of.dots + lane);
    for (i64 key = 0; key < keys; key += 2) {
      Vec weights[2], slopes[2];
      for (int i = 0; i < 2; ++i) {
        weights[i] = exponential(sub(sub(mul(load_vec(s.scores.row(key + i) + lane), scale), top), log_sum));
        slopes[i] = mul(weights[i], sub(load_vec(s.grad_weights.row(key + i) + lane), dot));
      }
      store_right<Pairs>(Pairs ? s.spare : s.grad_weights, key, lane, slopes[0], slopes[1]);
      if constexpr (Pairs) {
        const Words one = s.paired_weights.from(key, lane / 2), other = s.paired_slopes.from(key, lane / 2);
        store_halves(one.row(0), one.row(1), round_both(weights[0], weights[1]));
        store_halves(other.row(0), other.row(1), round_both(slopes[0], slopes[1]));
      } else {
        store_right<false>(s.scores, key, lane, weights[0], weights[1]);
      }
    }
  }
}

// The work on one group.
struct Pass {
  const Attention& a;
  const Visibility& visibility;
  i64 group;
  Words tiles;
  Scratch s;

  // Writes the block's gradient if `for_queries`, and adds to that of the tiles from `begin` to `end` if `for_keys`.
  void run_block(const Block& block, i64 begin, i64 end, bool for_queries, bool for_keys) const {
    Statistics statistics;
    const i64 count = block.count;
    bool begun = false;
    for (i64 index = begin; index < end; ++index) {
      if (!visibility.sees(block, index)) continue;
      if (!begun) pack_block(block, for_keys, statistics);
      const Tile tile = laid_out<Tile>(a, tiles.row(index));
      const i64 keys = a.keys_in(index), real_keys = a.real_keys_in(index);
      multiply(s.scores, tile.keys, s.queries, keys, count, a.steps(a.width), a.pairs, false);
      const float scale = visibility.apply(block, index, s.scores, s.spare);
      multiply(s.grad_weights, tile.values, s.upstream, keys, count, a.steps(a.value_width), a.pairs, false);
      (a.pairs ? differentiate<kHasPairs> : differentiate<false>)(s, count, keys, scale, statistics);
      if (for_queries) {
        const Words slopes = a.pairs ? s.spare : s.grad_weights;
        multiply(s.grad_transposed, tile.keys_transposed, slopes, a.width, count, a.steps(real_keys), a.pairs, begun);
      }
      if (for_keys) {
        const Words weights = a.pairs ? s.paired_weights : s.scores,
                    slopes = a.pairs ? s.paired_slopes : s.grad_weights;
        multiply(tile.grad_keys, slopes, s.queries_by_query, real_keys, a.width, a.steps(count), a.pairs, true);
        multiply(tile.grad_values, weights, s.upstream_by_query, real_keys, a.value_width, a.steps(count), a.pairs,
                 true);
      }
      begun = true;
    }
    if (!for_queries) return;
    if (!begun) s.grad_transposed.clear(a.width);
    write_transposed(s.grad_transposed, float(a.scale), count, a.width, block.of(a.grad_query), s.scores);
  }

  void pack_block(const Block& block, bool for_keys, Statistics& statistics) const {
    const Operand queries = block.of(a.query), upstream = block.of(a.grad_out);
    pack_right(queries, block.count, a.width, a.pairs, s.queries);
    pack_right(upstream, block.count, a.value_width, a.pairs, s.upstream);
    if (for_keys) {
      pack_right(queries.transposed(), a.width, block.count, a.pairs, s.queries_by_query);
      pack_right(upstream.transposed(), a.value_width, block.count, a.pairs, s.upstream_by_query);
    }
    write_dots(a, block, s, statistics.dots);
    for (i64 i = 0; i < kBlock; ++i) {
      statistics.maxima[i] = i < block.count && a.maxima.data ? *block.of(a.maxima).line<f32>(i) : 0.0f;
      statistics.log_sums[i] = i < block.count ? *block.of(a.log_sums).line<f32>(i) : 0.0f;
    }
  }

  void run_tiles(i64 begin, i64 end, bool for_queries) const {
    for (i64 index = begin; index < end; ++index) {
      const Tile tile = laid_out<Tile>(a, tiles.row(index));
      tile.grad_keys.clear(kBlock), tile.grad_values.clear(kBlock);
    }
    for (i64 member = 0; member < a.group_heads(); ++member) {
      for (i64 block = 0; block < a.blocks(); ++block)
        run_block(Block(a, group, member, block), begin, end, for_queries, true);
    }
    for (i64 index = begin; index < end; ++index) {
      const Tile tile = laid_out<Tile>(a, tiles.row(index));
      const i64 keys = a.real_keys_in(index);
      write_scaled(tile.grad_keys, float(a.scale), keys, a.width, a.tile_of(a.grad_key, group, index));
      write_scaled(tile.grad_values, 1.0f, keys, a.value_width, a.tile_of(a.grad_value, group, index));
    }
  }
};

}  // namespace

SPEED_KERNEL(attention_backward)(i64 threads, const AttentionArguments& arguments, i64 pairs, Workspace& workspace) {
  const Attention a{arguments, pairs != 0};
  const i64 tile_words = words_of<Tile>(a), at_a_time = groups_at_a_time(a, threads, a.tiles() * tile_words);
  Arena arena = workspace.arena();
  const Visibility visibility(a, arena);
  const Words tiles = arena.take(at_a_time * a.tiles(), tile_words),
              scratch = arena.take(threads, words_of<Scratch>(a));
  if (!workspace.holds(arena)) return;
  visibility.survey(threads);

  for (i64 first = 0; first < a.groups(); first += at_a_time) {
    const i64 groups = smaller(at_a_time, a.groups() - first);
    parallel_for(threads, groups * a.tiles(), [&](i64 task) {
      const Tile tile = laid_out<Tile>(a, tiles.row(task));
      const i64 group = first + task / a.tiles(), index = task % a.tiles();
      pack_tile(a, a.key, a.width, group, index, false, tile.keys);
      pack_tile(a, a.value, a.value_width, group, index, false, tile.values);
      pack_tile(a, a.key, a.width, group, index, true, tile.keys_transposed);
    });
    const auto pass = [&](i64 group, float* memory) {
      return Pass{a, visibility, first + group, tiles.from(group * a.tiles(), 0), laid_out<Scratch>(a, memory)};
    };
    if (5 * round_up(groups, threads) <= 7 * groups) {
      for_each_task(threads, groups, scratch,
                    [&](i64 group, float* memory) { pass(group, memory).run_tiles(0, a.tiles(), true); });
      continue;
    }
    // Longest first: the tasks for keys, from the first on, and then those for queries, from the last.
    const i64 key_tasks = divide_up(a.tiles(), kTaskTiles), query_tasks = a.group_heads() * a.blocks();
    for_each_task(threads, groups * (key_tasks + query_tasks), scratch, [&](i64 task, float* memory) {
      const i64 group = task % groups, index = task / groups, begin = index * kTaskTiles;
      if (index < key_tasks) return pass(group, memory).run_tiles(begin, smaller(begin + kTaskTiles, a.tiles()), false);
      const i64 place = key_tasks + query_tasks - 1 - index;
      const Block block(a, first + group, place % a.group_heads(), place / a.group_heads());
      pass(group, memory).run_block(block, 0, a.tiles(), true, false);
    });
  }
}

}  // namespace SPEED_TARGET
