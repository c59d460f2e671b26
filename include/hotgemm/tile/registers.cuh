// A tile: a small matrix that the threads of a block hold in their registers.
#pragma once

#include <hotgemm/tile/tensor.h>

#include <hotgemm/tile/accumulator.cuh>
#include <hotgemm/tile/slab.cuh>

namespace hotgemm::tile {
namespace detail {

// Two warpgroups. So few threads may have all the registers that they can name, and need no __launch_bounds__.
constexpr int kWarps = 8;
constexpr int kThreads = kWarps * kWarpThreads;

template <class T>
constexpr bool kIsElement = std::is_same_v<T, float> || std::is_same_v<T, f16> || std::is_same_v<T, bf16>;

HOTGEMM_CONSTEXPR bool is_side(int side) { return side >= 8 && side <= 256 && (side & (side - 1)) == 0; }

// Warps take strips of 16 rows, and divide the columns only if the rows run out. That is where wgmma leaves its sums.
// In a very small tile, some of the registers belong to no element.
template <int kRows, int kColumns>
struct Layout {
  static_assert(is_side(kRows) && is_side(kColumns), "each side of a tile must be 8, 16, 32, 64, 128 or 256");
  static_assert(kRows * kColumns <= 128 * 256, "a tile of more than 128 x 256 elements does not fit in registers");

  static constexpr int kRowWarps = lesser(ceil_div(kRows, 16), kWarps);
  static constexpr int kStripDistance = 16 * kRowWarps;
  static constexpr int kStrips = ceil_div(kRows, kStripDistance);
  static constexpr int kWarpColumns = greater(kColumns * kRowWarps / kWarps, 8);
  static constexpr bool kFillsRegisters = kStrips * kWarps * 16 * kWarpColumns == kRows * kColumns;

  static HOTGEMM_DEVICE int warp_row() { return ptx::thread_index() / kWarpThreads % kRowWarps * 16; }
  static HOTGEMM_DEVICE int warp_column() {
    return kRowWarps == kWarps ? 0 : ptx::thread_index() / kWarpThreads / kRowWarps * kWarpColumns;
  }
  static HOTGEMM_DEVICE int lane_row() { return warp_row() + lane_index() / 4; }
  static HOTGEMM_DEVICE int lane_column() { return warp_column() + lane_index() % 4 * 2; }

  // Calls f(strip, octet, element, row, column) for the first of each two neighbours in a row that this thread holds.
  template <class F>
  static HOTGEMM_DEVICE void for_each_pair(F f) {
#pragma unroll
    for (int strip = 0; strip < kStrips; ++strip) {
#pragma unroll
      for (int e = 0; e < 4; e += 2) {
#pragma unroll
        for (int fragment = 0; fragment < kWarpColumns / 8; ++fragment) {
          const int row = strip * kStripDistance + lane_row() + 4 * e;
          const int column = lane_column() + 8 * fragment;
          if (kFillsRegisters || (row < kRows && column < kColumns)) f(strip, fragment, e, row, column);
        }
      }
    }
  }
};

// Two neighbours as they lie in memory.
template <class T>
HOTGEMM_DEVICE auto narrow_pair(const float* pair) {
  if constexpr (std::is_same_v<T, float>) {
    return float2{pair[0], pair[1]};
  } else {
    return ptx::round_pair<T>(pair[0], pair[1]);
  }
}

}  // namespace detail

// It starts as zeros. Whatever T is, the registers hold fp32 values, each of which a T can represent.
template <class T, int kRows, int kColumns>
struct Tile {
  static_assert(detail::kIsElement<T>, "a tile's elements must be float, f16 or bf16");
  using Layout = detail::Layout<kRows, kColumns>;

  Accumulator<float, Layout::kWarpColumns> strips[Layout::kStrips] = {};
};

// The tile of f(first's element, the others' elements...). f takes floats and gives a float.
template <class F, class T, int kRows, int kColumns, class... Others>
[[nodiscard]] HOTGEMM_DEVICE Tile<float, kRows, kColumns> map(F f, const Tile<T, kRows, kColumns>& first,
                                                              const Others&... others) {
  using Layout = detail::Layout<kRows, kColumns>;
  static_assert((std::is_same_v<typename Others::Layout, Layout> && ...), "map needs tiles of the same shape");
  Tile<float, kRows, kColumns> result;
#pragma unroll
  for (int s = 0; s < Layout::kStrips; ++s) {
    result.strips[s].for_each([&](float& value, int fragment, int e) {
      value = f(float{first.strips[s].fragments[fragment][e]}, float{others.strips[s].fragments[fragment][e]}...);
    });
  }
  return result;
}

// Rounds to nearest, ties to even.
template <class To, class T, int kRows, int kColumns>
[[nodiscard]] HOTGEMM_DEVICE Tile<To, kRows, kColumns> cast(const Tile<T, kRows, kColumns>& from) {
  Tile<To, kRows, kColumns> result;
#pragma unroll
  for (int s = 0; s < detail::Layout<kRows, kColumns>::kStrips; ++s) {
    result.strips[s].for_each([&](float& value, int fragment, int e) {
      value = from.strips[s].fragments[fragment][e];
      if constexpr (sizeof(To) == 2) value = ptx::widen<To>(static_cast<uint16_t>(ptx::round_pair<To>(value, 0)));
    });
  }
  return result;
}

}  // namespace hotgemm::tile
