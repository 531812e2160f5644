// NVIDIA's driver_types.h includes this header, which comes with nvcc and not with the runtime that torch installs.
#pragma once

#define __host__
#define __device__
#define __device_builtin__
#define __align__(bytes) __attribute__((aligned(bytes)))
#define __builtin_align__(bytes) __align__(bytes)
#define CUDARTAPI
