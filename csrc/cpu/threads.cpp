// The thread pool. Linking OpenMP instead would load a second runtime beside torch's, which aborts on Windows.
//
// Threads claim tasks one at a time, the caller among them, and the caller waits only for workers that have joined in.
// So a worker that is slow to get a core, because torch's threads spin for a while after each op, holds nobody up.
#include <atomic>
#include <cfenv>
#include <condition_variable>
#include <mutex>
#include <system_error>
#include <thread>

#if !defined(_WIN32)
#include <pthread.h>
#endif

#include "cpu/library.h"

namespace speed {
namespace {

struct Job {
  Task task;
  const void* context;
  long long count;
  std::atomic<long long> next{0};
  std::fenv_t environment{};

  void drain() {
    for (long long index; (index = next.fetch_add(1, std::memory_order_relaxed)) < count;) task(context, index);
  }
};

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
      std::fesetenv(&job.environment);
      job.drain();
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

#if !defined(_WIN32)
// A forked child has none of the workers, and may have copied the locks while they were held.
[[maybe_unused]] const int fork_handler = pthread_atfork(nullptr, nullptr, [] { pool = new Pool; });
#endif

}  // namespace

void run_tasks(long long threads, long long count, Task task, const void* context) {
  Job job{task, context, count};
  const long long helpers = (threads < count ? threads : count) - 1;
  if (helpers <= 0) return job.drain();
  // torch.set_flush_denormal sets only the calling thread, and a result must not depend on who computed it.
  std::fegetenv(&job.environment);
  pool->run(job, helpers);
}

}  // namespace speed
