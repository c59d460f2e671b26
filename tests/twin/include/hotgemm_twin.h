// What libhotgemm_twin offers beyond the C API. It has C linkage so that ctypes can call it. Settings are process-wide.
#pragma once

#include <hotgemm/hotgemm.h>

extern "C" {

// The default is an H100: capability 90, 132 SMs and 227 KiB. `clusters[size]`, for sizes 0 to 8, is how many clusters
// run at once; null derives it from the SMs.
HOTGEMM_API void hotgemm_twin_set_device(int capability, int sms, int shared_bytes, const int* clusters);

// Decides the order of warps, clusters and asynchronous work in the launches that follow.
HOTGEMM_API void hotgemm_twin_set_seed(uint64_t seed);

enum hotgemm_twin_access {
  HOTGEMM_TWIN_INPUT = 0,
  HOTGEMM_TWIN_CONSTANT = 1,  // an input that may be read before the previous grid has ended
  HOTGEMM_TWIN_OUTPUT = 2,
};

// While any range is declared, a kernel that touches global memory outside all of them, or writes an input, fails.
HOTGEMM_API void hotgemm_twin_declare(const void* data, size_t bytes, hotgemm_twin_access access);

// Also puts an unknown kernel ahead of the next launch, so that all but constants must be waited for.
HOTGEMM_API void hotgemm_twin_forget_ranges();

// Whether the latest kernel let the next one start before it had itself waited for the previous one.
HOTGEMM_API int hotgemm_twin_triggered_early();
}
