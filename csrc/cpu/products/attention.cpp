#include "cpu/products/attention.h"

namespace SPEED_TARGET {
namespace {

// A key with so low a bias has no weight beside one with a higher bias. Some models hide keys with the lowest float.
constexpr float kFaint = -0x1p100f;

constexpr i64 kCachedWords = 1 << 16, kMostWords = 1 << 26;

}  // namespace

Visibility::Visibility(const Attention& a, Arena& arena)
    : a_(a),
      samples_(a.mask.batch_stride || a.ranges.batch_stride ? a.batch : 1),
      heads_(a.mask.head_stride ? a.heads : 1),
      table_(arena.take(samples_ * heads_, divide_up(a.blocks() * a.tiles(), sizeof(float)))) {}

u8* Visibility::flags(const Block& block) const {
  return reinterpret_cast<u8*>(table_.row(block.batch % samples_ * heads_ + block.head % heads_)) +
         block.index * a_.tiles();
}

void Visibility::read_ranges(const Block& block, i32* starts, i32* ends) const {
  const Operand ranges = block.of(a_.ranges);
  for (i64 i = 0; i < kBlock; ++i) {
    i64 start = 0, end = i >= block.count ? 0 : a_.causal ? smaller(a_.keys, block.first + i + 1) : a_.keys;
    if (a_.ranges.data && end) {
      const i32* range = ranges.line<i32>(i);
      start = larger<i64>(0, range[0]), end = smaller<i64>(end, range[1]);
    }
    starts[i] = i32(start), ends[i] = i32(end);
  }
}

template <class T>
void Visibility::survey_block(const Block& block) const {
  u8* const tiles = flags(block);
  memset(tiles, 0, size_t(a_.tiles()));
  i32 starts[kBlock], ends[kBlock];
  read_ranges(block, starts, ends);
  // The query that fills an odd block's last pair sees nothing.
  i64 latest_start = 0, earliest_end = block.count % 2 ? 0 : a_.keys;
  for (i64 i = 0; i < block.count; ++i) {
    const i64 start = starts[i], end = ends[i];
    latest_start = larger(latest_start, start), earliest_end = smaller(earliest_end, end);
    if (start >= end) continue;
    if (!a_.mask.data) {
      memset(tiles + start / kBlock, kSeen, size_t(divide_up(end, kBlock) - start / kBlock));
      continue;
    }
    const T* const row = block.of(a_.mask).line<T>(i);
    // Marks the tiles in which this query has a key with a bias above the floor.
    const auto finds = [&](float floor) {
      u32 any = 0;
      for (i64 first = start; first < end;) {
        const i64 tile = first / kBlock, last = smaller(end, (tile + 1) * kBlock);
        u32 above = 0, biased = 0;
        for (; first < last; first += kLanes) {
          const Vec bias = load_some(row + first, last - first);
          above |= lanes_where<_CMP_NLE_UQ>(bias, splat(floor)) & ((1u << smaller<i64>(kLanes, last - first)) - 1);
          biased |= lanes_where<_CMP_NEQ_UQ>(bias, splat(0.0f));
        }
        tiles[tile] |= (above ? kSeen : 0) | (biased ? kBiased : 0);
        any |= above, first = last;
      }
      return any;
    };
    if (!finds(kFaint)) finds(-INFINITY);
  }
  for (i64 tile = 0; tile < a_.tiles(); ++tile) {
    if (tile * kBlock < latest_start || tile * kBlock + a_.keys_in(tile) > earliest_end) tiles[tile] |= kCut;
  }
}

void Visibility::survey(i64 threads) const {
  parallel_for(threads, samples_ * heads_ * a_.blocks(), [&](i64 task) {
    Block block(a_, 0, 0, task % a_.blocks());
    block.batch = task / a_.blocks() / heads_, block.head = task / a_.blocks() % heads_;
    if (a_.mask.type == kBool) return survey_block<u8>(block);
    with_type(a_.mask.type, [&](auto type) { survey_block<decltype(type)>(block); });
  });
}

float Visibility::apply(const Block& block, i64 tile, Words scores, Words spare) const {
  const u8 kind = flags(block)[tile];
  if (kind == kSeen) return float(a_.scale);
  const i64 first = tile * kBlock, keys = a_.keys_in(tile);
  const bool biased = kind & kBiased;
  if (biased) pack_right(block.of(a_.mask).from(0, first), block.count, a_.real_keys_in(tile), false, spare);
  i32 starts[kBlock], ends[kBlock];
  read_ranges(block, starts, ends);
  const Vec scale = splat(float(a_.scale)), hidden = splat(-INFINITY);
  for (i64 lane = 0; lane < block.count; lane += kLanes) {
    for (i64 key = 0; key < keys; ++key) {
      Vec score = mul(load_vec(scores.row(key) + lane), scale);
      if (biased) score = add(score, load_vec(spare.row(key) + lane));
      store_vec(scores.row(key) + lane, within(i32(first + key), starts + lane, ends + lane, score, hidden));
    }
  }
  return 1.0f;
}

i64 groups_at_a_time(const Attention& a, i64 threads, i64 words_each) {
  const i64 wanted = threads * larger<i64>(1, threads > 1 ? kCachedWords / words_each : 1);
  return smaller(smaller(a.groups(), wanted), larger<i64>(1, kMostWords / words_each));
}

void pack_tile(const Attention& a, const HeadTensor& from, i64 width, i64 group, i64 tile, bool transposed, Words to) {
  const Operand keys = a.tile_of(from, group, tile);
  const i64 count = a.real_keys_in(tile);
  if (transposed) return pack_left(keys.transposed(), width, count, a.pairs, to);
  pack_left(keys, count, width, a.pairs, to);
  if (count % 2) to.from(count, 0).clear(1);
}

void write_scaled(Words from, float scale, i64 rows, i64 width, Operand to) {
  with_type(to.type, [=](auto type) {
    for (i64 row = 0; row < rows; ++row) {
      auto* const line = to.line<decltype(type)>(row);
      for (i64 i = 0; i < width; i += kLanes)
        store_some(line + i, mul(load_vec(from.row(row) + i), splat(scale)), width - i);
    }
  });
}

void write_transposed(Words from, float scale, i64 rows, i64 width, Operand to, Words spare) {
  for (i64 column = 0; column < width; column += kBlock) {
    const i64 count = smaller(kBlock, width - column);
    pack_right({from.row(column), kF32, from.stride, 1}, count, rows, false, spare);
    write_scaled(spare, scale, rows, count, to.from(0, column));
  }
}

}  // namespace SPEED_TARGET
