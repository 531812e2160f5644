// Memory that Python lends a kernel, so that the library never allocates, and the threads that work in it.
#pragma once
#include <atomic>

#include "cpu/loops.h"
#include "cpu/products/microkernel.h"

namespace SPEED_TARGET {

constexpr i64 kLineWords = 16;

// Cuts memory into arrays that start on cache lines. Given no memory, it only counts.
class Arena {
 public:
  explicit Arena(float* memory = nullptr) : memory_(memory) {}

  Words take(i64 rows, i64 width) {
    const Words words{memory_ ? memory_ + used_ : nullptr, round_up(width, kLineWords)};
    used_ += rows * words.stride;
    return words;
  }

  i64 used() const { return used_; }

 private:
  float* memory_;
  i64 used_ = 0;
};

// A kernel sets `needed`. If that is more than `bytes`, it does nothing else, and is called again with enough.
struct Workspace {
  float* data;
  i64 bytes, needed;

  Arena arena() const { return Arena(data); }

  bool holds(const Arena& taken) {
    needed = taken.used() * i64(sizeof(float));
    return needed <= bytes;
  }
};

// Calls f(task, scratch) for each task, in order of starting, with a row of `scratch` that no other thread has.
template <class F>
void for_each_task(i64 threads, i64 count, Words scratch, const F& f) {
  std::atomic<i64> next{0};
  parallel_for(threads, smaller(threads, count), [&](i64 worker) {
    for (i64 task; (task = next.fetch_add(1, std::memory_order_relaxed)) < count;) f(task, scratch.row(worker));
  });
}

}  // namespace SPEED_TARGET
