// The simple form: partitions, and products of the tiles that they load.
#include "examples/tile/simple.cuh"
#include "fixture.h"

namespace hotgemm::test {
namespace {

// Takes x, y or both through the registers, since a tile that has a name is not copied straight to shared memory.
template <class T, class Z, int BM, int BN, int BK>
__global__ void by_any_route(Tensor<const T> x, Tensor<const T> y, Tensor<Z> z) {
  const auto xs = tile::partition<BM, BK>(x);
  const auto ys = tile::partition<BK, BN>(y);
  const auto zs = tile::partition<BM, BN>(z);
  const auto [i, j] = zs.block_index();
  auto sums = tile::cast<SumOf<T>>(zs.load(i, j));
  for (int k = 0; k < xs.columns(); ++k) {
    if (k % 2 == 0) {
      const auto a = xs.load(i, k);
      sums = tile::mma(a, ys.load(k, j), sums);
    } else {
      const auto b = ys.load(k, j);
      sums = tile::mma(xs.load(i, k), b, sums);
    }
  }
  zs.store(i, j, sums);
}

// Each size has whole tiles and a ragged one.
template <class T, class Z, int BM, int BN, int BK>
void check_kernel(void (*kernel)(Tensor<const T>, Tensor<const T>, Tensor<Z>), const Card& card) {
  constexpr int kM = BM + 3, kN = BN + 5, kK = 2 * BK + 7;
  for (const auto& [x_lines, y_lines] :
       {std::pair{kRows, kRows}, {kRows, kColumns}, {kColumns, kColumns}, {kOdd, kOdd}}) {
    SCOPED_TRACE(testing::Message() << BM << 'x' << BN << 'x' << BK << " on sm_" << card.capability << ", lines "
                                    << static_cast<int>(x_lines) << static_cast<int>(y_lines));
    backend::begin(card, BM + BN + BK);
    const bool fractions = std::is_same_v<T, float>;
    const HostMatrix<T> x(kM, kK, x_lines, Access::kInput, fractions), y(kK, kN, y_lines, Access::kInput, fractions);
    HostMatrix<Z> z(kM, kN, x_lines, Access::kOutput, fractions);
    tile::launch(kernel, tile::partition<BM, BN>(z.tensor()).count(), nullptr, x.tensor(), y.tensor(), z.tensor());
    z.expect([&](int i, int j) { return dot(x, y, i, j, kK, z(i, j)); });
  }
}

template <class T, int BM, int BN, int BK>
void check_simple(const Card& card) {
  check_kernel<T, T, BM, BN, BK>(simple_kernel<T, BM, BN, BK>, card);
}

template <class T, int BM, int BN, int BK>
void check_routes(const Card& card) {
  check_kernel<T, SumOf<T>, BM, BN, BK>(by_any_route<T, SumOf<T>, BM, BN, BK>, card);
}

TEST_F(TileLayer, Fp32IsAChainOfFusedMultiplyAdds) {
  check_simple<float, 16, 16, 8>(kAmpere);
  check_simple<float, 32, 128, 64>(kAmpere);
  check_simple<float, 256, 32, 16>(kAmpere);
  check_simple<float, 64, 256, 8>(kHopper);
  check_routes<float, 64, 32, 64>(kHopper);
}

TEST_F(TileLayer, SixteenBitProductsAreRoundedOnce) {
  check_simple<f16, 16, 16, 8>(kAmpere);
  check_simple<bf16, 8, 8, 8>(kAmpere);
  check_simple<bf16, 16, 64, 16>(kAmpere);
  check_routes<f16, 64, 32, 128>(kAmpere);
  for (const Card& card : {kAmpere, kHopper}) {
    check_simple<bf16, 128, 256, 32>(card);
    check_simple<f16, 256, 64, 64>(card);
  }
  check_simple<f16, 64, 128, 256>(kHopper);
  check_routes<bf16, 128, 64, 8>(kHopper);
}

TEST_F(TileLayer, EightBitProductsAreExact) {
  check_routes<int8_t, 8, 8, 8>(kAmpere);
  check_routes<tile::e4m3, 32, 16, 256>(kAmpere);
  for (const Card& card : {kAmpere, kHopper}) {
    check_routes<int8_t, 64, 128, 128>(card);
    check_routes<tile::e4m3, 128, 128, 32>(card);
  }
}

// Overwrites x between its load and its use.
__global__ void overwriting(Tensor<f16> x, Tensor<const f16> y, Tensor<float> z) {
  const auto before = tile::partition<16, 16>(Tensor<const f16>(x)).load(0, 0);
  tile::partition<16, 16>(x).store(0, 0, tile::Tile<f16, 16, 16>{});
  const auto sums = tile::mma(before, tile::partition<16, 16>(y).load(0, 0), tile::Tile<float, 16, 16>{});
  tile::partition<16, 16>(z).store(0, 0, sums);
}

TEST_F(TileLayer, ATileKeepsItsValueWhenItsMemoryChanges) {
  const HostMatrix<f16> x(16, 16, kRows, Access::kOutput), y(16, 16, kRows, Access::kInput);
  HostMatrix<float> z(16, 16, kRows, Access::kOutput);
  tile::launch(overwriting, 1, nullptr, x.tensor(), y.tensor(), z.tensor());
  z.expect([&](int i, int j) { return dot(x, y, i, j, 16); });
}

// z[rows] = x[rows] @ y
template <class T>
__global__ void indexed(Tensor<const T> x, Tensor<const T> y, Tensor<const int> rows, Tensor<float> z) {
  const auto xs = tile::partition<16, 32>(x, rows.data, rows.columns);
  const auto zs = tile::partition<16, 16>(z, rows.data, rows.columns);
  const auto [i, j] = zs.block_index();
  auto sums = tile::mma(xs.load(i, 0), tile::partition<32, 16>(y).load(0, j), tile::Tile<float, 16, 16>{});
  const auto named = xs.load(i, 1);
  zs.store(i, j, tile::mma(named, tile::partition<32, 16>(y).load(1, j), sums));
}

template <class T>
void check_indexed(Lines lines) {
  const std::vector<int> picked{7, 39, -1, 0, 40, 22, 3, INT32_MAX, 38, 11, 12, 13, 30, 29, INT32_MIN, 5, 17, 1, 33};
  const HostMatrix<int> rows(picked);
  const HostMatrix<T> x(40, 50, lines, Access::kInput), y(50, 20, kRows, Access::kInput);
  HostMatrix<float> z(40, 20, lines, Access::kOutput);
  tile::launch(indexed<T>, 4, nullptr, x.tensor(), y.tensor(), rows.tensor(), z.tensor());
  z.expect([&](int i, int j) { return std::ranges::count(picked, i) != 0 ? dot(x, y, i, j, 50) : z(i, j); });
}

TEST_F(TileLayer, RowsAreLoadedAndStoredByIndexAndABadIndexNamesNoRow) {
  for (const Lines lines : {kRows, kColumns, kOdd}) {
    check_indexed<float>(lines);
    check_indexed<bf16>(lines);
  }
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

}  // namespace
}  // namespace hotgemm::test
