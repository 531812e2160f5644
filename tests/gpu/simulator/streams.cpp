// Devices and their streams.
#include <pthread.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <sstream>
#include <thread>

#include "simulator.h"

namespace sim {
namespace {

using namespace std::chrono_literals;

constexpr int kFailureStatus = 70;

long setting(const char* name) {
  const char* value = getenv(name);
  return value ? atol(value) : 0;
}

const long longest_delay = setting("SPEED_SIMULATOR_DELAY"), seed = setting("SPEED_SIMULATOR_SEED");
const long installed_devices = setting("SPEED_SIMULATOR_DEVICES");

std::atomic<bool> halted;
std::atomic<int> running_kernels;
std::atomic<uint64_t> finished_jobs;
// A forked child has the queues, but none of the threads.
std::atomic<pid_t> owner;

// Kernels are torch's code, which must not run while torch's static objects are destroyed.
void halt() {
  halted = true;
  while (owner == getpid() && running_kernels) std::this_thread::sleep_for(1ms);
}

std::vector<Device*> visible_devices() {
  std::vector<Device*> visible;
  const char* list = getenv("CUDA_VISIBLE_DEVICES");
  if (!list) {
    for (int index = 0; index < installed_devices; ++index) visible.push_back(new Device(index));
    return visible;
  }
  std::istringstream entries(list);
  // As in CUDA, the list ends at the first entry that names no device.
  for (int index; entries >> index && index >= 0 && index < installed_devices; entries.ignore()) {
    visible.push_back(new Device(index));
  }
  return visible;
}

}  // namespace

std::atomic<bool> lazy_loading = setting("SPEED_SIMULATOR_LAZY_LOADING");
thread_local int current_device = 0;
std::atomic<uint64_t> launches;

void fail(const std::string& message) {
  fprintf(stderr, "Error on the simulated GPU (process %d): %s\n", getpid(), message.c_str());
  _exit(kFailureStatus);
}

bool Mark::reached() const { return !stream || stream->has_reached(position); }

void Mark::wait() const {
  if (stream) stream->wait_until(position);
}

Stream::Stream(Device& device, int number, int priority) : device(device), priority(priority), is_default_(!number) {
  std::seed_seq seeds{seed, long{device.physical_index}, long{number}};
  random_.seed(seeds);
}

Mark Stream::push(Job kind, std::function<void()> body) {
  launches += kind != Job::kBookkeeping;
  if (!kRunsKernels) return {};
  std::unique_lock lock(mutex_);
  if (Graph* graph = capture) {
    graph->jobs.push_back(std::move(body));
    return {};
  }
  // torch creates its streams by the dozen and uses few of them.
  if (!pushed_) {
    if (!owner.exchange(getpid())) atexit(halt);
    std::thread(&Stream::run, this).detach();
  }
  jobs_.emplace_back(kind, std::move(body));
  if (is_default_ && kind != Job::kBookkeeping) ++default_work_;
  const Mark mark{this, ++pushed_, default_work_};
  lock.unlock();
  queued_.notify_one();
  return mark;
}

void Stream::follow(const Mark& mark) {
  if (!mark.stream || mark.stream == this) return;
  if (!mark.reached()) push(Job::kBookkeeping, [mark] { mark.wait(); });
  std::lock_guard lock(mutex_);
  if (&mark.stream->device == &device) default_work_ = std::max(default_work_, mark.default_work);
}

Mark Stream::end() {
  if (capture) fail("a stream was waited for while it captured a graph");
  std::lock_guard lock(mutex_);
  return {this, pushed_, default_work_};
}

bool Stream::has_reached(uint64_t position) {
  std::lock_guard lock(mutex_);
  return done_ >= position;
}

void Stream::wait_until(uint64_t position) {
  std::unique_lock lock(mutex_);
  finished_.wait(lock, [&] { return done_ >= position; });
}

void Stream::run() {
  pthread_setname_np(pthread_self(), is_default_ ? "default stream" : "side stream");
  for (;;) {
    std::unique_lock lock(mutex_);
    queued_.wait(lock, [&] { return !jobs_.empty(); });
    auto [kind, body] = std::move(jobs_.front());
    jobs_.pop_front();
    lock.unlock();

    delay(kind);
    const bool is_kernel = kind == Job::kKernel;
    running_kernels += is_kernel;
    if (halted) {
      running_kernels -= is_kernel;
      for (;;) pause();
    }
    try {
      body();
    } catch (const std::exception& error) {
      fail(error.what());
    }
    body = nullptr;
    running_kernels -= is_kernel;
    ++finished_jobs;

    lock.lock();
    ++done_;
    lock.unlock();
    finished_.notify_all();
  }
}

void Stream::delay(Job kind) {
  const int one_in = kind == Job::kKernel ? 64 : 4;
  if (kind != Job::kBookkeeping && longest_delay > 0 && random_() % one_in == 0) {
    std::this_thread::sleep_for(std::chrono::microseconds(random_() % longest_delay));
  }
}

Device::Device(int physical_index) : physical_index(physical_index) { default_stream_ = &new_stream(0); }

void Device::enter() {
  std::lock_guard lock(context_);
  has_context = true;
}

Stream& Device::new_stream(int priority) {
  std::lock_guard lock(mutex_);
  return *streams_.emplace_back(new Stream(*this, streams_.size(), priority));
}

std::vector<Mark> Device::ends() {
  std::lock_guard lock(mutex_);
  std::vector<Mark> marks;
  for (Stream* stream : streams_) marks.push_back(stream->end());
  return marks;
}

void Device::synchronize() {
  note_wait("device", default_stream_->end());
  for (const Mark& mark : ends()) mark.wait();
}

void Device::synchronize_exclusively() {
  std::unique_lock lock(context_);
  if (!lazy_loading) lock.unlock();
  synchronize();
}

void Device::load(const std::string& kernel) {
  std::unique_lock lock(mutex_);
  const bool is_new = loaded_.insert(kernel).second;
  lock.unlock();
  if (is_new && lazy_loading) synchronize_exclusively();
}

// Streams outlive main(), so nothing that they use is ever destroyed.
const std::vector<Device*>& devices() {
  static const auto* all = new std::vector(visible_devices());
  return *all;
}

Stream& stream_of(void* handle, int device) {
  // Besides null, these are cudaStreamLegacy and cudaStreamPerThread.
  const bool is_default = reinterpret_cast<uintptr_t>(handle) <= 2;
  Stream& stream = is_default ? devices().at(device)->default_stream() : *static_cast<Stream*>(handle);
  stream.device.enter();
  return stream;
}

void launch(Stream& stream, const std::string& kernel, std::function<void()> body) {
  stream.device.load(kernel);
  stream.push(Job::kKernel, std::move(body));
}

// Lets queued work run before the program ends, so that an error in it is seen. It gives up on streams that are stuck.
extern "C" void simulator_finish() {
  if (owner != getpid()) return;
  constexpr auto kPatience = 2s;
  auto last_progress = std::chrono::steady_clock::now();
  uint64_t seen = finished_jobs;
  for (Device* device : devices()) {
    for (const Mark& mark : device->ends()) {
      while (!mark.reached()) {
        const auto now = std::chrono::steady_clock::now();
        if (running_kernels || seen != finished_jobs) last_progress = now;
        if (now - last_progress > kPatience) return;
        seen = finished_jobs;
        std::this_thread::sleep_for(1ms);
      }
    }
  }
}

}  // namespace sim
