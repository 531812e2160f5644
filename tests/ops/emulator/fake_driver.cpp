// A stand-in for libcuda.so.1, for the real cuda-bindings to call. It has two devices, is as strict as the driver about
// contexts, and hands launches to kernels built with cuda_on_cpu.h.
#include <dlfcn.h>

#include <string>
#include <vector>

#define EXPORT extern "C" __attribute__((visibility("default")))

namespace {

enum Status { kOk = 0, kInvalidValue = 1, kNotInitialized = 3, kInvalidDevice = 101, kInvalidImage = 200,
              kInvalidContext = 201, kInvalidHandle = 400, kNotFound = 500, kLaunchFailed = 719 };

struct Context {
  int device;
};
struct Handle {
  Context* context;
  void* address;
};

bool initialized;
Context primary_contexts[] = {{0}, {1}};
thread_local std::vector<Context*> stack;
void* last_stream;
int last_device = -1;

bool is_current(const Handle* handle) { return !stack.empty() && stack.back() == handle->context; }

}  // namespace

EXPORT void* fake_last_stream() { return last_stream; }
EXPORT int fake_last_device() { return last_device; }
EXPORT int fake_context_depth() { return int(stack.size()); }

EXPORT int cuInit(unsigned flags) { return (initialized = flags == 0) ? kOk : kInvalidValue; }
EXPORT int cuDriverGetVersion(int* version) { return *version = 13000, kOk; }

// NVRTC asks a driver that it finds for this, to share the driver's cache.
EXPORT int cuGetExportTable(const void**, const void*) { return kNotFound; }

EXPORT int cuDeviceGet(int* device, int ordinal) {
  if (!initialized) return kNotInitialized;
  if (ordinal < 0 || ordinal > 1) return kInvalidDevice;
  return *device = ordinal, kOk;
}

EXPORT int cuDeviceGetAttribute(int* value, int attribute, int) {
  constexpr int kMultiprocessorCount = 16;
  return attribute == kMultiprocessorCount ? (*value = 3, kOk) : kInvalidValue;
}

EXPORT int cuOccupancyMaxActiveBlocksPerMultiprocessor(int* blocks, Handle* function, int threads, size_t) {
  return is_current(function) ? (*blocks = 512 / threads, kOk) : kInvalidHandle;
}

EXPORT int cuDevicePrimaryCtxRetain(Context** context, int device) { return *context = &primary_contexts[device], kOk; }
EXPORT int cuCtxGetCurrent(Context** context) { return *context = stack.empty() ? nullptr : stack.back(), kOk; }
EXPORT int cuCtxPushCurrent(Context* context) { return stack.push_back(context), kOk; }

EXPORT int cuCtxPopCurrent(Context** context) {
  if (stack.empty()) return kInvalidContext;
  *context = stack.back();
  return stack.pop_back(), kOk;
}

EXPORT int cuModuleLoadData(Handle** module, const char* image) {
  if (stack.empty()) return kInvalidContext;
  void* library = dlopen(image, RTLD_NOW);
  if (!library) return kInvalidImage;
  return *module = new Handle{stack.back(), library}, kOk;
}

EXPORT int cuModuleGetFunction(Handle** function, Handle* module, const char* name) {
  if (!is_current(module)) return kInvalidHandle;
  void* address = dlsym(module->address, (std::string("emulate_") + name).c_str());
  if (!address) return kNotFound;
  return *function = new Handle{module->context, address}, kOk;
}

EXPORT int cuLaunchKernel(Handle* function, unsigned grid_x, unsigned grid_y, unsigned grid_z, unsigned block_x,
                          unsigned block_y, unsigned block_z, unsigned shared_bytes, void* stream, void** arguments,
                          void** extra) {
  if (!is_current(function)) return kInvalidHandle;
  if (grid_y * grid_z * block_y * block_z != 1 || shared_bytes || extra) return kInvalidValue;
  last_stream = stream;
  last_device = function->context->device;
  const auto run = reinterpret_cast<const char* (*)(unsigned, unsigned, unsigned, void**, void*)>(function->address);
  return run(0, grid_x, block_x, arguments, nullptr) ? kLaunchFailed : kOk;
}

EXPORT int cuGetProcAddress_v2(const char* name, void** address, int, unsigned long long, int* found) {
  *address = dlsym(dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD), name);
  if (found) *found = *address ? 0 : 1;
  return kOk;
}
