// What Python asks the library before it calls a kernel.
#include "cpu/library.h"

#if defined(SPEED_X86) && defined(_MSC_VER) && !defined(__clang__)
#include <immintrin.h>
#include <intrin.h>
#elif defined(SPEED_X86)
#include <cpuid.h>
#endif

namespace {

#if defined(SPEED_X86)

struct Registers {
  unsigned eax, ebx, ecx, edx;
};

#if defined(_MSC_VER) && !defined(__clang__)
Registers cpuid(int leaf) {
  int r[4];
  __cpuidex(r, leaf, 0);
  return {unsigned(r[0]), unsigned(r[1]), unsigned(r[2]), unsigned(r[3])};
}

unsigned saved_state() { return unsigned(_xgetbv(0)); }
#else
Registers cpuid(int leaf) {
  Registers r;
  __cpuid_count(leaf, 0, r.eax, r.ebx, r.ecx, r.edx);
  return r;
}

unsigned saved_state() {
  unsigned low, high;
  __asm__ volatile("xgetbv" : "=a"(low), "=d"(high) : "c"(0));
  return low;
}
#endif

bool has_all(unsigned bits, unsigned wanted) { return (bits & wanted) == wanted; }

// Each level asks for all that MSVC's /arch flag may emit, which is more than the other compilers' flags do.
const char* instruction_sets() {
  constexpr unsigned kFmaXsaveAvxF16c = 1u << 12 | 1u << 27 | 1u << 28 | 1u << 29;
  constexpr unsigned kBmiAvx2 = 1u << 3 | 1u << 5 | 1u << 8;
  constexpr unsigned kAvx512 = 1u << 16 | 1u << 17 | 1u << 28 | 1u << 30 | 1u << 31;  // F, DQ, CD, BW, VL.
  // The operating system has to save the wider registers, too.
  constexpr unsigned kYmmState = 0x06, kZmmState = 0xe6;

  if (cpuid(0).eax < 7 || !has_all(cpuid(1).ecx, kFmaXsaveAvxF16c)) return "baseline";
  const unsigned features = cpuid(7).ebx, state = saved_state();
  if (!has_all(features, kBmiAvx2) || !has_all(state, kYmmState)) return "baseline";
  return has_all(features, kAvx512) && has_all(state, kZmmState) ? "avx512 avx2 baseline" : "avx2 baseline";
}

#elif defined(SPEED_NEON)
const char* instruction_sets() { return "neon"; }
#else
const char* instruction_sets() { return "baseline"; }
#endif

}  // namespace

// The instruction sets that this machine can run, best first.
SPEED_EXPORT const char* speed_instruction_sets() { return instruction_sets(); }

// Raise this, and _ABI in speed_strategy/ops/native/cpu.py, whenever an existing kernel's arguments change.
SPEED_EXPORT int speed_abi() { return 2; }
