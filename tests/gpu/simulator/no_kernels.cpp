// For --no-kernels: what torch's real CUDA ops and the package's real loader call in order to launch. A launch is counted
// and dropped, so only the host's share of the work is left. build.py makes the functions that are missing here succeed.
#include <driver_types.h>

#include <cstring>

#include "simulator.h"

extern "C" {

int cudaLaunchKernel() {
  ++sim::launches;
  return cudaSuccess;
}

#define LAUNCHES(name) \
  int name() { return cudaLaunchKernel(); }

LAUNCHES(__cudaLaunchKernel)
LAUNCHES(cudaLaunchKernelExC)
LAUNCHES(cuLaunchKernel)
LAUNCHES(cublasGemmEx)
LAUNCHES(cublasGemmStridedBatchedEx)
LAUNCHES(cublasLtMatmul)
LAUNCHES(cublasSgemm_v2)
LAUNCHES(cublasSgemmStridedBatched)

int cudaFuncGetAttributes(cudaFuncAttributes* attributes) {
  *attributes = {};
  attributes->maxThreadsPerBlock = 1024;
  attributes->ptxVersion = attributes->binaryVersion = 90;
  return cudaSuccess;
}

int cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int* blocks) { return *blocks = 4, cudaSuccess; }
int cuOccupancyMaxActiveBlocksPerMultiprocessor(int* blocks) { return *blocks = 4, cudaSuccess; }
int cuDevicePrimaryCtxRetain(void** context, int device) { return *context = sim::devices().at(device), cudaSuccess; }

int cublasLtMatmulAlgoGetHeuristic(void*, void*, void*, void*, void*, void*, void*, int, void* result, int* found) {
  constexpr size_t kSizeOfResult = 96;
  memset(result, 0, kSizeOfResult);
  return *found = 1, cudaSuccess;
}

}  // extern "C"
