#include "cpu/update.h"
#include "common/adamw_8bit.h"

namespace SPEED_TARGET {

template <class Rule, class Weight, class Grad, class Moment, class... Remainder>
struct BlockUpdate : Blocks<Rule, Weight, Grad, Moment, Remainder...> {
  using Op = Blocks<Rule, Weight, Grad, Moment, Remainder...>;
  using Run = Chunk<Op::kColumns>;

  static SPEED_INLINE void update(const Run& chunk, const Adam::Options& options, typename Rule::Rates rates,
                                  const float* grad_scale) {
    const typename Op::Element element{options, rates, signed_scale(options, grad_scale)};
    int first = 0;
    // Whole blocks get loops of a known length.
    for (; first + kBlock <= chunk.count; first += kBlock) update_block(chunk, element, first, kBlock);
    if (first < chunk.count) update_block(chunk, element, first, chunk.count - first);
  }

  static SPEED_INLINE void update_block(const Run& chunk, const typename Op::Element& element, int first, int count) {
    i8* m_codes = chunk.template column<i8>(Op::kMCodes) + first;
    u8* root_codes = chunk.template column<u8>(Op::kRootCodes) + first;
    float &m_scale = Op::scale(chunk, Op::kMScales, first), &root_scale = Op::scale(chunk, Op::kRootScales, first);
    float m[kBlock], root[kBlock];
    for_each_element(typename Op::Step{element, m_scale, root_scale}, count,
                     chunk.template column<Weight>(Op::kWeight) + first,
                     chunk.template column<const Grad>(Op::kGrad) + first, m_codes, root_codes, m, root,
                     (chunk.template column<Remainder>(Op::kRemainder) + first)...);
    i32 largest_m = 0, largest_root = 0;
    for (int i = 0; i < count; ++i) {
      largest_m = larger(largest_m, magnitude_bits(m[i]));
      largest_root = larger(largest_root, magnitude_bits(root[i]));
    }
    m_scale = scale_for(largest_m);
    root_scale = scale_for(largest_root);
    const Encode encode{1.0f / m_scale, 1.0f / root_scale, element.rates.dither};
    for_each_element(encode, count, m_codes, root_codes, m, root);
  }
};

SPEED_MASTER_FORMATS(SPEED_UPDATE, adamw_8bit, BlockUpdate, Adam8bit)

}  // namespace SPEED_TARGET
