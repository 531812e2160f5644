// Runs CUDA source on one CPU thread. Blocks run one after another, and a block's threads are fibers that switch at
// barriers and shuffles. That proves indexing and arithmetic, not speed, stream order or the absence of races.
#pragma once
#if defined(__APPLE__)
#define _XOPEN_SOURCE 600
#endif
#include <math.h>
#include <string.h>
#include <ucontext.h>

#include <utility>

#define SPEED_GPU
#define __global__
#define __launch_bounds__(...)
#define __shared__ static

struct Dim {
  unsigned x, y, z;
};
static Dim threadIdx, blockIdx, blockDim, gridDim;

namespace emulator {

constexpr unsigned kMaxThreads = 1024, kWarp = 32;

#if defined(__x86_64__) && defined(__linux__)

// swapcontext makes a system call for each switch, which would be most of a kernel's time. Here a context is a stack
// pointer, under which lie the registers that a call must keep and the address to go on at.
using Context = void**;

__attribute__((naked, noinline)) static void switch_context(Context*, Context*) {
  asm("push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15;"
      "mov %rsp, (%rdi); mov (%rsi), %rsp;"
      "pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp; ret");
}

static void make_context(Context* context, char* stack, size_t bytes, void (*entry)()) {
  constexpr int kRegisters = 6;
  // This leaves the stack aligned as it is after a call.
  void** return_address = reinterpret_cast<void**>(stack + bytes) - 2;
  *return_address = reinterpret_cast<void*>(entry);
  *context = return_address - kRegisters;
}

#else

using Context = ucontext_t;

static void switch_context(Context* from, Context* to) { swapcontext(from, to); }

static void make_context(Context* context, char* stack, size_t bytes, void (*entry)()) {
  getcontext(context);
  context->uc_stack.ss_sp = stack;
  context->uc_stack.ss_size = bytes;
  context->uc_link = nullptr;
  makecontext(context, entry, 0);
}

#endif

struct Fiber {
  Context context;
  bool finished;
  alignas(16) char stack[64 * 1024];
};

struct Barrier {
  unsigned arrived, generation;
};

static Fiber fibers[kMaxThreads];
static Context scheduler;
static Barrier block_barrier, warp_barriers[kMaxThreads / kWarp];
static unsigned long long shuffle_slots[kMaxThreads], progress;
static void (*run_kernel)(void** arguments);
static void** kernel_arguments;

static void wait(Barrier& barrier, unsigned expected) {
  const unsigned generation = barrier.generation;
  ++progress;
  if (++barrier.arrived == expected) barrier = {0, generation + 1};
  while (barrier.generation == generation) switch_context(&fibers[threadIdx.x].context, &scheduler);
}

static void run_fiber() {
  run_kernel(kernel_arguments);
  fibers[threadIdx.x].finished = true;
  ++progress;
  switch_context(&fibers[threadIdx.x].context, &scheduler);
}

static void start(Fiber& fiber) {
  fiber.finished = false;
  make_context(&fiber.context, fiber.stack, sizeof(fiber.stack), run_fiber);
}

static void resume(unsigned thread) {
  threadIdx = {thread, 0, 0};
  if (!fibers[thread].finished) switch_context(&scheduler, &fibers[thread].context);
}

static const char* run_block() {
  block_barrier = {};
  memset(warp_barriers, 0, sizeof(warp_barriers));
  for (unsigned thread = 0; thread < blockDim.x; ++thread) start(fibers[thread]);
  for (;;) {
    const unsigned long long before = progress;
    bool finished = true;
    for (unsigned i = 0; i < blockDim.x; ++i) {
      // Odd blocks run backwards, so that code which leans on the order of threads instead of a barrier goes wrong.
      const unsigned thread = blockIdx.x % 2 ? blockDim.x - 1 - i : i;
      resume(thread);
      finished &= fibers[thread].finished;
    }
    if (finished) return nullptr;
    if (progress == before) return "some threads wait at a barrier or shuffle that others never reach";
  }
}

template <class... Parameters, size_t... I>
void call(void (*kernel)(Parameters...), void** arguments, std::index_sequence<I...>) {
  kernel(*static_cast<Parameters*>(arguments[I])...);
}

// Returns an error, or null. `sizes` are those of the caller's arguments, ending in 0; the driver takes them on trust.
template <auto Kernel, class... Parameters>
const char* launch(void (*)(Parameters...), unsigned first_block, unsigned blocks, unsigned threads, void** arguments,
                   const size_t* sizes) {
  static_assert((sizeof(Parameters) + ...) <= 4096, "a launch carries at most 4 KiB of arguments");
  const size_t expected[] = {sizeof(Parameters)..., 0};
  for (size_t i = 0; sizes && i <= sizeof...(Parameters); ++i) {
    if (sizes[i] != expected[i]) return "the arguments don't have the sizes of the kernel's parameters";
  }
  if (blocks == 0 || threads == 0 || threads > kMaxThreads) return "invalid launch dimensions";

  run_kernel = [](void** values) { call(Kernel, values, std::index_sequence_for<Parameters...>()); };
  kernel_arguments = arguments;
  gridDim = {blocks, 1, 1};
  blockDim = {threads, 1, 1};
  for (blockIdx.x = first_block; blockIdx.x < blocks; ++blockIdx.x) {
    if (const char* error = run_block()) return error;
  }
  return nullptr;
}

}  // namespace emulator

static inline void __syncthreads() { emulator::wait(emulator::block_barrier, blockDim.x); }

// Whole warps only: the mask is taken to be full.
template <class T>
T __shfl_sync(unsigned, T value, unsigned lane) {
  using namespace emulator;
  static_assert(sizeof(T) <= sizeof(shuffle_slots[0]));
  const unsigned warp = threadIdx.x / kWarp;
  memcpy(&shuffle_slots[threadIdx.x], &value, sizeof(T));
  wait(warp_barriers[warp], kWarp);
  memcpy(&value, &shuffle_slots[warp * kWarp + lane % kWarp], sizeof(T));
  wait(warp_barriers[warp], kWarp);
  return value;
}

template <class T>
T __shfl_xor_sync(unsigned mask, T value, unsigned distance) {
  return __shfl_sync(mask, value, threadIdx.x ^ distance);
}

static inline unsigned __byte_perm(unsigned low, unsigned high, unsigned selector) {
  const unsigned long long bytes = static_cast<unsigned long long>(high) << 32 | low;
  unsigned result = 0;
  for (int i = 0; i < 4; ++i) result |= unsigned(bytes >> 8 * (selector >> 4 * i & 7) & 0xff) << 8 * i;
  return result;
}

// The approximate instructions of common/functions.h. They flush subnormals as the real ones do, but err less.
static inline float flushed(float x) { return fabsf(x) < 0x1p-126f ? copysignf(0.0f, x) : x; }
static inline float hardware_exp2(float x) { return flushed(exp2f(x)); }
static inline float hardware_reciprocal(float x) { return flushed(1.0f / flushed(x)); }

#define EMULATE(kernel)                                                                                      \
  extern "C" __attribute__((visibility("default"))) const char* emulate_##kernel(                            \
      unsigned first_block, unsigned blocks, unsigned threads, void** arguments, const size_t* sizes) {      \
    return emulator::launch<kernel>(kernel, first_block, blocks, threads, arguments, sizes);                 \
  }
