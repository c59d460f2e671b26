// Uses every public name of the tile layer of 0.1.1, on the twin's host pointers.
#include <hotgemm/tile.cuh>
#include <stdexcept>
#include <vector>

#include "../expect.h"

namespace tile = hotgemm::tile;

namespace {

static_assert(std::is_same_v<tile::f16, __half> && std::is_same_v<tile::bf16, __nv_bfloat16>);

// Every size leaves a ragged tile.
constexpr int kM = 72, kN = 24, kK = 80;

// z = max(z + x @ y, floor)
template <class T>
__global__ void simple(tile::Tensor<const T> x, tile::Tensor<const T> y, const T* floor, tile::Tensor<T> z) {
  const auto xs = tile::partition<32, 16>(x);
  const auto ys = tile::partition<16, 16>(y);
  const auto zs = tile::partition<32, 16>(z);
  const auto floors = tile::partition<32, 16>(tile::Tensor<const T>{floor, z.rows, z.columns, 0});
  const auto [i, j] = zs.block_index();
  tile::Tile<float, 32, 16> sums = tile::cast<float>(zs.load(i, j));
  for (int k = 0; k < xs.columns(); ++k) sums = tile::mma(xs.load(i, k), ys.load(k, j), sums);
  const auto larger = [](float sum, float least) { return sum > least ? sum : least; };
  zs.store(i, j, tile::cast<T>(tile::map(larger, sums, floors.load(i, j))));
}

// z = x @ y
template <class T, int BM, int BN, int... kRest>
__global__ void pipelined(const __grid_constant__ tile::Feed<T, BM, BN, kRest...> feed, tile::Tensor<float> z) {
  const auto zs = tile::partition<BM, BN>(z);
  const auto [i, j] = zs.block_index();
  tile::Pipeline pipeline(feed, i, j);
  tile::Tile<float, BM, BN> sums;
  for (int k = 0; k < feed.steps(); ++k) sums = pipeline.mma(sums);
  zs.store(i, j, sums);
}

template <class T>
std::vector<T> signs(int count, int seed) {
  std::vector<T> values(count);
  for (int i = 0; i < count; ++i) values[i] = static_cast<T>(static_cast<float>(i * i / seed % 3 - 1));
  return values;
}

template <class T>
float at(const tile::Tensor<T>& tensor, int i, int j) {
  return static_cast<float>(tensor.data[i * tensor.row_stride + j * tensor.column_stride]);
}

template <class T>
float dot(const tile::Tensor<T>& x, const tile::Tensor<T>& y, int i, int j) {
  float sum = 0;
  for (int k = 0; k < x.columns; ++k) sum += at(x, i, k) * at(y, k, j);
  return sum;
}

template <class T>
void test_simple() {
  std::vector<T> xs = signs<T>(kM * kK, 7), ys = signs<T>(kK * kN, 11), zs = signs<T>(kM * kN, 13);
  const std::vector<T> before = zs, floor = signs<T>(kN, 5);
  const tile::Tensor<T> x{xs.data(), kM, kK}, y{ys.data(), kK, kN, 1, kK}, z{zs.data(), kM, kN};
  const auto tiles = tile::partition<32, 16>(z);
  EXPECT(tiles.rows() == 3 && tiles.columns() == 2 && tiles.count() == 6);
  tile::launch(simple<T>, tiles.count(), nullptr, {xs.data(), kM, kK}, y, floor.data(), z);
  for (int i = 0; i < kM; ++i) {
    for (int j = 0; j < kN; ++j) {
      const float sum = static_cast<float>(before[i * kN + j]) + dot(x, y, i, j);
      EXPECT(at(z, i, j) == std::max(sum, static_cast<float>(floor[j])));
    }
  }
}

template <class T, int BM, int BN, int... kRest>
void test_pipelined() {
  std::vector<T> xs = signs<T>(kM * kK, 7), weight = signs<T>(kN * kK, 11);
  std::vector<float> zs(kM * kN);
  const tile::Tensor<T> x{xs.data(), kM, kK}, y = tile::Tensor<T>{weight.data(), kN, kK}.transposed();
  const tile::Tensor<float> z{zs.data(), kM, kN};
  EXPECT(tile::Feed<T, BM, BN, kRest...>(x, y).steps() == 2);
  tile::launch(pipelined<T, BM, BN, kRest...>, tile::partition<BM, BN>(z).count(), nullptr, {x, y}, z);
  for (int i = 0; i < kM; ++i)
    for (int j = 0; j < kN; ++j) EXPECT(at(z, i, j) == dot(x, y, i, j));
}

bool refuses_unequal_depths() {
  const std::vector<tile::f16> values(kM * kK);
  const tile::Tensor<const tile::f16> x{values.data(), kM, kK};
  try {
    const tile::Feed<tile::f16, 64, 128> feed(x, x);
    return false;
  } catch (const std::invalid_argument&) {
    return true;
  }
}

}  // namespace

int main() {  // NOLINT(bugprone-exception-escape): one that escapes fails the test
  test_simple<float>();
  test_simple<tile::f16>();
  test_simple<tile::bf16>();
  test_pipelined<tile::f16, 64, 128>();
  test_pipelined<tile::bf16, 128, 64, 64, 2>();
  EXPECT(refuses_unequal_depths());
}
