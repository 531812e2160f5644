// Casts a 16-bit matrix to fp8 with one scale, and writes it by rows, by columns or both.
//
// The scale follows from the largest magnitude, which only a pass over the whole matrix gives. So `fp8_cast` casts with
// a guess while it finds that magnitude, and `fp8_recast` repeats the work only if the guess was wrong.
#include "common/activation.h"
#include "cuda/rows.h"

using namespace gpu;

#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 890
#define SPEED_HAS_FP8 1
#else
#define SPEED_HAS_FP8 0
#endif

// A block casts square tiles, in two halves. A thread's part of a half is kRows rows of kColumns columns. Then each
// half of a warp writes 128 adjacent bytes, in either copy.
constexpr int kTile = 128, kRows = 4, kColumns = 8, kLanes = kTile / kColumns, kHalf = kTile / 2;
constexpr int kRowMultiple = 16;  // ALIGNMENT in speed_strategy/ops/fp8/cast.py.
static_assert(kLanes * kHalf / kRows == kThreads);

// Either copy may be null.
struct Output {
  u8 *rows, *columns;
  float* scale;
};

// What one block of the first launch found, for one output. Each block has its own, so nothing needs clearing first.
struct Finding {
  float largest;
  i32 exponent;
};

struct Cast {
  const void* inputs[3];
  // The exponent of each output's last scale. Any value is allowed there.
  i32* guess;
  Output outputs[2];
  i64 strides[3], rows, width;
};

template <int ExponentBits>
struct Format {
  static constexpr bool kE4m3 = ExponentBits == 4;
  // Scaled values are below 2^kTop. Exponents of scales are multiples of kStep, so that they seldom change.
  static constexpr int kTop = kE4m3 ? 8 : 15, kStep = kE4m3 ? 2 : 8, kLeastExponent = -120;

  static SPEED_INLINE int exponent_for(float largest) {
    const int needed = int(bit_cast<u32>(largest) >> 23 & 0xff) - 126 - kTop;
    return larger((needed + kStep - 1) & -kStep, int(kLeastExponent));
  }

  // The first value's code is in the low byte.
  static SPEED_INLINE u32 encode(float first, float second) {
#if SPEED_HAS_FP8
    u16 pair;
    if constexpr (kE4m3) {
      asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(second), "f"(first));
    } else {
      asm("cvt.rn.satfinite.e5m2x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(second), "f"(first));
    }
    return pair;
#else
    return encode(second) << 8 | encode(first);
#endif
  }

  // For values in the format's range. Others come only from a wrong guess, or with a scale of NaN.
  static SPEED_INLINE u32 encode(float value) {
    constexpr u32 kDropped = 16 + ExponentBits, kRebias = u32(128 - (1 << (ExponentBits - 1))) << 23;
    // Floats just above this one are as far apart as the format's subnormals, so the addition does the rounding.
    constexpr float kRounder = kE4m3 ? 0x1p14f : 0x1p7f;
    const u32 bits = bit_cast<u32>(value), magnitude = bits & kMagnitude;
    const u32 normal = (magnitude - kRebias + (1u << (kDropped - 1)) - 1 + (magnitude >> kDropped & 1)) >> kDropped;
    const u32 subnormal = bit_cast<u32>(bit_cast<float>(magnitude) + kRounder) - bit_cast<u32>(kRounder);
    return ((magnitude < kRebias + (1u << 23) ? subnormal : normal) & 0x7f) | (bits & kSign) >> 24;
  }
};

SPEED_INLINE float power_of_two(int exponent) { return bit_cast<float>((u32(exponent) + 127) << 23); }

// The bytes of four words, as a 4 x 4 matrix.
SPEED_INLINE Pack<u32, 4> transposed(u32 a, u32 b, u32 c, u32 d) {
  const u32 ab_low = __byte_perm(a, b, 0x5140), ab_high = __byte_perm(a, b, 0x7362);
  const u32 cd_low = __byte_perm(c, d, 0x5140), cd_high = __byte_perm(c, d, 0x7362);
  return {{__byte_perm(ab_low, cd_low, 0x5410), __byte_perm(ab_low, cd_low, 0x7632),
           __byte_perm(ab_high, cd_high, 0x5410), __byte_perm(ab_high, cd_high, 0x7632)}};
}

SPEED_INLINE void put(u8* target, const Pack<u32, 2>& codes) {
  *reinterpret_cast<u64*>(target) = u64(codes.values[1]) << 32 | codes.values[0];
}

// What is cast depends on the number of inputs:
//   1: the input itself.
//   2: activation(gate) * up, of gate and up.
//   3: the gradients of gate and of up, of gate, up and the gradient of that product.
// The last two are rounded to T first, so that they give the bits that the activation's own kernels would lead to.
template <class T, int ExponentBits, int Inputs, i64 Kind>
struct Caster {
  using Fp8 = Format<ExponentBits>;
  using Row = Packed<T, kColumns>;
  // A tile's codes by columns, in words of kRows rows. An XOR on the index spreads a warp's writes over the banks.
  using Columns = Pack<u32, 2>[kTile][kLanes];
  static constexpr int kOutputs = Inputs == 3 ? 2 : 1, kHalvesInFlight = Inputs == 1 ? 2 : 1;
  // Enough for some to be loading while others store. Encoding by hand takes too many registers for that.
  static constexpr int kResidentBlocks = !SPEED_HAS_FP8 ? 1 : Inputs == 3 ? 2 : 3;

  const Cast& a;
  Finding* findings;
  int exponents[kOutputs];
  // Compared as integers, magnitudes keep their order, and NaN is the largest.
  u32 largest[kOutputs] = {};

  SPEED_INLINE void cast_with_guess() {
    // Another stream may be storing a new guess, and the block has to agree on one.
    __shared__ i32 guesses[kOutputs];
#pragma unroll
    for (int o = 0; o < kOutputs; ++o) {
      if (threadIdx.x == 0) guesses[o] = a.guess[o];
    }
    __syncthreads();
#pragma unroll
    for (int o = 0; o < kOutputs; ++o) exponents[o] = guesses[o];
    cast_tiles();
#pragma unroll
    for (int o = 0; o < kOutputs; ++o) {
      const float of_block = block_max(bit_cast<float>(largest[o]));
      if (threadIdx.x == 0) findings[o * gridDim.x + blockIdx.x] = {of_block, exponents[o]};
    }
  }

  SPEED_INLINE void recast_if_wrong() {
    bool wrong = false;
#pragma unroll
    for (int o = 0; o < kOutputs; ++o) {
      const Finding* found = findings + o * gridDim.x;
      const int guessed = found[blockIdx.x].exponent;
      u32 bits = 0;
#pragma unroll 4
      for (u32 i = threadIdx.x; i < gridDim.x; i += kThreads) bits = larger(bits, bit_cast<u32>(found[i].largest));
      const float of_all = block_max(bit_cast<float>(bits));
      exponents[o] = Fp8::exponent_for(of_all);
      wrong |= exponents[o] != guessed;
      if (blockIdx.x == 0 && threadIdx.x == 0) {
        // fp8 would saturate an infinity. The scale carries it into the product instead.
        const bool finite = bit_cast<u32>(of_all) < u32(kInfinity);
        *a.outputs[o].scale = finite ? power_of_two(exponents[o]) : bit_cast<float>(u32(kNan));
        a.guess[o] = exponents[o];
      }
    }
    if (wrong) cast_tiles();
  }

  SPEED_INLINE void cast_tiles() {
    const u32 across = u32(divide_up(a.width, kTile)), tiles = across * u32(divide_up(a.rows, kTile));
    for (u32 index = blockIdx.x; index < tiles; index += gridDim.x) {
      // From the end, which is what the kernel that wrote the input has left in the cache.
      const u32 tile = tiles - 1 - index;
      cast_tile(i64(tile / across) * kTile, i64(tile % across) * kTile);
    }
  }

  SPEED_INLINE void cast_tile(i64 top, i64 left) {
    __shared__ Columns columns[kOutputs];
    const int x = threadIdx.x % kLanes, y = threadIdx.x / kLanes;
    const i64 first_row = top + y * kRows, column = left + x * kColumns;
    const int rows = column < a.width ? int(smaller<i64>(a.rows - first_row, kTile)) : 0;
#pragma unroll 1
    for (int first = 0; first < 2; first += kHalvesInFlight) {
      Row in[kHalvesInFlight][kRows][Inputs];
#pragma unroll
      for (int r = 0; r < kHalvesInFlight * kRows; ++r) {
        const int row = (first + r / kRows) * kHalf + r % kRows;
#pragma unroll
        for (int i = 0; i < Inputs; ++i) {
          const T* source = static_cast<const T*>(a.inputs[i]) + (first_row + row) * a.strides[i] + column;
          in[r / kRows][r % kRows][i] = row < rows ? *reinterpret_cast<const Row*>(source) : Row{};
        }
      }
      // Slower warps may still be reading the columns of an earlier tile.
      if (first == 0) __syncthreads();
#pragma unroll
      for (int h = 0; h < kHalvesInFlight; ++h) {
        Pack<u32, 2> codes[kOutputs][kRows];
#pragma unroll
        for (int r = 0; r < kRows; ++r) {
          const int row = (first + h) * kHalf + r;
#pragma unroll
          for (int o = 0; o < kOutputs; ++o) {
            codes[o][r] = encode(values(in[h][r], o), o);
            u8* target = a.outputs[o].rows;
            if (target && row < rows) put(target + (first_row + row) * a.width + column, codes[o][r]);
          }
        }
#pragma unroll
        for (int o = 0; o < kOutputs; ++o) {
          if (a.outputs[o].columns) stage(codes[o], columns[o], x, (first + h) * (kHalf / kRows) + y);
        }
      }
    }
    __syncthreads();
#pragma unroll
    for (int o = 0; o < kOutputs; ++o) {
      if (a.outputs[o].columns) write_columns(columns[o], a.outputs[o].columns, top, left);
    }
  }

  static SPEED_INLINE Row values(const Row (&in)[Inputs], int output) {
    if constexpr (Inputs == 1) {
      return in[0];
    } else if constexpr (Inputs == 2) {
      return Row::of([&](int i) { return activate<Kind>(in[0][i]).value * in[1][i]; });
    } else {
      return Row::of([&](int i) {
        const Activated activated = activate<Kind>(in[0][i]);
        return output == 0 ? in[2][i] * in[1][i] * activated.slope : in[2][i] * activated.value;
      });
    }
  }

  SPEED_INLINE Pack<u32, 2> encode(const Row& row, int output) {
    const float factor = power_of_two(int(0u - u32(exponents[output])));
    u32 pairs[kColumns / 2];
#pragma unroll
    for (int i = 0; i < kColumns; ++i) largest[output] = larger(largest[output], bit_cast<u32>(row[i]) & kMagnitude);
#pragma unroll
    for (int i = 0; i < kColumns / 2; ++i) pairs[i] = Fp8::encode(row[2 * i] * factor, row[2 * i + 1] * factor);
    return {{pairs[1] << 16 | pairs[0], pairs[3] << 16 | pairs[2]}};
  }

  static SPEED_INLINE void stage(const Pack<u32, 2> (&codes)[kRows], Columns& columns, int x, int word) {
#pragma unroll
    for (int side = 0; side < 2; ++side) {
      const auto words =
          transposed(codes[0].values[side], codes[1].values[side], codes[2].values[side], codes[3].values[side]);
#pragma unroll
      for (int i = 0; i < 4; ++i) columns[x * kColumns + 4 * side + i][word / 2 ^ x].values[word % 2] = words.values[i];
    }
  }

  SPEED_INLINE void write_columns(const Columns& columns, u8* target, i64 top, i64 left) const {
    constexpr int kAtOnce = kThreads / kLanes;
    const int x = threadIdx.x % kLanes, y = threadIdx.x / kLanes, count = int(smaller<i64>(a.width - left, kTile));
    const i64 length = (a.rows + kRowMultiple - 1) & -kRowMultiple, row = top + x * 2 * kRows;
    if (row >= length) return;
    target += (left + y) * length + row;
#pragma unroll
    for (int column = 0; column < kTile; column += kAtOnce, target += kAtOnce * length) {
      if (column < count) put(target, columns[column + y][x ^ (column + y) / kColumns]);
    }
  }
};

using Variant = Caster<SPEED_VARIANT>;

extern "C" __global__ void __launch_bounds__(kThreads, Variant::kResidentBlocks)
    fp8_cast(SPEED_IN_PLACE Cast a, Finding* findings) {
  Variant{a, findings}.cast_with_guess();
}

extern "C" __global__ void __launch_bounds__(kThreads, Variant::kResidentBlocks)
    fp8_recast(SPEED_IN_PLACE Cast a, Finding* findings) {
  Variant{a, findings}.recast_if_wrong();
}
