// NCCL's data types and reductions, numbered as in nccl.h.
#pragma once

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdint>
#include <string>
#include <vector>

#include "simulator.h"

namespace sim {

enum Reduction { kSum, kProduct, kMax, kMin, kAverage, kReductions };
constexpr const char* kReductionNames[] = {"sum", "product", "max", "min", "average"};

struct BFloat16 {
  uint16_t bits;

  BFloat16(float value) {
    const auto wide = std::bit_cast<uint32_t>(value);
    bits = std::isnan(value) ? 0x7fff : (wide + 0x7fff + (wide >> 16 & 1)) >> 16;
  }

  operator float() const { return std::bit_cast<float>(uint32_t{bits} << 16); }
};

// Each partial result is rounded to T, as it is on its way round a ring.
template <class T, class Wide = T>
void reduce(const std::vector<std::string>& parts, Reduction reduction, void* target) {
  const Wide ranks = parts.size();
  // NCCL averages floats by scaling each of them first, and integers by dividing their sum.
  const bool scales = reduction == kAverage && std::is_floating_point_v<Wide>;
  for (size_t i = 0; i < parts[0].size() / sizeof(T); ++i) {
    auto element = [&](const std::string& part) -> Wide {
      const Wide value = reinterpret_cast<const T*>(part.data())[i];
      return scales ? Wide(T(value / ranks)) : value;
    };
    Wide total = element(parts[0]);
    for (size_t rank = 1; rank < parts.size(); ++rank) {
      const Wide next = element(parts[rank]);
      if (reduction == kMax || reduction == kMin) {
        // Like fmax and fmin, NCCL's max and min pass over a NaN.
        if (total != total || (reduction == kMax ? next > total : next < total)) total = next;
      } else {
        total = T(reduction == kProduct ? total * next : total + next);
      }
    }
    static_cast<T*>(target)[i] = T(reduction == kAverage && !scales ? total / ranks : total);
  }
}

struct DataType {
  const char* name;
  size_t bytes;
  void (*reduce)(const std::vector<std::string>&, Reduction, void*);
};

inline void cannot_reduce(const std::vector<std::string>&, Reduction, void*) { fail("8-bit floats can't be reduced."); }

constexpr DataType kDataTypes[] = {
    {"int8", 1, reduce<int8_t>},
    {"uint8", 1, reduce<uint8_t>},
    {"int32", 4, reduce<int32_t>},
    {"uint32", 4, reduce<uint32_t>},
    {"int64", 8, reduce<int64_t>},
    {"uint64", 8, reduce<uint64_t>},
    {"float16", 2, reduce<_Float16, float>},
    {"float32", 4, reduce<float>},
    {"float64", 8, reduce<double>},
    {"bfloat16", 2, reduce<BFloat16, float>},
    {"float8_e4m3", 1, cannot_reduce},
    {"float8_e5m2", 1, cannot_reduce},
};

}  // namespace sim
