// All that the host asks of CUDA. The CPU tests link another implementation. Failures throw `Error`.
#pragma once

#include <cuda.h>

#include <array>
#include <cstddef>
#include <cstdint>

#include "plan/device.h"

namespace hotgemm::driver {

// The calling thread's device. Call it first: it also gives the thread a context, if it has none.
const Device& current_device();

// A tensor and the box that TMA moves, innermost dimension first. A tensor of three dimensions leaves out the fourth.
struct TensorLayout {
  CUtensorMapDataType type;
  const void* data;
  std::array<uint64_t, 4> sizes;
  std::array<uint64_t, 3> pitches;  // in bytes, of the outer dimensions
  std::array<uint32_t, 4> box;
  CUtensorMapSwizzle swizzle;
  CUtensorMapL2promotion promotion = CU_TENSOR_MAP_L2_PROMOTION_L2_128B;

  [[nodiscard]] unsigned rank() const { return sizes[3] != 0 ? 4 : 3; }
};

CUtensorMap tensor_map(const TensorLayout& layout);

struct Grid {
  int blocks;
  int threads;
  int cluster;  // consecutive blocks in a cluster
  int shared_bytes;
  bool overlap;  // may start before the previous kernel in the stream has ended
  // Kernels overlap on an SM only if they have the same shared-memory carveout, so just two carveouts are used.
  bool roomy_l1 = false;
};

// Every kernel takes one struct by value. `call` runs it as a host function, which only the CPU tests can do.
struct Kernel {
  template <class Params>
  Kernel(void (*function)(Params))  // NOLINT(misc-explicit-constructor)
      : entry(reinterpret_cast<void*>(function)), params_bytes(sizeof(Params)), call([](void* f, const void* params) {
          reinterpret_cast<void (*)(Params)>(f)(*static_cast<const Params*>(params));
        }) {}

  void* entry;
  size_t params_bytes;
  void (*call)(void* entry, const void* params);
};

void launch(const Kernel& kernel, const void* params, const Grid& grid, void* stream);

}  // namespace hotgemm::driver
