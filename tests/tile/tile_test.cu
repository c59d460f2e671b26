// The tile layer and the examples' kernels. The host compiler builds this file for the twin, and nvcc for a GPU.
#include <gmock/gmock.h>

#include "examples/tile/pipelined.cuh"
#include "examples/tile/simple.cuh"
#include "host_matrix.h"

namespace hotgemm::test {
namespace {

using testing::HasSubstr;
using testing::ThrowsMessage;
using tile::Tensor;

constexpr Lines kRows = Lines::kPaddedRows, kColumns = Lines::kPaddedColumns, kOdd = Lines::kOddRows;

class TileLayer : public testing::Test {
 protected:
  void SetUp() override {
    if (const auto reason = backend::unavailable()) GTEST_SKIP() << *reason;
    backend::begin({}, 1);
  }
};

class TilePipeline : public TileLayer {
 protected:
  void SetUp() override {
    TileLayer::SetUp();
    if (!IsSkipped() && !backend::has_hopper()) GTEST_SKIP() << "needs Hopper";
  }
};

// In the order and with the roundings that fp32's mma promises.
template <class T>
float dot(const HostMatrix<T>& x, const HostMatrix<T>& y, int i, int j, int depth, float sum = 0) {
  for (int k = 0; k < depth; ++k) sum = std::fma(x(i, k), y(k, j), sum);
  return sum;
}

// Each size has a whole tile and a ragged one.
template <class T, int BM, int BN, int BK>
void check_simple() {
  constexpr int kM = BM + 3, kN = BN + 5, kK = BK + 7;
  for (const Lines lines : {kRows, kColumns, kOdd}) {
    SCOPED_TRACE(testing::Message() << BM << 'x' << BN << 'x' << BK << ", lines " << static_cast<int>(lines));
    backend::begin({.capability = 80, .sms = 108, .shared_bytes = 99 << 10}, BM + BN + BK);
    const bool fractions = std::is_same_v<T, float>;
    const HostMatrix<T> x(kM, kK, lines, Access::kInput, fractions), y(kK, kN, lines, Access::kInput, fractions);
    HostMatrix<T> z(kM, kN, lines, Access::kOutput, fractions);
    simple<T, BM, BN, BK>(x.tensor(), y.tensor(), z.tensor(), nullptr);
    z.expect([&](int i, int j) { return dot(x, y, i, j, kK, z(i, j)); });
  }
}

TEST_F(TileLayer, Fp32IsAChainOfFusedMultiplyAdds) {
  check_simple<float, 16, 16, 8>();
  check_simple<float, 32, 128, 64>();
  check_simple<float, 256, 32, 16>();
}

TEST_F(TileLayer, SixteenBitProductsAreRoundedOnce) {
  check_simple<f16, 16, 16, 8>();
  check_simple<bf16, 8, 8, 8>();
  check_simple<bf16, 16, 64, 16>();
  check_simple<f16, 64, 32, 128>();
  check_simple<bf16, 128, 256, 32>();
  check_simple<f16, 256, 128, 64>();
}

__global__ void count_visits(Tensor<float> z) {
  const auto zs = tile::partition<8, 8>(z);
  const auto [i, j] = zs.block_index();
  zs.store(i, j, tile::map([](float value) { return value + 1; }, zs.load(i, j)));
}

TEST_F(TileLayer, EachTileHasOneBlockAndSpareBlocksDoNothing) {
  HostMatrix<float> z(8 * 18 + 1, 20, kRows, Access::kOutput);
  tile::launch(count_visits, tile::partition<8, 8>(z.tensor()).count() + 50, nullptr, z.tensor());
  z.expect([&](int i, int j) { return z(i, j) + 1; });
}

TEST_F(TileLayer, EmptySizesChangeNothing) {
  const HostMatrix<float> x(20, 0, kRows, Access::kInput), y(0, 20, kRows, Access::kInput);
  HostMatrix<float> z(20, 20, kRows, Access::kOutput);
  simple<float, 16, 16, 8>(x.tensor(), y.tensor(), z.tensor(), nullptr);
  simple<float, 16, 16, 8>(y.tensor(), z.tensor(), Tensor<float>{nullptr, 0, 20}, nullptr);
  z.expect([&](int i, int j) { return z(i, j); });
  EXPECT_THROW(tile::launch(count_visits, -1, nullptr, z.tensor()), std::invalid_argument);
}

// z = bf16(relu(x @ y) * 33 + the first row of x) @ y, and zeros from tiles that do not exist.
__global__ void chained(Tensor<const bf16> x, Tensor<const bf16> y, Tensor<float> z) {
  const auto xs = tile::partition<32, 32>(x);
  const auto ys = tile::partition<32, 32>(y);
  const auto row = tile::partition<32, 32>(Tensor<const bf16>{x.data, x.rows, x.columns, 0}).load(0, 0);
  const auto first = tile::mma(xs.load(0, 0), ys.load(0, 0), tile::cast<float>(xs.load(-1, 0)));
  const auto mixed = tile::map([](float a, float b) { return fmaxf(a, 0) * 33 + b; }, first, row);
  tile::partition<32, 32>(z).store(0, 0,
                                   tile::mma(tile::cast<bf16>(mixed), ys.load(0, 0), tile::cast<float>(xs.load(0, 1))));
}

TEST_F(TileLayer, AResultCanBeMappedCastAndMultipliedAgain) {
  const HostMatrix<bf16> x(30, 29, kRows, Access::kInput), y(29, 29, kRows, Access::kInput);
  HostMatrix<float> z(30, 29, kRows, Access::kOutput);
  tile::launch(chained, 1, nullptr, x.tensor(), y.tensor(), z.tensor());
  z.expect([&](int i, int j) {
    float sum = 0;
    for (int k = 0; k < 29; ++k) {
      sum += static_cast<float>(bf16(std::max(dot(x, y, i, k, 29), 0.0F) * 33 + x(0, k))) * y(k, j);
    }
    return sum;
  });
}

template <class T, int BM, int BN>
void check_pipelined(int m, int n, int k, Lines x_lines, Lines y_lines) {
  SCOPED_TRACE(testing::Message() << BM << 'x' << BN << " on " << m << 'x' << n << 'x' << k << ", lines "
                                  << static_cast<int>(x_lines) << static_cast<int>(y_lines));
  backend::begin({}, m + n + k);
  const HostMatrix<T> x(m, k, x_lines, Access::kInput), y(k, n, y_lines, Access::kInput);
  HostMatrix<T> z(m, n, kRows, Access::kOutput);
  pipelined<T, BM, BN, 64>(x.tensor(), y.tensor(), z.tensor(), nullptr);
  z.expect([&](int i, int j) { return dot(x, y, i, j, k); });
}

TEST_F(TilePipeline, TakesEveryLayout) {
  for (const Lines x : {kRows, kColumns}) {
    for (const Lines y : {kRows, kColumns}) {
      check_pipelined<f16, 128, 256>(131, 259, 330, x, y);
      check_pipelined<bf16, 64, 128>(67, 131, 601, x, y);
      check_pipelined<f16, 256, 64>(259, 67, 130, x, y);
    }
  }
}

TEST_F(TilePipeline, TakesLessThanATile) {
  for (const int k : {0, 1, 64, 129}) check_pipelined<bf16, 64, 128>(1, 3, k, kRows, kRows);
}

// Doubles the sums after each step, and ends with an mma in registers.
__global__ void stepwise(const __grid_constant__ tile::Feed<f16, 128, 64, 64, 3> feed, int steps, Tensor<const f16> x,
                         Tensor<const f16> y, Tensor<float> z) {
  tile::Tile<float, 128, 64> sums;
  {
    tile::Pipeline pipeline(feed, 0, 0);
    for (int k = 0; k < steps; ++k) sums = tile::map([](float sum) { return 2 * sum; }, pipeline.mma(sums));
  }
  sums = tile::mma(tile::partition<128, 8>(x).load(0, 0), tile::partition<8, 64>(y).load(0, 0), sums);
  tile::partition<128, 64>(z).store(0, 0, sums);
}

TEST_F(TilePipeline, TheLoopIsTheCallersAndMayEndEarlyOrLate) {
  constexpr int kDepth = 5 * 64;
  for (const int steps : {0, 2, 5, 7}) {
    backend::begin({}, steps);
    const HostMatrix<f16> x(128, kDepth, kRows, Access::kInput), y(kDepth, 64, kRows, Access::kInput);
    HostMatrix<float> z(128, 64, kRows, Access::kOutput);
    tile::launch(stepwise, 1, nullptr, {x.tensor(), y.tensor()}, steps, x.tensor(), y.tensor(), z.tensor());
    z.expect([&](int i, int j) {
      float sum = 0;
      for (int step = 0; step < steps; ++step) {
        for (int k = 64 * step; k < std::min(64 * step + 64, kDepth); ++k) sum += x(i, k) * y(k, j);
        sum *= 2;
      }
      return dot(x, y, i, j, 8, sum);
    });
  }
}

TEST_F(TilePipeline, RefusesWhatTmaCannotRead) {
  using Feed = tile::Feed<f16, 128, 256>;
  const HostMatrix<f16> good(16, 16, kRows, Access::kInput), odd(16, 16, kOdd, Access::kInput);
  const auto refused = [](const char* words) { return ThrowsMessage<std::invalid_argument>(HasSubstr(words)); };
  const Tensor<f16> shifted{good.tensor().data + 1, 16, 16};
  EXPECT_THAT([&] { return Feed(odd.tensor(), good.tensor()).steps(); }, refused("needs x in contiguous rows"));
  EXPECT_THAT([&] { return Feed(good.tensor(), shifted).steps(); }, refused("needs y in contiguous rows"));
  EXPECT_THAT([&] { return Feed(good.tensor(), {good.tensor().data, 8, 16}).steps(); }, refused("but y has 8 rows"));
}

}  // namespace
}  // namespace hotgemm::test
