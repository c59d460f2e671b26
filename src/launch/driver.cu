#include <cuda_runtime.h>

#include <cstdlib>
#include <hotgemm/tile/driver_calls.cuh>
#include <map>
#include <set>
#include <utility>

#include "launch/driver.h"
#include "plan/error.h"

namespace hotgemm::driver {
namespace {

void check(cudaError_t status, const char* doing) {
  if (status == cudaSuccess) return;
  cudaGetLastError();
  if (status == cudaErrorInsufficientDriver) {
    throw Error(HOTGEMM_UNSUPPORTED_DEVICE, "found no NVIDIA driver for CUDA 13: hotgemm needs version 580 or later");
  }
  const bool unsupported = status == cudaErrorNoDevice || status == cudaErrorNoKernelImageForDevice;
  throw Error(unsupported ? HOTGEMM_UNSUPPORTED_DEVICE : HOTGEMM_RUNTIME_ERROR,
              concat("CUDA failed while ", doing, ": ", cudaGetErrorString(status)));
}

__global__ void occupancy_probe() {}

int resident_clusters(int size, int shared_bytes) {
  cudaLaunchAttribute cluster{cudaLaunchAttributeClusterDimension};
  cluster.val.clusterDim = {static_cast<unsigned>(size), 1, 1};
  const cudaLaunchConfig_t config{dim3(size), dim3(128), static_cast<size_t>(shared_bytes), nullptr, &cluster, 1};
  int clusters = 0;
  check(cudaOccupancyMaxActiveClusters(&clusters, occupancy_probe, &config), "counting clusters");
  return clusters;
}

Device describe(int index) {
  const auto attribute = [&](cudaDeviceAttr which) {
    int value = 0;
    check(cudaDeviceGetAttribute(&value, which, index), "describing the device");
    return value;
  };
  cudaDeviceProp properties{};
  check(cudaGetDeviceProperties(&properties, index), "describing the device");
  Device device{properties.name, 10 * properties.major + properties.minor, properties.multiProcessorCount,
                static_cast<int>(properties.sharedMemPerBlockOptin)};
  device.dram_bytes_per_us = 2e-3 * attribute(cudaDevAttrMemoryClockRate) * properties.memoryBusWidth / 8;
  if (device.dram_bytes_per_us <= 0) device.dram_bytes_per_us = 1e6;  // some integrated GPUs report no clock
  if (const Device* card = find_card(device.name)) device.tuning = card->tuning;
  device.clusters[1] = device.sms;
  if (device.has(kClusters)) {
    check(cudaFuncSetAttribute(occupancy_probe, cudaFuncAttributeMaxDynamicSharedMemorySize, device.shared_bytes),
          "counting clusters");
    for (int size = 2; size <= kMaxCluster; ++size)
      device.clusters[size] = resident_clusters(size, device.shared_bytes);
  }
  return device;
}

// The calling thread's context. Only a thread that has none gets its device's primary context.
unsigned long long context_id(int device_index) {
  static const auto get_current = driver_function<PFN_cuCtxGetCurrent_v4000>("cuCtxGetCurrent");
  static const auto get_id = driver_function<PFN_cuCtxGetId_v12000>("cuCtxGetId");
  // Asking for the id of no context is an error, which compute-sanitizer would report.
  CUcontext context = nullptr;
  if (get_current == nullptr || get_current(&context) != CUDA_SUCCESS || context == nullptr)
    check(cudaSetDevice(device_index), "selecting the device");
  unsigned long long id = 0;
  if (get_id == nullptr || get_id(nullptr, &id) != CUDA_SUCCESS)
    check(cudaErrorDeviceUninitialized, "finding a context");
  return id;
}

// What a thread has learnt in one context. Being the thread's own, it needs no lock.
struct Known {
  explicit Known(int index) : device(as_the_user_allows(describe(index))), real_shared_bytes(device.shared_bytes) {
    const char* pose = std::getenv("HOTGEMM_POSE_AS");  // NOLINT(concurrency-mt-unsafe)
    if (pose == nullptr || *pose == 0) return;
    const Device* card = find_card(pose);
    require(card != nullptr, "HOTGEMM_POSE_AS must name a card that `hotgemm info` lists, but is \"", pose, '"');
    device = posing_as(device, *card);
  }

  // Under a pose, a block takes the share of an SM's memory that it would on that card, so that no more of them fit.
  [[nodiscard]] size_t bytes_to_take(int shared_bytes) const {
    constexpr size_t kReserved = 1024;  // for each block
    return (shared_bytes + kReserved) * (real_shared_bytes + kReserved) / (device.shared_bytes + kReserved) - kReserved;
  }

  Device device;
  int real_shared_bytes;
  std::set<void*> configured_kernels;
};

thread_local Known* current = nullptr;

void configure_once(void* kernel) {
  if (current->configured_kernels.count(kernel) != 0) return;
  check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, current->real_shared_bytes),
        "loading a kernel");
  current->configured_kernels.insert(kernel);
}

}  // namespace

const Device& current_device() {
  thread_local std::map<unsigned long long, Known> known;
  int index = 0;
  check(cudaGetDevice(&index), "looking for a GPU");
  const auto context = context_id(index);
  auto found = known.find(context);
  if (found == known.end()) found = known.emplace(context, Known(index)).first;
  current = &found->second;
  return current->device;
}

CUtensorMap tensor_map(const TensorLayout& layout) {
  CUtensorMap map;
  const CUresult status = encode_tensor_map(map, layout.type, layout.data, layout.sizes.data(), layout.pitches.data(),
                                            layout.box.data(), layout.swizzle, layout.promotion, layout.rank());
  if (status != CUDA_SUCCESS) throw Error(HOTGEMM_RUNTIME_ERROR, concat("cuTensorMapEncodeTiled gave error ", status));
  return map;
}

void launch(const Kernel& kernel, const void* params, const Grid& grid, void* stream) {
  configure_once(kernel.entry);
  std::array<cudaLaunchAttribute, 3> attributes{};
  attributes[0].id = cudaLaunchAttributePreferredSharedMemoryCarveout;
  attributes[0].val.sharedMemCarveout = grid.roomy_l1 ? 28 : 100;  // per cent
  cudaLaunchConfig_t config{dim3(grid.blocks),
                            dim3(grid.threads),
                            current->bytes_to_take(grid.shared_bytes),
                            static_cast<cudaStream_t>(stream),
                            attributes.data(),
                            1};
  if (grid.cluster > 1) {
    attributes[config.numAttrs].id = cudaLaunchAttributeClusterDimension;
    attributes[config.numAttrs++].val.clusterDim = {static_cast<unsigned>(grid.cluster), 1, 1};
  }
  if (grid.overlap) {
    attributes[config.numAttrs].id = cudaLaunchAttributeProgrammaticStreamSerialization;
    attributes[config.numAttrs++].val.programmaticStreamSerializationAllowed = 1;
  }
  void* arguments = const_cast<void*>(params);
  check(cudaLaunchKernelExC(&config, kernel.entry, &arguments), "launching a kernel");
}

}  // namespace hotgemm::driver
