// The little of CUDA's runtime that the examples call, on host memory, so that they run unchanged on the twin.
#include <cuda_runtime_api.h>

#include <cstring>
#include <new>

constexpr std::align_val_t kAlignment{256};

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name)
cudaError_t cudaMalloc(void** memory, size_t bytes) {
  *memory = operator new(bytes, kAlignment);
  return cudaSuccess;
}

cudaError_t cudaFree(void* memory) {
  operator delete(memory, kAlignment);
  return cudaSuccess;
}

cudaError_t cudaMemcpy(void* to, const void* from, size_t bytes, cudaMemcpyKind /*kind*/) {
  std::memcpy(to, from, bytes);
  return cudaSuccess;
}

cudaError_t cudaDeviceSynchronize() { return cudaSuccess; }
const char* cudaGetErrorString(cudaError_t /*status*/) { return "no error"; }
// NOLINTEND(readability-inconsistent-declaration-parameter-name)
