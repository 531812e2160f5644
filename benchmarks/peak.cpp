// Prints one core's FLOP/s in vector multiply-adds that touch no memory. Its argument is fp32 or bf16.
// Without AVX512-BF16, bf16 products run in fp32. AMX isn't counted.
#include <algorithm>
#include <chrono>
#include <cstdio>
#include <cstring>

#if defined(__AVX512F__)
constexpr int kBytes = 64;
#elif defined(__AVX__)
constexpr int kBytes = 32;
#else
constexpr int kBytes = 16;
#endif
using Floats = float __attribute__((vector_size(kBytes)));

// Enough independent sums to hide an instruction's latency, and few enough for the registers.
constexpr int kSums = kBytes == 32 ? 12 : 24, kRounds = 1 << 20, kTrials = 301;
volatile float unknown = 0.001f;

template <class Step>
double median_rate(int flops_each_lane, Step step) {
  double rates[kTrials];
  for (double& rate : rates) {
    Floats sums[kSums], factor = Floats{} + unknown, total{};
    for (Floats& sum : sums) sum = Floats{} + unknown;
    const auto start = std::chrono::steady_clock::now();
    for (int round = 0; round < kRounds; ++round) {
#pragma GCC unroll 24
      for (int i = 0; i < kSums; ++i) sums[i] = step(sums[i], factor);
    }
    for (const Floats& sum : sums) total += sum;
    volatile float kept = total[0];
    (void)kept;
    const std::chrono::duration<double> seconds = std::chrono::steady_clock::now() - start;
    rate = 1.0 * kRounds * kSums * (kBytes / 4) * flops_each_lane / seconds.count();
  }
  std::sort(rates, rates + kTrials);
  return rates[kTrials / 2];
}

int main(int, char** arguments) {
#if defined(__AVX512BF16__)
  const auto in_pairs = [](Floats sum, Floats factor) {
    asm("vdpbf16ps %1, %1, %0" : "+v"(sum) : "v"(factor));
    return sum;
  };
  if (!strcmp(arguments[1], "bf16")) return printf("%g\n", median_rate(4, in_pairs)) < 0;
#endif
  return printf("%g\n", median_rate(2, [](Floats sum, Floats factor) { return sum * factor + factor; })) < 0;
}
