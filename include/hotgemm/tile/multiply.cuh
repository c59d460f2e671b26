// One step of a product whose operands are in shared memory: by FMAs, by mma.sync or by wgmma.
#pragma once

#include <cmath>
#include <hotgemm/tile/operand.cuh>

namespace hotgemm::tile::detail {

// Calls f with both majors as constants.
template <class F>
HOTGEMM_DEVICE void with_majors(Major x, Major y, F f) {
  constexpr std::integral_constant<Major, Major::kK> kByK;
  constexpr std::integral_constant<Major, Major::kMn> kByMn;
  if (x == Major::kK) {
    y == Major::kK ? f(kByK, kByK) : f(kByK, kByMn);
  } else {
    y == Major::kK ? f(kByMn, kByK) : f(kByMn, kByMn);
  }
}

template <int kCount>
struct alignas(kCount * sizeof(float)) Floats {
  float at[kCount];
};

// Of K, in one pass of the loop below. Any more takes the registers that a second block on the SM needs.
constexpr int kFmaDepth = 2;

// Tensor cores would drop half of each fp32 operand's bits. x is K-major, y is MN-major, and the sums are in FmaLayout.
template <int kDepth, int kRows, int kColumns>
HOTGEMM_DEVICE void multiply_by_fma(Registers<float, kRows, kColumns>& sums, Lines<float> x, Lines<float> y) {
  using Warp = Layout<kRows, kColumns>;
  using Lane = FmaLayout<Warp::kFragments>;
  if (Warp::warp_column() >= kColumns) return;
  const SharedAddress first_rows = x.at(Warp::warp_row() + Lane::lane_row(), 0);
  const SharedAddress first_columns = y.at(0, Warp::warp_column() + Lane::lane_column());
#pragma unroll 1
  for (int first = 0; first < kDepth; first += kFmaDepth) {
    const SharedAddress rows = first_rows ^ first * sizeof(float);
    const SharedAddress columns = Lines<float>::below(first_columns, first);
#pragma unroll
    for (int k = 0; k < kFmaDepth; ++k) {
      Warp::for_each_register([&](int s, int fragment, int e) {  // the compiler merges the repeated loads
        const int row = s * Warp::kStripDistance + fragment % Lane::kLaneRows;
        const int column = fragment / Lane::kLaneRows * Lane::kRunDistance;
        const auto xs = ptx::load_shared<Floats<kFmaDepth>>(rows + row * kSlabRowBytes);
        const auto ys = ptx::load_shared<Floats<4>>(columns + (column + k) * kSlabRowBytes);
        sums(s, fragment, e) = fmaf(xs.at[k], ys.at[e], sums(s, fragment, e));
      });
    }
  }
}

// Sixteen of an operand's rows or columns from `first` on, by 32 bytes of K from `k` on, as mma's A.
template <Major kMajor, class T>
HOTGEMM_DEVICE uint4 load_fragment(Lines<T> from, int first, int k) {
  const int in_matrix = lane_index() % 8, down = lane_index() / 8 % 2 * 8, across = lane_index() / 16;
  if constexpr (kMajor == Major::kK) {
    return ptx::load_matrices<false>(from.at(first + down + in_matrix, k + across * 16 / sizeof(T)));
  } else {
    return ptx::load_matrices<true>(from.at(k + across * 8 + in_matrix, first + down));
  }
}

// Not every GPU multiplies E4M3, so it becomes fp16. That shuffles K, but in the same way for both operands.
template <class T>
HOTGEMM_DEVICE void multiply_fragments(SumOf<T> (&sums)[4], uint4 a, uint2 b) {
  if constexpr (std::is_same_v<T, e4m3>) {
#pragma unroll
    for (int shift = 0; shift < 32; shift += 16) {
      const auto pair = [&](uint32_t four) { return ptx::e4m3_pair_to_f16(static_cast<uint16_t>(four >> shift)); };
      ptx::mma<f16>(sums, {pair(a.x), pair(a.y), pair(a.z), pair(a.w)}, {pair(b.x), pair(b.y)});
    }
  } else {
    ptx::mma<T>(sums, a, b);
  }
}

template <int kDepth, Major kX, Major kY, class T, int kRows, int kColumns>
HOTGEMM_DEVICE void multiply_by_mma(Registers<SumOf<T>, kRows, kColumns>& sums, Lines<T> x, Lines<T> y) {
  using Warp = Layout<kRows, kColumns>;
  if (Warp::warp_column() >= kColumns) return;
#pragma unroll
  for (int k = 0; k < kDepth; k += kMmaBytes / sizeof(T)) {
#pragma unroll
    for (int s = 0; s < Warp::kStrips; ++s) {
      auto& fragments = sums.strips[s].fragments;
      const uint4 a = load_fragment<kX>(x, s * Warp::kStripDistance + Warp::warp_row(), k);
#pragma unroll
      for (int f = 0; f < Warp::kFragments; f += 2) {
        const int column = Warp::warp_column() + 8 * f;
        const uint4 b = load_fragment<kY>(y, column / 16 * 16, k);
        if constexpr (Warp::kFragments == 1) {
          multiply_fragments<T>(fragments[0], a, column % 16 == 0 ? uint2{b.x, b.z} : uint2{b.y, b.w});
        } else {
          multiply_fragments<T>(fragments[f], a, {b.x, b.z});
          multiply_fragments<T>(fragments[f + 1], a, {b.y, b.w});
        }
      }
    }
  }
}

// Each warpgroup needs 64 rows, and columns that start where a slab does.
template <int kRows, int kColumns>
constexpr bool kSuitsWgmma = kRows >= 64 && Layout<kRows, kColumns>::kWarpColumns >= 64;

// `meanwhile` runs while the tensor cores work.
template <class T, int kDepth, Major kX, Major kY, int kRows, int kColumns, class Meanwhile>
HOTGEMM_DEVICE void multiply_by_wgmma(Registers<SumOf<T>, kRows, kColumns>& sums, SharedAddress x, SharedAddress y,
                                      unsigned warp, Meanwhile meanwhile) {
  using Warp = Layout<kRows, kColumns>;
  constexpr int kMmas = kDepth * sizeof(T) / kMmaBytes;
  const SharedAddress rows = x + warp % Warp::kRowWarps / 4 * 64 * kSlabRowBytes;
  const SharedAddress columns = y + warp / Warp::kRowWarps * Warp::kWarpColumns * kSlabRowBytes;
  const auto rows_of = [&](int strip) { return Descriptor<kX>(rows + strip * Warp::kStripDistance * kSlabRowBytes); };
  const auto pin = [&] {
    Warp::for_each_register([&](int s, int fragment, int e) { ptx::pin(sums(s, fragment, e)); });
  };

  if constexpr (std::is_same_v<T, e4m3>) {
    // These wgmmas keep only some 14 bits, so each step is added up apart, in few registers, and then promoted.
    meanwhile();
#pragma unroll
    for (int part = 0; part < Warp::kStrips * Warp::kFragments; part += 8) {
      const int strip = part / Warp::kFragments, first = part % Warp::kFragments;
      const Descriptor<kY> slab(columns + 8 * first * kSlabRowBytes);
      Accumulator<float, 64> step{};
      step.pin();
      ptx::wgmma_fence();
#pragma unroll
      for (int i = 0; i < kMmas; ++i) ptx::wgmma<hotgemm::e4m3>(step.fragments, rows_of(strip)[i], slab[i], i > 0);
      ptx::wgmma_commit();
      ptx::wgmma_wait<0>();
      step.pin();
      step.for_each([&](float value, int fragment, int e) { sums(strip, first + fragment, e) += value; });
    }
  } else {
    pin();
    ptx::wgmma_fence();
#pragma unroll
    for (int s = 0; s < Warp::kStrips; ++s) {
#pragma unroll
      for (int i = 0; i < kMmas; ++i) {
        ptx::wgmma<T, kX == Major::kMn, kY == Major::kMn>(sums.strips[s].fragments, rows_of(s)[i],
                                                          Descriptor<kY>(columns)[i], true);
      }
    }
    ptx::wgmma_commit();
    meanwhile();
    ptx::wgmma_wait<0>();
    pin();
  }
}

}  // namespace hotgemm::tile::detail
