// What Python asks the library before it calls a kernel.
#include "cpu/library.h"

#if defined(SPEED_X86) && defined(_MSC_VER) && !defined(__clang__)
#include <immintrin.h>
#include <intrin.h>
#elif defined(SPEED_X86)
#include <cpuid.h>
#endif

namespace {

// Trait in speed_strategy/ops/native/cpu.py.
[[maybe_unused]] constexpr unsigned kAmd = 1, kAmx = 2, kBf16 = 4;

#if defined(SPEED_X86)

struct Registers {
  unsigned eax, ebx, ecx, edx;
};

#if defined(_MSC_VER) && !defined(__clang__)
Registers cpuid(int leaf, int subleaf = 0) {
  int r[4];
  __cpuidex(r, leaf, subleaf);
  return {unsigned(r[0]), unsigned(r[1]), unsigned(r[2]), unsigned(r[3])};
}

unsigned saved_state() { return unsigned(_xgetbv(0)); }
#else
Registers cpuid(int leaf, int subleaf = 0) {
  Registers r;
  __cpuid_count(leaf, subleaf, r.eax, r.ebx, r.ecx, r.edx);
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

unsigned traits() {
  constexpr unsigned kAuth = 0x68747541, kAmxBf16 = 1u << 22;  // The first four letters of "AuthenticAMD".
  unsigned found = cpuid(0).ebx == kAuth ? kAmd : 0;
  if (cpuid(0).eax < 7) return found;
  if (cpuid(7).edx & kAmxBf16) found |= kAmx;
#if defined(SPEED_AVX512_BF16)
  if (cpuid(7).eax >= 1 && cpuid(7, 1).eax & 1u << 5) found |= kBf16;
#endif
  return found;
}

#elif defined(SPEED_NEON)
unsigned traits() { return 0; }
const char* instruction_sets() { return "neon"; }
#else
unsigned traits() { return 0; }
const char* instruction_sets() { return "baseline"; }
#endif

}  // namespace

// The instruction sets that this machine can run, best first.
SPEED_EXPORT const char* speed_instruction_sets() { return instruction_sets(); }

SPEED_EXPORT unsigned speed_traits() { return traits(); }

// Raise this, and _ABI in speed_strategy/ops/native/cpu.py, whenever an existing kernel's arguments change.
SPEED_EXPORT int speed_abi() { return 5; }
