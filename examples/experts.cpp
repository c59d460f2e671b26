// A mixture of experts with its residual, through the C++ wrapper: the router's product, the routing, and the experts.
#include <cuda_bf16.h>
#include <cuda_runtime_api.h>

#include <algorithm>
#include <cmath>
#include <hotgemm/hotgemm.hpp>
#include <iostream>
#include <memory>
#include <random>
#include <vector>

namespace {

constexpr int64_t kTokens = 5, kTopK = 2, kExperts = 8, kHidden = 128, kIntermediate = 96;

using Bf16 = __nv_bfloat16;

void check_cuda(cudaError_t status) {
  if (status != cudaSuccess) throw std::runtime_error(cudaGetErrorString(status));
}

// Contiguous matrices on the device, with a copy on the host.
template <class T>
class Array {
 public:
  Array(int64_t rows, int64_t columns, int64_t count = 1)
      : rows_(rows), columns_(columns), host_(count * rows * columns) {
    void* memory = nullptr;
    check_cuda(cudaMalloc(&memory, bytes()));
    device_.reset(static_cast<T*>(memory));
  }

  void randomize(std::mt19937& generator, float deviation) {
    std::normal_distribution<float> normal(0, deviation);
    std::generate(host_.begin(), host_.end(), [&] { return T(normal(generator)); });
    check_cuda(cudaMemcpy(data(), host_.data(), bytes(), cudaMemcpyHostToDevice));
  }

  void download() { check_cuda(cudaMemcpy(host_.data(), data(), bytes(), cudaMemcpyDeviceToHost)); }

  [[nodiscard]] T* data() const { return device_.get(); }
  [[nodiscard]] size_t bytes() const { return host_.size() * sizeof(T); }
  [[nodiscard]] hotgemm_matrix matrix() const { return hotgemm::matrix(data(), columns_, 1, rows_ * columns_); }
  [[nodiscard]] const T* row(int64_t index, int64_t matrix = 0) const {
    return &host_[(matrix * rows_ + index) * columns_];
  }

 private:
  int64_t rows_, columns_;
  std::vector<T> host_;
  std::unique_ptr<T, cudaError_t (*)(void*)> device_{nullptr, cudaFree};
};

struct Block {
  Array<Bf16> x{kTokens, kHidden}, out{kTokens, kHidden}, router{kExperts, kHidden};
  Array<Bf16> gate_up{2 * kIntermediate, kHidden, kExperts}, down{kHidden, kIntermediate, kExperts};
  Array<float> logits{kTokens, kExperts}, weights{kTokens, kTopK};
  Array<int32_t> ids{kTokens, kTopK};
};

void compute(const Block& block) {
  hotgemm::Problem router(kTokens, kExperts, kHidden);
  router.x = block.x.matrix();
  router.weight = block.router.matrix();
  router.out = block.logits.matrix();

  hotgemm::RouteProblem routing(kTokens, kTopK, kExperts);
  routing.logits = block.logits.matrix();
  routing.ids = block.ids.matrix();
  routing.weights = block.weights.matrix();

  hotgemm::ExpertsProblem layer(kTokens, kTopK, kExperts, kHidden, kIntermediate);
  layer.x = layer.residual = block.x.matrix();
  layer.ids = routing.ids;
  layer.weights = routing.weights;
  layer.gate_up = block.gate_up.matrix();
  layer.down = block.down.matrix();
  layer.out = block.out.matrix();
  std::cout << hotgemm::explain(layer) << '\n';

  // Calls on one stream may share their scratch. None of these three waits for the GPU.
  const size_t bytes = std::max(hotgemm::scratch_bytes(router), hotgemm::scratch_bytes(layer));
  const Array<uint8_t> scratch(1, static_cast<int64_t>(bytes));
  hotgemm::gemm(router, scratch.data(), bytes, nullptr);
  hotgemm::route(routing, nullptr);
  hotgemm::experts(layer, scratch.data(), bytes, nullptr);
  check_cuda(cudaDeviceSynchronize());
}

template <class T>
float dot(const T* a, const Bf16* b, int64_t count) {
  float sum = 0;
  for (int64_t i = 0; i < count; ++i) sum += static_cast<float>(a[i]) * static_cast<float>(b[i]);
  return sum;
}

std::vector<float> on_the_host(const Block& block, int64_t token) {
  const Bf16* x = block.x.row(token);
  std::vector<float> out(x, x + kHidden), hidden(kIntermediate);
  for (int64_t slot = 0; slot < kTopK; ++slot) {
    const int32_t expert = block.ids.row(token)[slot];
    for (int64_t i = 0; i < kIntermediate; ++i) {
      const float gate = dot(x, block.gate_up.row(i, expert), kHidden);
      const float up = dot(x, block.gate_up.row(kIntermediate + i, expert), kHidden);
      hidden[i] = gate / (1 + std::exp(-gate)) * up;
    }
    for (int64_t i = 0; i < kHidden; ++i) {
      out[i] += block.weights.row(token)[slot] * dot(hidden.data(), block.down.row(i, expert), kIntermediate);
    }
  }
  return out;
}

void run() {
  Block block;
  std::mt19937 generator;
  block.x.randomize(generator, 1);
  for (Array<Bf16>* weight : {&block.router, &block.gate_up, &block.down}) weight->randomize(generator, 0.1F);

  compute(block);

  block.ids.download();
  block.weights.download();
  block.out.download();
  for (int64_t token = 0; token < kTokens; ++token) {
    const std::vector<float> expected = on_the_host(block, token);
    const auto is_close = [](float exact, Bf16 found) { return std::abs(static_cast<float>(found) - exact) < 0.03F; };
    if (!std::equal(expected.begin(), expected.end(), block.out.row(token), is_close)) {
      throw std::runtime_error("the result is wrong");
    }
  }
  std::cout << "the result is right\n";
}

}  // namespace

int main() {
  try {
    run();
  } catch (const std::exception& error) {
    std::cerr << "experts: " << error.what() << '\n';
    return 1;
  }
}
