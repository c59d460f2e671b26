// What the target architecture can do.
#pragma once

#include <hotgemm/types.h>

// Hopper's instructions trap on any other target, so that every kernel compiles for every architecture.
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
#define HOTGEMM_ON_HOPPER(...) __VA_ARGS__
#define HOTGEMM_HOPPER_ONLY(...) __VA_ARGS__
#else
#define HOTGEMM_ON_HOPPER(...)
#define HOTGEMM_HOPPER_ONLY(...) __trap()
#endif
