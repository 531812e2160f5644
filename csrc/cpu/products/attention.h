// What attention's two passes share. speed_strategy/ops/products/attention_kernel.py calls them.
//
// Queries come in blocks and keys in tiles. A tile's scores are held with a row for each key and a lane for each query,
// so a softmax never sums across a vector.
#pragma once
#include "cpu/products/packing.h"
#include "cpu/products/workspace.h"

namespace SPEED_TARGET {

constexpr i64 kBlock = 64;

// [batch, heads, sequence, width], whose last stride is 1. A tensor that is absent has null data.
struct HeadTensor {
  void* data;
  ElementType type;
  i64 batch_stride, head_stride, position_stride;

  // A line for each position from this one on.
  Operand at(i64 batch, i64 head, i64 position) const {
    const i64 offset = batch * batch_stride + head * head_stride;
    return Operand{static_cast<char*>(data) + offset * size_of(type), type, position_stride, 1}.from(position, 0);
  }
};

struct AttentionArguments {
  // `mask` has keys as its width. `ranges` is i32: each query's first key, and the one after its last.
  //
  // The logarithm of a softmax's sum is `maxima` plus `log_sums`, in fp32. torch keeps no maxima, and so loses the
  // other term where all of a query's keys have a huge bias.
  HeadTensor query, key, value, mask, ranges, out, log_sums, maxima, grad_out, grad_query, grad_key, grad_value;
  i64 batch, heads, key_heads, queries, keys, width, value_width, causal;
  double scale;
};

struct Attention : AttentionArguments {
  bool pairs;

  i64 blocks() const { return divide_up(queries, kBlock); }
  i64 tiles() const { return divide_up(keys, kBlock); }
  i64 steps(i64 depth) const { return steps_in(depth, pairs); }
  // A group is a key head of one sample, with the query heads that share it.
  i64 groups() const { return batch * key_heads; }
  i64 group_heads() const { return heads / key_heads; }
  // Keys are worked on in twos. The one that this may add has zeros, and is hidden.
  i64 keys_in(i64 tile) const { return round_up(real_keys_in(tile), 2); }
  i64 real_keys_in(i64 tile) const { return smaller(kBlock, keys - tile * kBlock); }

  Operand tile_of(const HeadTensor& tensor, i64 group, i64 tile) const {
    return tensor.at(group / key_heads, group % key_heads, tile * kBlock);
  }
};

// The memory that a struct of arrays takes from an arena.
template <class Arrays>
i64 words_of(const Attention& a) {
  Arena counting;
  [[maybe_unused]] const Arrays arrays(a, counting);
  return counting.used();
}

template <class Arrays>
Arrays laid_out(const Attention& a, float* memory) {
  Arena arena(memory);
  return Arrays(a, arena);
}

// The queries of one head that are worked on together.
struct Block {
  i64 batch, head, index, first, count;

  Block(const Attention& a, i64 group, i64 member, i64 block)
      : batch(group / a.key_heads),
        head(group % a.key_heads * a.group_heads() + member),
        index(block),
        first(block * kBlock),
        count(smaller(kBlock, a.queries - first)) {}

  Operand of(const HeadTensor& tensor) const { return tensor.at(batch, head, first); }
};

// Which keys each block of queries sees.
class Visibility {
 public:
  Visibility(const Attention& a, Arena& arena);
  void survey(i64 threads) const;

  bool sees(const Block& block, i64 tile) const { return flags(block)[tile] & kSeen; }

  // Scales a tile's scores and applies the masks, if any bears on it. Returns the scale that is still to be applied.
  // `spare` has room for another tile.
  float apply(const Block& block, i64 tile, Words scores, Words spare) const;

 private:
  enum : u8 { kSeen = 1, kCut = 2, kBiased = 4 };

  u8* flags(const Block& block) const;
  void read_ranges(const Block& block, i32* starts, i32* ends) const;
  template <class T>
  void survey_block(const Block& block) const;

  const Attention& a_;
  i64 samples_, heads_;
  Words table_;
};

// The groups whose keys are packed at a time: enough for the threads if memory allows, and few enough for the cache.
i64 groups_at_a_time(const Attention& a, i64 threads, i64 words_each);

// Packs a tile of keys or values with a row for each key, or `transposed`.
void pack_tile(const Attention& a, const HeadTensor& from, i64 width, i64 group, i64 tile, bool transposed, Words to);

// Rounds `scale` times the rows into a tensor.
void write_scaled(Words from, float scale, i64 rows, i64 width, Operand to);

// The same from sums that have a row for each column, by way of `spare`.
void write_transposed(Words from, float scale, i64 rows, i64 width, Operand to, Words spare);

// Stores two keys' values for a vector of queries, as a right operand whose depth is the keys.
template <bool Pairs>
SPEED_INLINE void store_right(Words to, i64 key, i64 lane, Vec first, Vec second) {
  if constexpr (Pairs) {
    store_vec(to.row(key / 2) + lane, interleave_halves(round_both(first, second)));
  } else {
    store_vec(to.row(key) + lane, first), store_vec(to.row(key + 1) + lane, second);
  }
}

}  // namespace SPEED_TARGET
