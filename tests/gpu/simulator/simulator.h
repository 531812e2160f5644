// What the parts of the simulator share. Device memory is host memory, and each stream is a thread that runs jobs in
// order. Nothing on a stream needs Python's lock, so a host thread may hold it while it waits, as it may on a GPU.
#pragma once

#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <deque>
#include <functional>
#include <memory>
#include <mutex>
#include <random>
#include <set>
#include <string>
#include <vector>

namespace sim {

class Device;
class Stream;

// False for --no-kernels, where streams drop all their jobs.
constexpr bool kRunsKernels = RUNS_KERNELS;
// Even then, copies and all-gathers of up to this many bytes are carried out.
constexpr size_t kLargestKeptCopy = 16 << 10;

// Ends the process. An exception would have nowhere to go on a stream's thread, and the program might swallow a status.
[[noreturn]] void fail(const std::string& message);

// A place in a stream's queue, which is reached once every job before it has run. A recorded event is one of these.
struct Mark {
  Stream* stream = nullptr;
  uint64_t position = 0;
  // How many of the default stream's kernels and copies come before it, directly or through waits between streams.
  uint64_t default_work = 0;

  bool reached() const;
  void wait() const;
};

// A transfer is a copy or a collective. Those are few and are where races hide, so they are delayed more often.
// Bookkeeping, such as a wait for another stream, is never delayed and doesn't count as work.
enum class Job { kKernel, kTransfer, kBookkeeping };

// The jobs that a stream was given while it captured a CUDA graph.
struct Graph {
  uint64_t id;
  std::vector<std::function<void()>> jobs;
};

class Stream {
 public:
  Stream(Device& device, int number, int priority);

  Mark push(Job kind, std::function<void()> body);
  // Holds back later jobs until another stream has reached the mark.
  void follow(const Mark& mark);
  Mark end();
  bool has_reached(uint64_t position);
  void wait_until(uint64_t position);

  Device& device;
  const int priority;
  // While there is one, jobs go there instead of running.
  std::atomic<Graph*> capture = nullptr;

 private:
  void run();
  void delay(Job kind);

  const bool is_default_;
  std::mt19937_64 random_;
  std::mutex mutex_;
  std::condition_variable queued_, finished_;
  std::deque<std::pair<Job, std::function<void()>>> jobs_;
  uint64_t pushed_ = 0, done_ = 0, default_work_ = 0;
};

class Device {
 public:
  explicit Device(int physical_index);

  // Every CUDA call that uses the context passes through here, and waits while another thread has it to itself.
  void enter();
  Stream& default_stream() { return *default_stream_; }
  Stream& new_stream(int priority);
  std::vector<Mark> ends();
  void synchronize();
  // Waits for all queued work. Under lazy loading, other threads' CUDA calls wait meanwhile.
  void synchronize_exclusively();
  // Loads the kernel, unless it has been launched on this device before.
  void load(const std::string& kernel);

  // Its index before CUDA_VISIBLE_DEVICES is applied.
  const int physical_index;
  std::atomic<bool> has_context = false;

 private:
  std::mutex context_, mutex_;
  std::vector<Stream*> streams_;
  Stream* default_stream_;
  std::set<std::string> loaded_;
};

extern std::atomic<bool> lazy_loading;
extern thread_local int current_device;
// Kernels, copies and collectives so far.
extern std::atomic<uint64_t> launches;

const std::vector<Device*>& devices();
// The stream behind a cudaStream_t. The null handle stands for the default stream of the device given.
Stream& stream_of(void* handle, int device = current_device);
void launch(Stream& stream, const std::string& kernel, std::function<void()> body);

// The probes, in probes.cpp.

void note_wait(const char* kind, const Mark& mark);
void note_copy(size_t bytes, bool to_device, bool pinned);
void note_collective(const char* name, uint64_t communicator, size_t bytes, int peer);
void stall_if_collectives_are_stalled(Stream& stream);

// torch makes a blocking copy from two CUDA calls. While this lives, the thread's waits are noted as one, for a copy.
struct CopyScope {
  CopyScope();
  ~CopyScope();
};

}  // namespace sim
