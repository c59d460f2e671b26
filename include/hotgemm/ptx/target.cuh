// What the target architecture can do. An instruction traps on a target that lacks it, so that every kernel compiles
// for every architecture.
#pragma once

#include <hotgemm/types.h>

// What only sm_90a has, or has at full speed: wgmma, setmaxnreg and TMA's multicast.
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
#define HOTGEMM_ON_HOPPER(...) __VA_ARGS__
#define HOTGEMM_HOPPER_ONLY(...) __VA_ARGS__
#else
#define HOTGEMM_ON_HOPPER(...)
#define HOTGEMM_HOPPER_ONLY(...) __trap()
#endif

// What later cards keep: TMA, clusters and dependent launch.
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 900
#define HOTGEMM_FROM_SM90(...) __VA_ARGS__
#define HOTGEMM_NEEDS_SM90(...) __VA_ARGS__
#else
#define HOTGEMM_FROM_SM90(...)
#define HOTGEMM_NEEDS_SM90(...) __trap()
#endif

#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 1000
#define HOTGEMM_FROM_SM100(...) __VA_ARGS__
#else
#define HOTGEMM_FROM_SM100(...)
#endif
