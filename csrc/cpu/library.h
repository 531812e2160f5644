// The parts of the CPU library that are compiled once, for the baseline instruction set.
#pragma once

#if defined(_WIN32)
#define SPEED_EXPORT extern "C" __declspec(dllexport)
#else
#define SPEED_EXPORT extern "C" __attribute__((visibility("default")))
#endif

namespace speed {

using Task = void (*)(const void* context, long long index);

// Calls task(context, i) for each i below count, on up to `threads` threads, of which the caller is one.
void run_tasks(long long threads, long long count, Task task, const void* context);

}  // namespace speed
