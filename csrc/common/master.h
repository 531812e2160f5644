// An fp32 master weight, held as a 16-bit weight plus a master remainder. speed_strategy/ops/optim/master_weights.py
// defines the two formats.
#pragma once
#include "common/numeric.h"

namespace SPEED_TARGET {

SPEED_INLINE float load(const bf16& weight, const i16& remainder) {
  const i16 magnitude = i16(weight.bits & 0x7fff);
  // An old remainder must not take a weight that is now zero or infinite over the edge, into the NaNs.
  const i16 edge = remainder < 0 ? 0 : kInfinity >> 16;
  const i16 kept = i16(remainder & -i16(magnitude != edge));
  return bit_cast<float>((u32(weight.bits) << 16) + u32(i32(kept)));
}

SPEED_INLINE void store(bf16& weight, i16& remainder, float master) {
  const u32 bits = bits_to_round(master);
  weight.bits = u16((bits + 0x8000u) >> 16);
  remainder = i16(bits);
}

// A master that no longer rounds to its weight is stale: the user has written to the weight.
SPEED_INLINE float load(const f16& weight, const float& master) {
  const float stored = master, current = load(weight);
  f16 rounded;
  store(rounded, stored);
  return rounded.bits == weight.bits ? stored : current;
}

SPEED_INLINE void store(f16& weight, float& remainder, float master) {
  store(weight, master);
  remainder = master;
}

}  // namespace SPEED_TARGET
