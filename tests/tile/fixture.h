// What the tile tests share. The host compiler builds them for the twin, and nvcc for a GPU.
#pragma once

#include <gmock/gmock.h>

#include <hotgemm/tile.cuh>

#include "host_matrix.h"

namespace hotgemm::test {

using tile::Tensor;

constexpr Lines kRows = Lines::kPaddedRows, kColumns = Lines::kPaddedColumns, kOdd = Lines::kOddRows;
constexpr Card kHopper, kAmpere{.capability = 80, .sms = 108, .shared_bytes = 99 << 10};

class TileLayer : public testing::Test {
 protected:
  void SetUp() override {
    if (const auto reason = backend::unavailable()) GTEST_SKIP() << *reason;
    backend::begin(kHopper, 1);
  }
};

// In the order and with the roundings that fp32's mma promises.
template <class T>
float dot(const HostMatrix<T>& x, const HostMatrix<T>& y, int i, int j, int depth, float sum = 0) {
  for (int k = 0; k < depth; ++k) sum = std::fma(x(i, k), y(k, j), sum);
  return sum;
}

}  // namespace hotgemm::test
