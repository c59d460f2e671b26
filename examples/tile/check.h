// What the examples' programs share: random matrices, a reference in fp64, and a stopwatch.
#pragma once

#include <cuda_runtime_api.h>
#include <hotgemm/tile/tensor.h>

#include <algorithm>
#include <chrono>
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <memory>
#include <random>
#include <stdexcept>
#include <string>
#include <vector>

inline void check(cudaError_t status) {
  if (status != cudaSuccess) throw std::runtime_error(cudaGetErrorString(status));
}

// Uniform values between `low` and `high`, on the device and on the host.
template <class T>
class RandomMatrix {
 public:
  RandomMatrix(int rows, int columns, unsigned seed, double low = -1, double high = 1)
      : rows_(rows), columns_(columns), host_(size_t{1} * rows * columns) {
    std::mt19937_64 random(seed);
    const double unit = (high - low) * 0x1p-32;
    for (T& value : host_) value = static_cast<T>(static_cast<float>(low + static_cast<uint32_t>(random()) * unit));
    void* memory = nullptr;
    check(cudaMalloc(&memory, host_.size() * sizeof(T)));
    device_.reset(static_cast<T*>(memory));
    check(cudaMemcpy(memory, host_.data(), host_.size() * sizeof(T), cudaMemcpyHostToDevice));
  }

  [[nodiscard]] hotgemm::tile::Tensor<T> tensor() const { return {device_.get(), rows_, columns_}; }

  [[nodiscard]] double initial(int64_t i, int64_t j) const { return static_cast<float>(host_[i * columns_ + j]); }

  [[nodiscard]] double current(int64_t i, int64_t j) const {
    T value;
    check(cudaMemcpy(&value, device_.get() + i * columns_ + j, sizeof(T), cudaMemcpyDeviceToHost));
    return static_cast<float>(value);
  }

 private:
  int rows_, columns_;
  std::vector<T> host_;
  std::unique_ptr<T, cudaError_t (*)(void*)> device_{nullptr, cudaFree};
};

// Compares the last element of z and 4095 random ones with expected(i, j). `tolerance` is relative to the largest.
template <class T, class Expected>
void check_samples(const RandomMatrix<T>& z, double tolerance, Expected expected) {
  const auto [data, rows, columns, row_stride, column_stride] = z.tensor();
  std::mt19937 random(0);
  double error = 0, largest = 0;
  for (int sample = 0; sample < 4096; ++sample) {
    const int i = sample == 0 ? rows - 1 : static_cast<int>(random() % rows);
    const int j = sample == 0 ? columns - 1 : static_cast<int>(random() % columns);
    const double exact = expected(i, j);
    const double difference = std::abs(z.current(i, j) - exact);
    error = std::isnan(difference) ? INFINITY : std::max(error, difference);
    largest = std::max(largest, std::abs(exact));
  }
  std::printf("largest error against fp64: %.2g of the largest element (allowed: %.2g)\n", error / largest, tolerance);
  if (error > tolerance * largest) throw std::runtime_error("the result is wrong");
}

struct Sizes {
  int m, n, k;
};

template <class Launch>
void print_speed(const Sizes& sizes, int launches, Launch launch) {
  check(cudaDeviceSynchronize());
  const auto start = std::chrono::steady_clock::now();
  for (int i = 0; i < launches; ++i) launch();
  check(cudaDeviceSynchronize());
  const double us =
      std::chrono::duration<double, std::micro>(std::chrono::steady_clock::now() - start).count() / launches;
  std::printf("%d x %d x %d: %.1f us, %.1f TFLOP/s\n", sizes.m, sizes.n, sizes.k, us,
              2e-6 * sizes.m * sizes.n * sizes.k / us);
}

// Calls example(sizes) with the command line's M N K, if it has them, and gives the exit status.
inline int run(int argc, char** argv, Sizes sizes, void (*example)(const Sizes&)) {
  const auto size = [](const char* text) {
    char* end = nullptr;
    const long value = std::strtol(text, &end, 10);
    if (*end != '\0' || value < 1 || value > INT32_MAX) throw std::invalid_argument(std::string(text) + " is no size");
    return static_cast<int>(value);
  };
  try {
    if (argc != 1 && argc != 4) throw std::invalid_argument("give the sizes M N K, or nothing");
    example(argc == 1 ? sizes : Sizes{size(argv[1]), size(argv[2]), size(argv[3])});
    return EXIT_SUCCESS;
  } catch (const std::exception& error) {
    std::fprintf(stderr, "%s: %s\n", argv[0], error.what());
    return EXIT_FAILURE;
  }
}
