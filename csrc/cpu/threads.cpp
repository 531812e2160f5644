// Threads for the kernels. Linking OpenMP would load a second runtime beside torch's, which aborts on Windows.
//
// torch's OpenMP threads spin for milliseconds after each op, and any other thread has to share a core with them. So
// where Python can hand over the entry point of torch's runtime, the work goes to those threads. Elsewhere, and in a
// forked child, where that runtime would hang, it goes to a pool of our own.
#include <atomic>
#include <cfenv>
#include <condition_variable>
#include <mutex>
#include <system_error>
#include <thread>

#if !defined(_WIN32)
#include <pthread.h>
#endif

#if defined(SPEED_X86)
#include <xmmintrin.h>
#endif

#include "cpu/library.h"

namespace speed {
namespace {

#if defined(SPEED_X86)
// MinGW's fenv_t leaves out the flags that flush subnormals.
using FloatMode = unsigned;
FloatMode float_mode() { return _mm_getcsr(); }
void set_float_mode(const FloatMode& mode) { _mm_setcsr(mode); }
#else
using FloatMode = std::fenv_t;
FloatMode float_mode() {
  FloatMode mode;
  std::fegetenv(&mode);
  return mode;
}
void set_float_mode(const FloatMode& mode) { std::fesetenv(&mode); }
#endif

struct Job {
  Task task;
  const void* context;
  long long count;
  std::atomic<long long> next{0};
  FloatMode mode{};

  void drain() {
    for (long long index; (index = next.fetch_add(1, std::memory_order_relaxed)) < count;) task(context, index);
  }

  // torch.set_flush_denormal sets only the calling thread, and a result must not depend on who computed it.
  void help() {
    const FloatMode own = float_mode();
    set_float_mode(mode);
    drain();
    set_float_mode(own);
  }
};

// The caller works too, and waits only for workers that have joined in: one that gets no core holds nobody up.
class Pool {
 public:
  void run(Job& job, long long helpers) {
    // The workers serve one caller at a time. Another does its work alone rather than wait.
    const std::unique_lock<std::mutex> turn(caller_, std::try_to_lock);
    if (!turn) return job.drain();

    grow(helpers);
    std::unique_lock<std::mutex> lock(mutex_);
    job_ = &job;
    vacancies_ = helpers;
    lock.unlock();
    for (long long i = 0; i < helpers; ++i) posted_.notify_one();

    job.drain();

    lock.lock();
    vacancies_ = 0;
    finished_.wait(lock, [this] { return working_ == 0; });
  }

 private:
  void grow(long long workers) {
    try {
      for (; workers_ < workers; ++workers_) std::thread([this] { serve(); }).detach();
    } catch (const std::system_error&) {
      // The process may start no more threads. Those that it has finish the job.
    }
  }

  void serve() {
    std::unique_lock<std::mutex> lock(mutex_);
    for (;;) {
      posted_.wait(lock, [this] { return vacancies_ > 0; });
      --vacancies_;
      ++working_;
      Job& job = *job_;
      lock.unlock();
      job.help();
      lock.lock();
      if (--working_ == 0) finished_.notify_one();
    }
  }

  std::mutex caller_;
  long long workers_ = 0;

  std::mutex mutex_;  // Guards the members below.
  std::condition_variable posted_, finished_;
  Job* job_ = nullptr;
  long long vacancies_ = 0, working_ = 0;
};

// Never destroyed: its workers wait on it until the process ends.
Pool* pool = new Pool;

using OpenMpParallel = void (*)(void (*body)(void*), void* data, unsigned threads, unsigned flags);
std::atomic<OpenMpParallel> torch_team{nullptr};

#if !defined(_WIN32)
// A forked child has none of the workers, and may have copied the locks while they were held.
[[maybe_unused]] const int fork_handler = pthread_atfork(nullptr, nullptr, [] {
  torch_team = nullptr;
  pool = new Pool;
});
#endif

}  // namespace

void run_tasks(long long threads, long long count, Task task, const void* context) {
  Job job{task, context, count};
  if (threads <= 1 || count <= 1) return job.drain();
  job.mode = float_mode();
  if (const OpenMpParallel parallel = torch_team) {
    // The whole team even for a few tasks: the runtime ends the threads that a smaller team leaves out.
    parallel([](void* data) { static_cast<Job*>(data)->help(); }, &job, unsigned(threads), 0);
  } else {
    pool->run(job, (threads < count ? threads : count) - 1);
  }
}

}  // namespace speed

// Takes the address of GOMP_parallel in torch's OpenMP runtime, or null for the library's own pool.
SPEED_EXPORT void speed_share_threads(speed::OpenMpParallel parallel) { speed::torch_team = parallel; }
