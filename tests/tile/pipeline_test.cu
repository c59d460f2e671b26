// The pipelined form.
#include "examples/tile/pipelined.cuh"
#include "fixture.h"

namespace hotgemm::test {
namespace {

using testing::HasSubstr;
using testing::ThrowsMessage;

class TilePipeline : public TileLayer {
 protected:
  void SetUp() override {
    TileLayer::SetUp();
    if (!IsSkipped() && !backend::has_hopper()) GTEST_SKIP() << "needs Hopper";
  }
};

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

// After each step, takes each column's largest sum so far from that column.
__global__ void reducing(const __grid_constant__ tile::Feed<f16, 64, 128> feed, Tensor<float> z) {
  tile::Pipeline pipeline(feed, 0, 0);
  tile::Tile<float, 64, 128> sums;
  for (int k = 0; k < feed.steps(); ++k) {
    sums = pipeline.mma(sums);
    sums = tile::map([](float sum, float most) { return sum - most; }, sums, tile::column_maxima(sums));
  }
  tile::partition<64, 128>(z).store(0, 0, sums);
}

TEST_F(TilePipeline, SumsCanBeReducedBetweenSteps) {
  constexpr int kDepth = 5 * 64;
  const HostMatrix<f16> x(64, kDepth, kRows, Access::kInput), y(kDepth, 128, kRows, Access::kInput);
  HostMatrix<float> z(64, 128, kRows, Access::kOutput);
  tile::launch(reducing, 1, nullptr, {x.tensor(), y.tensor()}, z.tensor());
  std::vector<float> most(128, -INFINITY);
  for (int i = 0; i < 64 * 128; ++i) most[i % 128] = std::max(most[i % 128], dot(x, y, i / 128, i % 128, kDepth));
  z.expect([&](int i, int j) { return dot(x, y, i, j, kDepth) - most[j]; });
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
