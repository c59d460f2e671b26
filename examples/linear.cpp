// out = relu(x @ weight^T + bias) for a batch of fp32 products that share one weight, through the C++ wrapper.
#include <cuda_runtime_api.h>

#include <algorithm>
#include <hotgemm/hotgemm.hpp>
#include <iostream>
#include <memory>
#include <vector>

namespace {

constexpr int kBatch = 3, kM = 5, kN = 200, kK = 300;

void check_cuda(cudaError_t status) {
  if (status != cudaSuccess) throw std::runtime_error(cudaGetErrorString(status));
}

using DeviceFloats = std::unique_ptr<float, cudaError_t (*)(void*)>;

DeviceFloats allocate(size_t bytes) {
  void* memory = nullptr;
  check_cuda(cudaMalloc(&memory, bytes));
  return {static_cast<float*>(memory), cudaFree};
}

// Small integers, whose sums are exact.
struct Operand {
  Operand(size_t count, int period) : host(count), device(allocate(count * sizeof(float))) {
    for (size_t i = 0; i < count; ++i) host[i] = static_cast<float>(i % period) - static_cast<float>(period - 1) / 2;
    check_cuda(cudaMemcpy(device.get(), host.data(), count * sizeof(float), cudaMemcpyHostToDevice));
  }

  std::vector<float> host;
  DeviceFloats device;
};

void run() {
  const Operand x(kBatch * kM * kK, 7), weight(kN * kK, 11), bias(kN, 5);
  Operand out(kBatch * kM * kN, 3);

  hotgemm::Problem problem(kM, kN, kK);
  problem.batch = kBatch;
  problem.x = hotgemm::matrix(x.device.get(), kK, 1, kM * kK);
  problem.weight = hotgemm::matrix(weight.device.get(), kK);
  problem.bias = hotgemm::matrix(bias.device.get(), 0);
  problem.out = hotgemm::matrix(out.device.get(), kN, 1, kM * kN);
  problem.activation = HOTGEMM_RELU;

  std::cout << hotgemm::explain(problem) << '\n';
  const size_t bytes = hotgemm::scratch_bytes(problem);
  const DeviceFloats scratch = allocate(bytes);
  hotgemm::gemm(problem, scratch.get(), bytes, nullptr);

  check_cuda(cudaMemcpy(out.host.data(), out.device.get(), out.host.size() * sizeof(float), cudaMemcpyDeviceToHost));
  for (int token = 0; token < kBatch * kM; ++token) {
    for (int row = 0; row < kN; ++row) {
      float sum = bias.host[row];
      for (int k = 0; k < kK; ++k) sum += x.host[token * kK + k] * weight.host[row * kK + k];
      if (out.host[token * kN + row] != std::max(sum, 0.0F)) throw std::runtime_error("the result is wrong");
    }
  }
  std::cout << "the result is exact\n";
}

}  // namespace

int main() {
  try {
    run();
  } catch (const std::exception& error) {
    std::cerr << "linear: " << error.what() << '\n';
    return 1;
  }
}
