// The CUDA runtime and driver, as far as torch uses them. build.py makes the functions that are missing here fail.
#include <dlfcn.h>
#include <driver_types.h>
#include <sys/mman.h>

#include <chrono>
#include <cstdio>
#include <cstring>
#include <map>
#include <optional>
#include <thread>
#include <utility>

#include "simulator.h"

using namespace sim;

namespace {

using Clock = std::chrono::steady_clock;

constexpr size_t kMemory = size_t{80} << 30;
// With every bit set, a number is NaN in each floating-point format.
constexpr int kUnwrittenByte = 0xff;
// The CUDA programming guide names copies to the device of up to this size as asynchronous, whatever their source.
constexpr size_t kLargestStagedCopy = 64 << 10;

struct Allocation {
  char* start;
  size_t bytes;
  cudaMemoryType type;
  int device;
};

class Allocations {
 public:
  void add(void* start, size_t bytes, cudaMemoryType type) {
    std::lock_guard lock(mutex_);
    by_start_[start] = {static_cast<char*>(start), bytes, type, current_device};
  }

  void remove(const void* start) {
    std::lock_guard lock(mutex_);
    by_start_.erase(start);
  }

  std::optional<Allocation> around(const void* pointer) {
    std::lock_guard lock(mutex_);
    const auto next = by_start_.upper_bound(pointer);
    if (next == by_start_.begin()) return {};
    const Allocation& found = std::prev(next)->second;
    return pointer < found.start + found.bytes ? std::optional(found) : std::nullopt;
  }

  cudaMemoryType type_of(const void* pointer) {
    const auto found = around(pointer);
    return found ? found->type : cudaMemoryTypeUnregistered;
  }

  size_t bytes_on(int device) {
    std::lock_guard lock(mutex_);
    size_t total = 0;
    for (const auto& [_, each] : by_start_) {
      if (each.type == cudaMemoryTypeDevice && each.device == device) total += each.bytes;
    }
    return total;
  }

 private:
  std::mutex mutex_;
  std::map<const void*, Allocation> by_start_;
};

struct Event {
  bool timed;
  std::mutex mutex;
  Mark mark;
  std::shared_ptr<Clock::time_point> time;

  Mark recorded() {
    std::lock_guard lock(mutex);
    return mark;
  }
};

Allocations& allocations = *new Allocations;
thread_local cudaError_t last_error = cudaSuccess;

cudaError_t error(cudaError_t status) { return last_error = status; }

template <class T>
cudaError_t give(T* result, auto value) {
  if (result) *result = static_cast<T>(value);
  return cudaSuccess;
}

bool exists(int device) { return device >= 0 && device < static_cast<int>(devices().size()); }

Device& entered() { return stream_of(nullptr).device; }

void wait_for(const char* kind, const Mark& mark) {
  note_wait(kind, mark);
  mark.wait();
}

cudaError_t allocate(void** result, size_t bytes, cudaMemoryType type) {
  if (!exists(current_device)) return error(cudaErrorNoDevice);
  entered();
  if (!bytes) return give(result, nullptr);
  if (type == cudaMemoryTypeDevice && bytes + allocations.bytes_on(current_device) > kMemory) {
    return error(cudaErrorMemoryAllocation);
  }
  void* start = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (start == MAP_FAILED) return error(cudaErrorMemoryAllocation);
  if (kRunsKernels) memset(start, kUnwrittenByte, bytes);
  allocations.add(start, bytes, type);
  return give(result, start);
}

cudaError_t release(void* start, bool unmap) {
  if (!start) return cudaSuccess;
  const auto found = allocations.around(start);
  if (!found || found->start != start) return error(cudaErrorInvalidValue);
  devices()[found->device]->synchronize_exclusively();
  allocations.remove(start);
  if (unmap) munmap(start, found->bytes);
  return cudaSuccess;
}

int unsupported_driver_call() { return kRunsKernels ? cudaErrorNotSupported : cudaSuccess; }

}  // namespace

extern "C" {

// Errors.

cudaError_t cudaGetLastError() { return std::exchange(last_error, cudaSuccess); }
cudaError_t cudaPeekAtLastError() { return last_error; }

const char* cudaGetErrorString(cudaError_t status) {
  switch (status) {
    case cudaSuccess: return "no error";
    case cudaErrorMemoryAllocation: return "out of memory";
    case cudaErrorNoDevice: return "no CUDA-capable device is detected";
    case cudaErrorInvalidDevice: return "invalid device ordinal";
    case cudaErrorNotReady: return "device not ready";
    case cudaErrorNotSupported: return "the simulated GPU doesn't support this";
    default: return "invalid argument";
  }
}

const char* cudaGetErrorName(cudaError_t status) { return cudaGetErrorString(status); }

int simulator_unsupported(const char* function) {
  fprintf(stderr, "The simulated GPU doesn't support %s.\n", function);
  return error(cudaErrorNotSupported);
}

// Devices.

cudaError_t cudaGetDeviceCount(int* count) {
  *count = devices().size();
  return *count ? cudaSuccess : error(cudaErrorNoDevice);
}

cudaError_t cudaGetDevice(int* device) { return give(device, current_device); }

cudaError_t cudaSetDevice(int device) {
  if (!exists(device)) return error(cudaErrorInvalidDevice);
  current_device = device;
  devices()[device]->has_context = true;
  return cudaSuccess;
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int device) {
  if (!exists(device)) return error(cudaErrorInvalidDevice);
  *properties = {};
  // For a name that it doesn't know, the package's monitor times large matrix products, which take minutes here.
  strcpy(properties->name, "Simulated H100");
  properties->uuid.bytes[0] = properties->pciBusID = devices()[device]->physical_index + 1;
  properties->major = 9;
  properties->totalGlobalMem = kMemory;
  properties->multiProcessorCount = 132;
  properties->warpSize = 32;
  properties->maxThreadsPerBlock = 1024;
  properties->maxThreadsPerMultiProcessor = 2048;
  properties->maxBlocksPerMultiProcessor = 32;
  properties->maxThreadsDim[0] = properties->maxThreadsDim[1] = 1024;
  properties->maxThreadsDim[2] = 64;
  properties->maxGridSize[0] = INT32_MAX;
  properties->maxGridSize[1] = properties->maxGridSize[2] = UINT16_MAX;
  properties->regsPerBlock = properties->regsPerMultiprocessor = 64 << 10;
  properties->sharedMemPerBlock = 48 << 10;
  properties->sharedMemPerBlockOptin = properties->sharedMemPerMultiprocessor = 227 << 10;
  properties->l2CacheSize = 50 << 20;
  return cudaSuccess;
}

cudaError_t cudaGetDeviceProperties_v2(cudaDeviceProp* properties, int device) {
  return cudaGetDeviceProperties(properties, device);
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int device) {
  cudaDeviceProp properties;
  if (const cudaError_t status = cudaGetDeviceProperties(&properties, device)) return status;
  switch (attribute) {
    case cudaDevAttrComputeCapabilityMajor: return give(value, properties.major);
    case cudaDevAttrMultiProcessorCount: return give(value, properties.multiProcessorCount);
    case cudaDevAttrMaxGridDimX: return give(value, properties.maxGridSize[0]);
    case cudaDevAttrMaxSharedMemoryPerBlockOptin: return give(value, properties.sharedMemPerBlockOptin);
    default: return give(value, 0);
  }
}

cudaError_t cudaDeviceGetPCIBusId(char* text, int length, int device) {
  snprintf(text, length, "0000:%02x:00.0", devices().at(device)->physical_index + 1);
  return cudaSuccess;
}

cudaError_t cudaDeviceCanAccessPeer(int* can, int, int) { return give(can, 0); }
cudaError_t cudaDriverGetVersion(int* version) { return give(version, TORCH_CUDA_VERSION); }
cudaError_t cudaRuntimeGetVersion(int* version) { return give(version, TORCH_CUDA_VERSION); }

cudaError_t cudaDeviceSynchronize() {
  entered().synchronize();
  return cudaSuccess;
}

// Memory.

cudaError_t cudaMalloc(void** start, size_t bytes) { return allocate(start, bytes, cudaMemoryTypeDevice); }
cudaError_t cudaHostAlloc(void** start, size_t bytes, unsigned) { return allocate(start, bytes, cudaMemoryTypeHost); }
cudaError_t cudaFree(void* start) { return release(start, true); }
cudaError_t cudaFreeHost(void* start) { return release(start, true); }
cudaError_t cudaHostUnregister(void* start) { return release(start, false); }

cudaError_t cudaHostRegister(void* start, size_t bytes, unsigned) {
  entered();
  if (allocations.around(start)) return error(cudaErrorHostMemoryAlreadyRegistered);
  allocations.add(start, bytes, cudaMemoryTypeHost);
  return cudaSuccess;
}

cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
  entered();
  *free = kMemory - allocations.bytes_on(current_device);
  return give(total, kMemory);
}

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* attributes, const void* pointer) {
  *attributes = {};
  if (const auto found = allocations.around(pointer)) {
    attributes->type = found->type;
    attributes->device = found->device;
  }
  return cudaSuccess;
}

// Pageable memory is treated as "API synchronization behavior" in the runtime's reference allows: the call has finished
// with it on return, and may wait for the stream to do so.
cudaError_t cudaMemcpyAsync(void* target, const void* source, size_t bytes, cudaMemcpyKind, void* handle) {
  Stream& stream = stream_of(handle);
  if (!bytes) return cudaSuccess;
  if (!kRunsKernels) {
    ++launches;
    // The trainers read back small values that they have sent.
    if (bytes <= kLargestKeptCopy) memmove(target, source, bytes);
    return cudaSuccess;
  }
  const cudaMemoryType from = allocations.type_of(source), to = allocations.type_of(target);
  const bool pageable = from == cudaMemoryTypeUnregistered || to == cudaMemoryTypeUnregistered;
  const bool to_device = to == cudaMemoryTypeDevice, on_device = to_device && from == cudaMemoryTypeDevice;
  if (to_device != (from == cudaMemoryTypeDevice)) note_copy(bytes, to_device, !pageable);

  if (pageable && to_device && bytes <= kLargestStagedCopy) {
    std::string staged(static_cast<const char*>(source), bytes);
    stream.push(Job::kTransfer, [target, staged = std::move(staged)] { memcpy(target, staged.data(), staged.size()); });
    return cudaSuccess;
  }
  const Mark copied = stream.push(on_device ? Job::kKernel : Job::kTransfer, [=] { memmove(target, source, bytes); });
  if (pageable) wait_for("copy", copied);
  return cudaSuccess;
}

cudaError_t cudaMemcpyPeerAsync(void* target, int, const void* source, int, size_t bytes, void* stream) {
  return cudaMemcpyAsync(target, source, bytes, cudaMemcpyDeviceToDevice, stream);
}

cudaError_t cudaMemcpy(void* target, const void* source, size_t bytes, cudaMemcpyKind kind) {
  CopyScope one_copy;
  cudaMemcpyAsync(target, source, bytes, kind, nullptr);
  if (kind != cudaMemcpyDeviceToDevice) wait_for("copy", stream_of(nullptr).end());
  return cudaSuccess;
}

cudaError_t cudaMemsetAsync(void* target, int value, size_t bytes, void* stream) {
  stream_of(stream).push(Job::kKernel, [=] { memset(target, value, bytes); });
  return cudaSuccess;
}

// Streams. All behave as torch's do, which are created with cudaStreamNonBlocking.

cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  *least = 0;
  return give(greatest, -5);
}

cudaError_t cudaStreamCreateWithPriority(void** stream, unsigned, int priority) {
  return give(stream, &entered().new_stream(priority));
}

cudaError_t cudaStreamCreate(void** stream) { return cudaStreamCreateWithPriority(stream, 0, 0); }
cudaError_t cudaStreamDestroy(void*) { return cudaSuccess; }
cudaError_t cudaStreamGetPriority(void* stream, int* priority) { return give(priority, stream_of(stream).priority); }

cudaError_t cudaStreamQuery(void* stream) {
  return stream_of(stream).end().reached() ? cudaSuccess : cudaErrorNotReady;
}

cudaError_t cudaStreamSynchronize(void* stream) {
  wait_for("stream", stream_of(stream).end());
  return cudaSuccess;
}

cudaError_t cudaStreamWaitEvent(void* stream, Event* event, unsigned) {
  stream_of(stream).follow(event->recorded());
  return cudaSuccess;
}

cudaError_t cudaLaunchHostFunc(void* stream, void (*function)(void*), void* argument) {
  stream_of(stream).push(Job::kBookkeeping, [=] { function(argument); });
  return cudaSuccess;
}

// Graphs, of one stream each.

cudaError_t cudaStreamBeginCapture(void* stream, int) {
  static std::atomic<uint64_t> captures;
  stream_of(stream).capture = new Graph{++captures};
  return cudaSuccess;
}

cudaError_t cudaStreamEndCapture(void* stream, Graph** graph) {
  return give(graph, stream_of(stream).capture.exchange(nullptr));
}

cudaError_t cudaStreamGetCaptureInfo(void* stream, int* status, unsigned long long* id) {
  const Graph* graph = stream ? stream_of(stream).capture.load() : nullptr;
  if (graph) give(id, graph->id);
  return give(status, graph ? cudaStreamCaptureStatusActive : cudaStreamCaptureStatusNone);
}

cudaError_t cudaStreamGetCaptureInfo_v2(void* stream, int* status, unsigned long long* id) {
  return cudaStreamGetCaptureInfo(stream, status, id);
}

cudaError_t cudaStreamIsCapturing(void* stream, int* status) { return cudaStreamGetCaptureInfo(stream, status, nullptr); }
cudaError_t cudaThreadExchangeStreamCaptureMode(int*) { return cudaSuccess; }
cudaError_t cudaGraphGetNodes(Graph* graph, void*, size_t* count) { return give(count, graph->jobs.size()); }
cudaError_t cudaGraphInstantiateWithFlags(Graph** copy, Graph* graph, uint64_t) { return give(copy, new Graph(*graph)); }

cudaError_t cudaGraphLaunch(Graph* graph, void* stream) {
  for (const auto& job : graph->jobs) stream_of(stream).push(Job::kKernel, job);
  return cudaSuccess;
}

cudaError_t cudaGraphDestroy(Graph* graph) {
  delete graph;
  return cudaSuccess;
}

cudaError_t cudaGraphExecDestroy(Graph* graph) { return cudaGraphDestroy(graph); }

// Events.

cudaError_t cudaEventCreateWithFlags(Event** event, unsigned flags) {
  entered();
  return give(event, new Event{.timed = !(flags & cudaEventDisableTiming)});
}

cudaError_t cudaEventCreate(Event** event) { return cudaEventCreateWithFlags(event, cudaEventDefault); }

cudaError_t cudaEventDestroy(Event* event) {
  delete event;
  return cudaSuccess;
}

cudaError_t cudaEventRecord(Event* event, void* handle) {
  Stream& stream = stream_of(handle);
  std::lock_guard lock(event->mutex);
  if (event->timed) {
    event->time = std::make_shared<Clock::time_point>();
    stream.push(Job::kBookkeeping, [time = event->time] { *time = Clock::now(); });
  }
  event->mark = stream.end();
  return cudaSuccess;
}

cudaError_t cudaEventRecordWithFlags(Event* event, void* stream, unsigned) { return cudaEventRecord(event, stream); }

cudaError_t cudaEventQuery(Event* event) {
  const Mark mark = event->recorded();
  if (mark.stream) mark.stream->device.enter();
  return mark.reached() ? cudaSuccess : cudaErrorNotReady;
}

cudaError_t cudaEventSynchronize(Event* event) {
  const Mark mark = event->recorded();
  if (mark.stream) mark.stream->device.enter();
  wait_for("event", mark);
  return cudaSuccess;
}

cudaError_t cudaEventElapsedTime(float* milliseconds, Event* start, Event* end) {
  if (!start->time || !end->time) return error(cudaErrorInvalidResourceHandle);
  if (cudaEventQuery(start) || cudaEventQuery(end)) return error(cudaErrorNotReady);
  return give(milliseconds, std::chrono::duration<float, std::milli>(*end->time - *start->time).count());
}

// Kernels. torch registers its own as its libraries load, and none of them can run: aten.cpp stands in for them.

void** __cudaRegisterFatBinary(void*) {
  static void* handle;
  return &handle;
}

void __cudaRegisterFatBinaryEnd() {}
void __cudaRegisterFunction() {}
void __cudaRegisterVar() {}
void __cudaUnregisterFatBinary() {}
cudaError_t cudaProfilerStart() { return cudaSuccess; }
cudaError_t cudaProfilerStop() { return cudaSuccess; }

void simulator_sleep(int device, void* stream, double seconds) {
  const std::chrono::duration<double> duration(seconds);
  launch(stream_of(stream, device), "sleep", [=] { std::this_thread::sleep_for(duration); });
}

// `kernel` is what EMULATE in tests/ops/emulator/cuda_on_cpu.h defines, and `sizes` ends in 0.
using EmulatedKernel = const char* (*)(unsigned, unsigned, unsigned, void**, const size_t*);

void simulator_launch(int device, void* stream, const char* name, EmulatedKernel kernel, unsigned blocks,
                      unsigned threads, const char** arguments, const size_t* sizes) {
  std::vector<std::vector<char>> copies;
  for (size_t i = 0; sizes[i]; ++i) copies.emplace_back(arguments[i], arguments[i] + sizes[i]);
  auto run = [=, name = std::string(name), copies = std::move(copies)]() mutable {
    std::vector<void*> pointers;
    std::vector<size_t> lengths;
    for (auto& copy : copies) {
      pointers.push_back(copy.data());
      lengths.push_back(copy.size());
    }
    lengths.push_back(0);
    // The emulator keeps its state in static variables.
    static std::mutex one_at_a_time;
    std::lock_guard lock(one_at_a_time);
    if (const char* problem = kernel(0, blocks, threads, pointers.data(), lengths.data())) fail(name + ": " + problem);
  };
  launch(stream_of(stream, device), std::to_string(reinterpret_cast<uintptr_t>(kernel)), std::move(run));
}

// The driver. torch finds these by opening libcuda.so.1, which is this library's name, or by asking the runtime.

int cuInit(unsigned) { return devices().empty() ? cudaErrorNoDevice : cudaSuccess; }
int cuDriverGetVersion(int* version) { return cudaDriverGetVersion(version); }
int cuDeviceGetCount(int* count) { return give(count, devices().size()); }
int cuDeviceGet(int* device, int index) { return exists(index) ? give(device, index) : cudaErrorInvalidDevice; }
int cuCtxGetCurrent(void** context) { return give(context, &entered()); }

int cuDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int device) {
  return cudaDeviceGetAttribute(value, attribute, device);
}

int cuDevicePrimaryCtxGetState(int device, unsigned* flags, int* active) {
  *flags = 0;
  return give(active, exists(device) && devices()[device]->has_context);
}

int cuGetProcAddress_v2(const char* name, void** function, int, uint64_t, int* status) {
  static void* library = dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD);
  *function = dlsym(library, name);
  if (!*function) *function = reinterpret_cast<void*>(unsupported_driver_call);
  return give(status, cudaDriverEntryPointSuccess);
}

int cudaGetDriverEntryPoint(const char* name, void** function, uint64_t flags, int* status) {
  return cuGetProcAddress_v2(name, function, TORCH_CUDA_VERSION, flags, status);
}

int cudaGetDriverEntryPointByVersion(const char* name, void** function, int version, uint64_t flags, int* status) {
  return cuGetProcAddress_v2(name, function, version, flags, status);
}

}  // extern "C"
