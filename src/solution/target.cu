#include <cuda_runtime.h>

#include <hotgemm/ptx/tcgen05.cuh>

#include "plan/error.h"
#include "solution/shipped.h"

namespace hotgemm {
namespace {

constexpr unsigned kCompiled = HOTGEMM_FROM_SM90(kTma | kClusters | kDependentLaunch |) HOTGEMM_ON_HOPPER(kWgmma |)
    HOTGEMM_WITH_TCGEN05(kTcgen05 |) 0;

// CUDA reports the same version for sm_90 and sm_90a, so this kernel tells its capabilities by its launch bounds.
__global__ void __launch_bounds__((kCompiled + 1) * kWarpThreads) capability_probe() {}

}  // namespace

unsigned compiled_capabilities() {
  cudaFuncAttributes attributes{};
  if (const cudaError_t status = cudaFuncGetAttributes(&attributes, capability_probe); status != cudaSuccess) {
    cudaGetLastError();
    throw Error(HOTGEMM_UNSUPPORTED_DEVICE, concat("this solution's kernels do not load, so TORCH_CUDA_ARCH_LIST may ",
                                                   "name another GPU: ", cudaGetErrorString(status)));
  }
  return attributes.maxThreadsPerBlock / kWarpThreads - 1;
}

}  // namespace hotgemm
