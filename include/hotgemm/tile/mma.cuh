// The product of two tiles, on any GPU from sm_80 on.
#pragma once

#include <hotgemm/tile/multiply.cuh>
#include <hotgemm/tile/shared.cuh>

namespace hotgemm::tile {
namespace detail {

// Waits until at most `pending` of this thread's groups of copies are unfinished. The instruction takes a constant.
template <int kMost>
HOTGEMM_DEVICE void wait_for_copies(int pending) {
  if constexpr (kMost > 0) {
    if (pending < kMost) return wait_for_copies<kMost - 1>(pending);
  }
  ptx::copy_wait<kMost>();
}

template <class T, int kDepth, int kRows, int kColumns>
HOTGEMM_DEVICE void multiply(Registers<SumOf<T>, kRows, kColumns>& sums, const Tile<T, kRows, kDepth>& x_tile,
                             const Tile<T, kDepth, kColumns>& y_tile) {
  constexpr int kStep = kStepDepth<T, kDepth>, kSteps = ceil_div(kDepth, kStep);
  constexpr int kXBytes = Operand<T, kRows, kDepth, false>::kBytes;
  constexpr int kStageBytes = kXBytes + Operand<T, kColumns, kDepth, true>::kBytes;
  constexpr int kStages = lesser(kSteps, kStagingBytes / kStageBytes);
  const bool by_wgmma = sizeof(T) < 4 && kSuitsWgmma<kRows, kColumns> && ptx::has_wgmma();
  const Operand<T, kRows, kDepth, false> x(x_tile);
  const Operand<T, kColumns, kDepth, true> y(y_tile);
  const auto stage_of = [](unsigned step) { return stages_base() + step % kStages * kStageBytes; };

#pragma unroll 1
  for (int step = 0, staged = 0; step < kSteps; ++step) {
    if (staged < kSteps) ptx::sync_block();
#pragma unroll 1
    for (; staged < lesser(step + kStages, kSteps); ++staged) {
      x.stage({stage_of(staged)}, staged);
      y.stage({stage_of(staged) + kXBytes}, staged);
      if constexpr (kCopiesAsync) ptx::copy_commit();
    }
    if constexpr (sizeof(T) < 4 && kDepth == kStep) {  // longer products wait less for each load, and only lose by it
      x.prefetch(y_tile.origin.index.column);
      y.prefetch(x_tile.origin.index.row);
    }
    const unsigned warp = by_wgmma ? warp_index() : 0;
    if constexpr (kCopiesAsync) wait_for_copies<kStages - 1>(staged - step - 1);
    if (by_wgmma) ptx::fence_async_proxy();
    ptx::sync_block();

    const Lines<T> xs{stage_of(step)}, ys{xs.base + kXBytes};
    const auto on_tensor_cores = [&](auto x_major, auto y_major) {
      constexpr Major kX = decltype(x_major)::value, kY = decltype(y_major)::value;
      if constexpr (sizeof(T) == 2 || (sizeof(T) == 1 && kX == Major::kK && kY == Major::kK)) {
        if constexpr (kSuitsWgmma<kRows, kColumns>) {
          if (by_wgmma) return multiply_by_wgmma<T, kStep, kX, kY>(sums, xs.base, ys.base, warp, [] {});
        }
        multiply_by_mma<kStep, kX, kY>(sums, xs, ys);
      }
    };
    if constexpr (sizeof(T) == 4) {
      multiply_by_fma<kStep>(sums, xs, ys);
    } else {
      with_majors(x.major(), y.major(), on_tensor_cores);
    }
  }
}

}  // namespace detail

// x @ y + sums. The operands are taken by value, so that one which comes straight from `load` still knows its origin.
template <class X, int kRows, int kDepth, class Y, int kYRows, int kColumns, class S, int kSumRows, int kSumColumns>
[[nodiscard]] HOTGEMM_DEVICE Tile<S, kSumRows, kSumColumns> mma(Tile<X, kRows, kDepth> x, Tile<Y, kYRows, kColumns> y,
                                                                Tile<S, kSumRows, kSumColumns> sums) {
  static_assert(std::is_same_v<X, Y>, "mma needs x and y of the same element type");
  static_assert(!std::is_same_v<X, int>, "mma cannot multiply tiles of int");
  static_assert(kDepth == kYRows, "mma needs as many columns in x as there are rows in y");
  static_assert(std::is_same_v<S, SumOf<X>>, "the sums must be a tile of float, or of int for int8_t operands");
  static_assert(kSumRows == kRows && kSumColumns == kColumns, "mma needs sums with x's rows and y's columns");
  static_assert(kRows > 1 && kColumns > 1 && kDepth > 1, "mma needs sides of at least 8");
  detail::multiply(sums.arranged(std::is_same_v<X, float>), x, y);
  return sums;
}

}  // namespace hotgemm::tile
