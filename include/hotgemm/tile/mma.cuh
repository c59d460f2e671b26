// The product of two tiles in registers, on any GPU from sm_80 on. Warps pass each other the operands through slabs.
#pragma once

#include <cmath>
#include <hotgemm/tile/registers.cuh>

namespace hotgemm::tile {
namespace detail {

// A pipeline's barriers come first, and nothing else may overwrite them.
constexpr int kBarrierBytes = 1024;

// The slabs of the largest product.
constexpr int kMmaSharedBytes = kBarrierBytes + (128 + 256) * kSlabRowBytes;

// As much of K as one slab takes. x is K-major, and y is MN-major: a run of square slabs.
template <class T, int kRows, int kColumns, int kDepth>
class Step {
 public:
  static constexpr int kSide = kSlabRowBytes / sizeof(T);
  static constexpr int kLength = lesser(kDepth, kSide);

  HOTGEMM_DEVICE void stage(const Tile<T, kRows, kDepth>& x, const Tile<T, kDepth, kColumns>& y, int step) const {
    Layout<kRows, kDepth>::for_each_pair([&](int s, int fragment, int e, int row, int k) {
      if (kDepth > kSide && k / kSide != step) return;
      ptx::store_shared(x_.at(row, k % kSide * kBytes), narrow_pair<T>(&x.strips[s].fragments[fragment][e]));
    });
    Layout<kDepth, kColumns>::for_each_pair([&](int s, int fragment, int e, int k, int column) {
      if (kDepth > kSide && k / kSide != step) return;
      ptx::store_shared(y_slab(column).at(k % kSide, y_byte(column)),
                        narrow_pair<T>(&y.strips[s].fragments[fragment][e]));
    });
  }

  HOTGEMM_DEVICE void multiply(Tile<float, kRows, kColumns>& sums) const {
    if (Out::warp_column() >= kColumns) return;
#pragma unroll
    for (int s = 0; s < Out::kStrips; ++s) {
      if constexpr (std::is_same_v<T, float>) {
        multiply_by_fma(sums.strips[s], s * Out::kStripDistance + Out::lane_row());
      } else {
        multiply_by_mma(sums.strips[s], s * Out::kStripDistance + Out::warp_row());
      }
    }
  }

 private:
  using Out = Layout<kRows, kColumns>;
  using Strip = Accumulator<float, Out::kWarpColumns>;
  static constexpr int kBytes = sizeof(T);

  [[nodiscard]] HOTGEMM_DEVICE Slab<> y_slab(int column) const {
    return {x_.base + (greater(kRows, 16) + column / kSide * kSide) * kSlabRowBytes};
  }
  static HOTGEMM_DEVICE int y_byte(int column) { return column % kSide * kBytes; }

  // Tensor cores would drop half of each fp32 operand's bits.
  HOTGEMM_DEVICE void multiply_by_fma(Strip& strip, int row) const {
#pragma unroll 8
    for (int k = 0; k < kLength; ++k) {
      const float x[2] = {ptx::load_shared<float>(x_.at(row, k * kBytes)),
                          ptx::load_shared<float>(x_.at(row + 8, k * kBytes))};
      float2 y{};
      strip.for_each([&](float& sum, int fragment, int e) {
        const int column = Out::lane_column() + 8 * fragment;
        if (e == 0) y = ptx::load_shared<float2>(y_slab(column).at(k, y_byte(column)));
        sum = fmaf(x[e / 2], e % 2 == 0 ? y.x : y.y, sum);
      });
    }
  }

  HOTGEMM_DEVICE void multiply_by_mma(Strip& strip, int row) const {
    constexpr uint32_t kUpperHalf = kLength == 8 ? 0 : ~0U;  // one mma takes 16 of K, and a tile may have only 8
#pragma unroll
    for (int k = 0; k < kLength; k += 16) {
      const uint4 x = x_.fragment(row, k * kBytes);
      const uint4 a{x.x, x.y, x.z & kUpperHalf, x.w & kUpperHalf};
#pragma unroll
      for (int fragment = 0; fragment < Strip::kFragments; fragment += 2) {
        const int column = Out::warp_column() + 8 * fragment;
        const uint4 y = ptx::load_matrices<true>(y_slab(column).fragment_address(k, y_byte(column)));
        ptx::mma<T>(strip.fragments[fragment], a, {y.x, y.y & kUpperHalf});
        if constexpr (Strip::kFragments > 1) ptx::mma<T>(strip.fragments[fragment + 1], a, {y.z, y.w & kUpperHalf});
      }
    }
  }

  const Slab<> x_{ptx::shared_base() + kBarrierBytes};
};

}  // namespace detail

// x @ y + sums.
template <class X, int kRows, int kDepth, class Y, int kYRows, int kColumns, class S, int kSumRows, int kSumColumns>
[[nodiscard]] HOTGEMM_DEVICE Tile<S, kSumRows, kSumColumns> mma(const Tile<X, kRows, kDepth>& x,
                                                                const Tile<Y, kYRows, kColumns>& y,
                                                                Tile<S, kSumRows, kSumColumns> sums) {
  static_assert(std::is_same_v<X, Y>, "mma needs x and y of the same element type");
  static_assert(kDepth == kYRows, "mma needs as many columns in x as there are rows in y");
  static_assert(std::is_same_v<S, float>, "mma adds up in fp32, so the sums must be a tile of float");
  static_assert(kSumRows == kRows && kSumColumns == kColumns, "mma needs sums with x's rows and y's columns");
  using Step = detail::Step<X, kRows, kColumns, kDepth>;
  const Step step;
#pragma unroll
  for (int i = 0; i < kDepth / Step::kLength; ++i) {
    ptx::sync_block();
    step.stage(x, y, i);
    ptx::sync_block();
    step.multiply(sums);
  }
  return sums;
}

}  // namespace hotgemm::tile
