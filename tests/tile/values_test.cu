// What can be done to a tile's values: reductions, broadcasting and casts.
#include "fixture.h"

namespace hotgemm::test {
namespace {

// z = x - 2 * row sum + 3 * row maximum + 5 * column sum - 7 * column maximum + the sum of all, in one tile.
template <class T, int kHeight, int kWidth>
__global__ void reduce(Tensor<const T> x, Tensor<float> z, Tensor<float> of_rows, Tensor<float> of_columns) {
  const auto a = tile::partition<kHeight, kWidth>(x).load(0, 0);
  const auto row_sums = tile::row_sums(a);
  const auto column_sums = tile::column_sums(a);
  const auto mix = [](float v, float p, float q, float r, float s, float all) {
    return v - 2 * p + 3 * q + 5 * r - 7 * s + all;
  };
  const auto mixed = tile::map(mix, a, row_sums, tile::row_maxima(a), column_sums, tile::column_maxima(a),
                               tile::column_sums(row_sums));
  tile::partition<kHeight, kWidth>(z).store(0, 0, mixed);
  tile::partition<kHeight, 1>(of_rows).store(0, 0, row_sums);
  tile::partition<1, kWidth>(of_columns).store(0, 0, column_sums);
}

template <class T, int kHeight, int kWidth>
void check_reductions() {
  SCOPED_TRACE(testing::Message() << kHeight << 'x' << kWidth);
  // All are negative, so that a maximum notices a register that belongs to no element.
  std::vector<T> values(kHeight * kWidth);
  std::mt19937 random(kHeight + kWidth);
  for (T& value : values) value = static_cast<T>(-1.0F - static_cast<float>(random() % 250));
  const HostMatrix<T> x(values);
  HostMatrix<float> z(kHeight, kWidth, kRows, Access::kOutput);
  HostMatrix<float> of_rows(kHeight, 1, kOdd, Access::kOutput), of_columns(1, kWidth, kOdd, Access::kOutput);
  tile::launch(reduce<T, kHeight, kWidth>, 1, nullptr, {x.tensor().data, kHeight, kWidth}, z.tensor(), of_rows.tensor(),
               of_columns.tensor());

  struct Line {
    float sum = 0, most = -INFINITY;
  };
  std::vector<Line> rows(kHeight), columns(kWidth);
  Line all;
  for (int i = 0; i < kHeight * kWidth; ++i) {
    for (Line* line : {&rows[i / kWidth], &columns[i % kWidth], &all}) {
      *line = {line->sum + x(0, i), std::max(line->most, x(0, i))};
    }
  }
  z.expect([&](int i, int j) {
    return x(0, i * kWidth + j) - 2 * rows[i].sum + 3 * rows[i].most + 5 * columns[j].sum - 7 * columns[j].most +
           all.sum;
  });
  of_rows.expect([&](int i, int /*j*/) { return rows[i].sum; });
  of_columns.expect([&](int /*i*/, int j) { return columns[j].sum; });
}

TEST_F(TileLayer, RowsAndColumnsAreReducedAndBroadcastBack) {
  check_reductions<float, 8, 8>();
  check_reductions<int, 16, 32>();
  check_reductions<f16, 32, 256>();
  check_reductions<float, 64, 128>();
  check_reductions<float, 256, 16>();
}

__global__ void number(Tensor<int> z) {
  const auto zs = tile::partition<32, 64>(z);
  const auto [i, j] = zs.block_index();
  zs.store(i, j,
           tile::map([](int row, int column) { return 1000 * row + column; }, zs.row_numbers(i), zs.column_numbers(j)));
}

TEST_F(TileLayer, RowsAndColumnsHaveNumbers) {
  HostMatrix<int> z(40, 70, kRows, Access::kOutput);
  tile::launch(number, 4, nullptr, z.tensor());
  z.expect([](int i, int j) { return 1000 * i + j; });
}

template <class To>
__global__ void cast_row(Tensor<const float> x, Tensor<float> z) {
  tile::partition<1, 8>(z).store(0, 0, tile::cast<To>(tile::partition<1, 8>(x).load(0, 0)));
}

template <class To>
void check_cast(const std::vector<float>& expected) {
  const HostMatrix<float> x({2.5F, -3.5F, 19, 1e10F, -1e10F, 0.001F, NAN});
  HostMatrix<float> z(1, 7, kRows, Access::kOutput);
  tile::launch(cast_row<To>, 1, nullptr, x.tensor(), z.tensor());
  z.expect([&](int /*i*/, int j) { return expected[j]; });
}

TEST_F(TileLayer, CastsRoundToEvenAndSaturate) {
  check_cast<int8_t>({2, -4, 19, 127, -128, 0, 0});
  check_cast<int>({2, -4, 19, 0x1p31F, -0x1p31F, 0, 0});
  check_cast<tile::e4m3>({2.5F, -3.5F, 20, 448, -448, 0x1p-9F, NAN});
}

template <class T>
__global__ void negate(Tensor<T> z) {
  const auto zs = tile::partition<16, 32>(z);
  const auto [i, j] = zs.block_index();
  zs.store(i, j, tile::map([](float value) { return -value; }, zs.load(i, j)));
}

template <class T>
void check_negate() {
  HostMatrix<T> z(19, 37, kRows, Access::kOutput);
  tile::launch(negate<T>, 4, nullptr, z.tensor());
  z.expect([&](int i, int j) { return -z(i, j); });
}

TEST_F(TileLayer, EightBitTilesAreLoadedAndStored) {
  check_negate<int8_t>();
  check_negate<tile::e4m3>();
}

}  // namespace
}  // namespace hotgemm::test
