#include <cuda_runtime_api.h>

#include <cstdlib>
#include <limits>
#include <stdexcept>

#include "backend.h"

namespace hotgemm::test::backend {
namespace {

void check(cudaError_t status) {
  if (status != cudaSuccess) throw std::runtime_error(cudaGetErrorString(status));
}

}  // namespace

std::optional<std::string> unavailable() {
  int count = 0;
  const cudaError_t status = cudaGetDeviceCount(&count);
  if (status == cudaSuccess && count > 0) return std::nullopt;
  return std::string("no usable GPU: ") + cudaGetErrorString(status);
}

bool has_hopper() {
  int major = 0;
  check(cudaDeviceGetAttribute(&major, cudaDevAttrComputeCapabilityMajor, 0));
  return major == 9 && std::getenv("HOTGEMM_POSE_AS") == nullptr;  // NOLINT(concurrency-mt-unsafe)
}

bool is_twin() { return false; }

void begin(const Card& /*card*/, uint64_t /*seed*/) {
  // Giving memory back to the driver after every run would take most of the tests' time.
  cudaMemPool_t pool = nullptr;
  uint64_t keep = std::numeric_limits<uint64_t>::max();
  check(cudaDeviceGetDefaultMemPool(&pool, 0));
  check(cudaMemPoolSetAttribute(pool, cudaMemPoolAttrReleaseThreshold, &keep));
}

std::byte* allocate(size_t bytes) {
  void* memory = nullptr;
  check(cudaMallocAsync(&memory, bytes, nullptr));
  return static_cast<std::byte*>(memory);
}

void release(std::byte* memory) { cudaFreeAsync(memory, nullptr); }

void upload(std::byte* to, std::span<const std::byte> from) {
  check(cudaMemcpy(to, from.data(), from.size(), cudaMemcpyHostToDevice));
  check(cudaDeviceSynchronize());
}

std::vector<std::byte> download(const std::byte* from, size_t bytes) {
  std::vector<std::byte> copy(bytes);
  check(cudaMemcpy(copy.data(), from, bytes, cudaMemcpyDeviceToHost));
  return copy;
}

void declare(const void* /*data*/, size_t /*bytes*/, Access /*access*/) {}

std::optional<bool> triggered_early() { return std::nullopt; }

std::optional<std::string> finish() {
  const cudaError_t status = cudaDeviceSynchronize();
  if (status == cudaSuccess) return std::nullopt;
  return cudaGetErrorString(status);
}

}  // namespace hotgemm::test::backend
