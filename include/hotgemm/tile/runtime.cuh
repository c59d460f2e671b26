// All that the tile layer asks of CUDA on the host. The CPU tests put another file in its place.
#pragma once

#include <hotgemm/tile/driver_calls.cuh>
#include <stdexcept>
#include <string>

namespace hotgemm::tile::runtime {

inline void check(cudaError_t status, const std::string& doing) {
  if (status == cudaSuccess) return;
  cudaGetLastError();
  throw std::runtime_error("CUDA failed while " + doing + ": " + cudaGetErrorString(status));
}

template <class Tag>
void require_hopper() {
  bool found = false;
  check(find_hopper_code<Tag>(found), "looking for a kernel");
  if (!found) throw std::runtime_error("a pipeline needs a Hopper GPU, and code that was compiled for sm_90a");
}

// Of 16-bit elements in rows that lie `pitch` bytes apart. Its box is one slab of `box_rows` rows.
inline CUtensorMap tensor_map(const void* data, uint64_t rows, uint64_t columns, uint64_t pitch, uint32_t box_rows) {
  const uint64_t sizes[] = {columns, rows, 1};
  const uint64_t pitches[] = {pitch, pitch};
  const uint32_t box[] = {64, box_rows, 1};
  CUtensorMap map;
  const CUresult status = encode_tensor_map(map, CU_TENSOR_MAP_DATA_TYPE_FLOAT16, data, sizes, pitches, box,
                                            CU_TENSOR_MAP_SWIZZLE_128B, CU_TENSOR_MAP_L2_PROMOTION_L2_128B);
  if (status != CUDA_SUCCESS) throw std::runtime_error("cuTensorMapEncodeTiled gave error " + std::to_string(status));
  return map;
}

template <class... Parameters>
void launch(void (*kernel)(Parameters...), int blocks, int threads, int shared_bytes, cudaStream_t stream,
            const Parameters&... arguments) {
  const void* addresses[] = {&arguments..., nullptr};
  check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, shared_bytes), "loading a kernel");
  check(cudaLaunchKernel(kernel, dim3(blocks), dim3(threads), const_cast<void**>(addresses), shared_bytes, stream),
        "launching a kernel");
}

}  // namespace hotgemm::tile::runtime
