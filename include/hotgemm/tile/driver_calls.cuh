// The questions for CUDA that the library and the tile layer share.
#pragma once

#include <cudaTypedefs.h>
#include <cuda_runtime.h>

#include <hotgemm/ptx/target.cuh>

namespace hotgemm {

// A function of the driver, or null. It is looked up, so that nothing needs to link libcuda.
template <class Function>
Function driver_function(const char* name) {
  void* entry = nullptr;
  cudaGetDriverEntryPointByVersion(name, &entry, 12000, cudaEnableDefault);
  return reinterpret_cast<Function>(entry);
}

// For a tensor of up to four dimensions, innermost first.
inline CUresult encode_tensor_map(CUtensorMap& map, CUtensorMapDataType type, const void* data, const uint64_t* sizes,
                                  const uint64_t* pitches, const uint32_t* box, CUtensorMapSwizzle swizzle,
                                  CUtensorMapL2promotion promotion, unsigned rank = 3) {
  static const auto encode = driver_function<PFN_cuTensorMapEncodeTiled_v12000>("cuTensorMapEncodeTiled");
  if (encode == nullptr) return CUDA_ERROR_NOT_FOUND;
  constexpr uint32_t kEveryElement[4] = {1, 1, 1, 1};
  return encode(&map, type, rank, const_cast<void*>(data), sizes, pitches, box, kEveryElement,
                CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle, promotion, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
}

// CUDA reports the same version for sm_90 and sm_90a, so this kernel tells them apart by its launch bounds.
template <class Tag>
__global__ void __launch_bounds__(HOTGEMM_ON_HOPPER(kWarpThreads +) kWarpThreads) target_probe() {}

// Whether the current device runs the calling file's kernels with Hopper's instructions. `Tag` is a type of that file.
template <class Tag>
cudaError_t find_hopper_code(bool& found) {
  cudaFuncAttributes attributes{};
  const cudaError_t status = cudaFuncGetAttributes(&attributes, target_probe<Tag>);
  found = attributes.maxThreadsPerBlock > kWarpThreads;
  return status;
}

}  // namespace hotgemm
