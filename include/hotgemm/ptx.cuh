// The ptx layer: the only inline assembly, one instruction a function. Kernels reach threads, memory, barriers and
// tensor cores through it alone, so that the CPU tests can put a twin in its place.
#pragma once

#include <hotgemm/ptx/arithmetic.cuh>
#include <hotgemm/ptx/barrier.cuh>
#include <hotgemm/ptx/convert.cuh>
#include <hotgemm/ptx/memory.cuh>
#include <hotgemm/ptx/mma.cuh>
#include <hotgemm/ptx/thread.cuh>
#include <hotgemm/ptx/tma.cuh>
#include <hotgemm/ptx/wgmma.cuh>
