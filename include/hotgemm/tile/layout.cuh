// Which thread holds which of a tile's elements.
#pragma once

#include <hotgemm/tile/accumulator.cuh>
#include <hotgemm/tile/element.cuh>
#include <hotgemm/tile/slab.cuh>

namespace hotgemm::tile::detail {

// Two warpgroups. So few threads may have all the registers that they can name, and need no __launch_bounds__.
constexpr int kWarps = 8;
constexpr int kThreads = kWarps * kWarpThreads;

HOTGEMM_CONSTEXPR bool is_side(int side) { return side == 1 || (side >= 8 && side <= 256 && (side & (side - 1)) == 0); }

// Warps take strips of 16 rows, and divide the columns only if the rows run out. That is where wgmma leaves its sums.
// In a very small tile, some of the registers belong to no element. Along a side of 1 they all repeat the one there is.
template <int kRows, int kColumns>
struct Layout {
  static_assert(is_side(kRows) && is_side(kColumns), "each side of a tile must be 1, 8, 16, 32, 64, 128 or 256");
  static_assert(kRows * kColumns <= 128 * 256, "a tile of more than 128 x 256 elements does not fit in registers");

  static constexpr int kRowWarps = kRows == 1 ? kWarps : lesser(ceil_div(kRows, 16), kWarps);
  static constexpr int kStripDistance = 16 * kRowWarps;
  static constexpr int kStrips = ceil_div(kRows, kStripDistance);
  static constexpr int kWarpColumns = greater(kColumns * kRowWarps / kWarps, 8);
  static constexpr int kFragments = kWarpColumns / 8;
  static constexpr bool kFillsRegisters = kStrips * kWarps * 16 * kWarpColumns == kRows * kColumns;

  static HOTGEMM_DEVICE int warp_row() { return ptx::thread_index() / kWarpThreads % kRowWarps * 16; }
  static HOTGEMM_DEVICE int warp_column() {
    return kRowWarps == kWarps ? 0 : ptx::thread_index() / kWarpThreads / kRowWarps * kWarpColumns;
  }
  static HOTGEMM_DEVICE int row(int strip, int e) {
    return strip * kStripDistance + warp_row() + lane_index() / 4 + e / 2 * 8;
  }
  static HOTGEMM_DEVICE int column(int fragment, int e) {
    return warp_column() + lane_index() % 4 * 2 + 8 * fragment + e % 2;
  }

  // Calls f(strip, fragment, element) for every kEvery-th register.
  template <int kEvery = 1, class F>
  static HOTGEMM_DEVICE void for_each_register(F f) {
#pragma unroll
    for (int strip = 0; strip < kStrips; ++strip) {
#pragma unroll
      for (int half = 0; half < 4; half += 2) {
#pragma unroll
        for (int i = 0; i < 2 * kFragments; i += kEvery) f(strip, i / 2, half + i % 2);
      }
    }
  }

  // Calls f(strip, fragment, element, row, column) for the first of each two neighbours in a row that this thread
  // holds.
  template <class F>
  static HOTGEMM_DEVICE void for_each_pair(F f) {
    for_each_register<2>([&](int strip, int fragment, int e) {
      const int i = row(strip, e), j = column(fragment, e);
      if (kFillsRegisters || (i < kRows && j < kColumns)) f(strip, fragment, e, i, j);
    });
  }
};

// One thread's share of a tile.
template <class V, int kRows, int kColumns>
struct Registers {
  using Layout = detail::Layout<kRows, kColumns>;

  HOTGEMM_DEVICE V& operator()(int strip, int fragment, int e) { return strips[strip].fragments[fragment][e]; }
  HOTGEMM_DEVICE const V& operator()(int strip, int fragment, int e) const {
    return strips[strip].fragments[fragment][e];
  }

  Accumulator<V, Layout::kWarpColumns> strips[Layout::kStrips] = {};
};

// The layout for fused multiply-adds. With two long rows in each lane, they would wait for shared memory, so here a
// lane has up to eight rows of its warp's strip. Each fragment is four neighbours in a row.
template <int kFragments>
struct FmaLayout {
  static constexpr int kLaneRows = lesser(kFragments, 8);
  static constexpr int kRunDistance = 8 * kLaneRows;

  // Fragment f lies f % kLaneRows rows below this place, and f / kLaneRows runs to its right.
  static HOTGEMM_DEVICE int lane_row() { return lane_index() % 2 * 8 + lane_index() / 4 / kLaneRows * kLaneRows; }
  static HOTGEMM_DEVICE int lane_column() { return lane_index() / 2 % (2 * kLaneRows) * 4; }

  // From either layout to the other: bits of the lane's index change places with bits of the register's.
  template <class V>
  static HOTGEMM_DEVICE void exchange(V (&fragments)[kFragments][4]) {
#pragma unroll
    for (int f = 0; f < kFragments; ++f) {
      trade(fragments[f][0], fragments[f][2], 1);
      trade(fragments[f][1], fragments[f][3], 1);
    }
#pragma unroll
    for (int bit = 0; bit < 3; ++bit) {
#pragma unroll
      for (int i = 0; i < 4 * kFragments; ++i) {
        const int f = i / 4, other = f ^ 1 << bit;
        if (f < other && other < kFragments) trade(fragments[f][i % 4], fragments[other][i % 4], 4 << bit);
      }
    }
  }

 private:
  template <class V>
  static HOTGEMM_DEVICE void trade(V& low, V& high, int lane_bit) {
    const bool upper = (lane_index() & lane_bit) != 0;
    const V received = shuffle_xor(upper ? V{low} : V{high}, lane_bit);
    low = upper ? received : V{low};
    high = upper ? V{high} : received;
  }
};

}  // namespace hotgemm::tile::detail
