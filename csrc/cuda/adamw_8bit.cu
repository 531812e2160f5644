#include "cuda/loops.h"
#include "common/adamw_8bit.h"

using namespace gpu;

// A thread keeps this many neighbouring elements in registers, so half a warp holds a block of moments.
constexpr int kOwn = 4, kTeam = kBlock / kOwn;

// Calls f(arrays[i]...) for each i below count, which is kOwn if `packed`.
template <class F, class... T>
SPEED_INLINE void for_own_elements(const F& f, int count, bool packed, T*... arrays) {
  if (packed) return apply<kOwn>(f, Held<T, kOwn>(arrays, 0)...);
#pragma unroll
  for (int i = 0; i < kOwn; ++i) {
    if (i < count) apply<1>(f, Held<T, 1>(arrays, i)...);
  }
}

SPEED_INLINE float scale_of_team(const Pack<float, kOwn>& own) {
  i32 largest = 0;
#pragma unroll
  for (int i = 0; i < kOwn; ++i) largest = larger(largest, magnitude_bits(own.values[i]));
  return block_max<kTeam>(scale_for(largest));
}

template <class Weight, class Grad, class Moment, class... Remainder>
struct BlockUpdate : Blocks<Adam8bit, Weight, Grad, Moment, Remainder...> {
  using Op = Blocks<Adam8bit, Weight, Grad, Moment, Remainder...>;
  using Run = Chunk<Op::kColumns>;

  static SPEED_INLINE void update(const Run& chunk, const Adam::Options& options, Adam8bit::Rates rates,
                                  const float* grad_scale) {
    walk(chunk, {options, rates, signed_scale(options, grad_scale)}, chunk.template column<Weight>(Op::kWeight),
         chunk.template column<const Grad>(Op::kGrad), chunk.template column<i8>(Op::kMCodes),
         chunk.template column<u8>(Op::kRootCodes), chunk.template column<Remainder>(Op::kRemainder)...);
  }

  static SPEED_INLINE void walk(const Run& chunk, const typename Op::Element& element, Weight* weight, const Grad* grad,
                                i8* m_codes, u8* root_codes, Remainder*... remainder) {
    const bool aligned = are_aligned<kOwn>(weight, grad, m_codes, root_codes, remainder...);
    // Threads past the end go round too, since shuffles need whole warps.
    for (int start = 0; start < chunk.count; start += kThreads * kOwn) {
      const int first = start + threadIdx.x * kOwn, count = chunk.count - first;
      const bool packed = aligned && count >= kOwn;
      Pack<float, kOwn> m{}, root{};
      if (count > 0) {
        const typename Op::Step step{element, Op::scale(chunk, Op::kMScales, first),
                                     Op::scale(chunk, Op::kRootScales, first)};
        for_own_elements(step, count, packed, weight + first, grad + first, static_cast<const i8*>(m_codes) + first,
                         static_cast<const u8*>(root_codes) + first, m.values, root.values, (remainder + first)...);
      }
      // All of a team have read the old scales once they are past this.
      const float m_scale = scale_of_team(m), root_scale = scale_of_team(root);
      if (count <= 0) continue;
      const Encode encode{1.0f / m_scale, 1.0f / root_scale, element.rates.dither};
      for_own_elements(encode, count, packed, m_codes + first, root_codes + first, m.values, root.values);
      if (first % kBlock == 0) {
        Op::scale(chunk, Op::kMScales, first) = m_scale;
        Op::scale(chunk, Op::kRootScales, first) = root_scale;
      }
    }
  }
};

using Op = BlockUpdate<SPEED_VARIANT>;

#include "cuda/update.h"
