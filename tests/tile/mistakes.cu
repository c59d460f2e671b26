// Kernels that must not compile. CMakeLists.txt builds each line, and expects the words in its comment as the first
// error.
#include <hotgemm/tile.cuh>

using namespace hotgemm::tile;  // NOLINT(google-build-using-namespace)

template <int kRows, int kColumns, class T = float>
using Of = Tile<T, kRows, kColumns>;

// clang-format off
__global__ void mistake([[maybe_unused]] Tensor<float> z) {
#if MISTAKE == 1  // each side of a tile must be 1, 8, 16, 32, 64, 128 or 256
  Of<24, 16> tile;
#elif MISTAKE == 2  // does not fit in registers
  Of<256, 256> tile;
#elif MISTAKE == 3  // elements must be float, f16, bf16, e4m3, int8_t or int
  Of<16, 16, double> tile;
#elif MISTAKE == 4  // as many columns in x as there are rows in y
  auto sums = mma(Of<16, 8>{}, Of<16, 16>{}, Of<16, 16>{});
#elif MISTAKE == 5  // sums with x's rows and y's columns
  auto sums = mma(Of<16, 8>{}, Of<8, 32>{}, Of<16, 16>{});
#elif MISTAKE == 6  // x and y of the same element type
  auto sums = mma(Of<16, 8, f16>{}, Of<8, 16, bf16>{}, Of<16, 16>{});
#elif MISTAKE == 7  // the sums must be a tile of float
  auto sums = mma(Of<16, 8, f16>{}, Of<8, 16, f16>{}, Of<16, 16, f16>{});
#elif MISTAKE == 8  // map needs tiles of the same shape
  auto sum = map([](float a, float b) { return a + b; }, Of<16, 32>{}, Of<32, 16>{});
#elif MISTAKE == 9  // a tile of the partition's shape
  partition<16, 16>(z).store(0, 0, Of<16, 32>{});
#elif MISTAKE == 10  // cannot write to a tensor of const elements
  partition<16, 16>(Tensor<const float>(z)).store(0, 0, Of<16, 16>{});
#elif MISTAKE == 11  // elements must be f16 or bf16
  auto bytes = sizeof(Feed<float, 128, 128>);
#elif MISTAKE == 12  // BK must be 64
  auto bytes = sizeof(Feed<f16, 128, 128, 32>);
#elif MISTAKE == 13  // at least 64 x 128 or 128 x 64
  auto bytes = sizeof(Feed<f16, 64, 64>);
#elif MISTAKE == 14  // at least two stages
  auto bytes = sizeof(Feed<f16, 128, 128, 64, 1>);
#elif MISTAKE == 15  // do not fit in shared memory
  auto bytes = sizeof(Feed<f16, 128, 256, 64, 5>);
#elif MISTAKE == 16  // or of int for int8_t operands
  auto sums = mma(Of<16, 32, int8_t>{}, Of<32, 16, int8_t>{}, Of<16, 16>{});
#elif MISTAKE == 17  // mma needs sides of at least 8
  auto sums = mma(Of<1, 16>{}, Of<16, 16>{}, Of<1, 16>{});
#elif MISTAKE == 18  // nothing to reduce
  auto sums = row_sums(Of<16, 1>{});
#endif
}
