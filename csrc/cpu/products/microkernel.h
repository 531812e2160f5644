// The innermost product, of packed operands that are in the cache, with all its sums in registers.
#pragma once
#include "cpu/products/simd.h"

namespace SPEED_TARGET {

// A tile of sums takes three quarters of the registers.
constexpr int kTileRows = 6, kTileVectors = kLanes / 4, kTileColumns = kTileVectors * kLanes;

// The error of a sum grows with its length, so the steps are summed in runs. This length keeps the error near MKL's.
constexpr i64 kRunSteps = 128;

// Sets `sums` to the product, or adds that to them. The columns are rounded up to whole vectors. A sum has the same
// bits however a product is cut into rows and columns.
void multiply(Words sums, Words left, Words right, i64 rows, i64 columns, i64 steps, bool pairs, bool adds,
              i64 run = kRunSteps);

}  // namespace SPEED_TARGET
