// A tile: a small matrix that the threads of a block hold in their registers.
#pragma once

#include <algorithm>
#include <hotgemm/tile/layout.cuh>
#include <hotgemm/tile/origin.cuh>

namespace hotgemm::tile {

// It starts as zeros. Its members are for the tile layer alone.
template <class T, int kRows, int kColumns>
struct Tile {
  static_assert(detail::kIsElement<T>, "a tile's elements must be float, f16, bf16, e4m3, int8_t or int");
  using Layout = detail::Layout<kRows, kColumns>;
  using Registers = detail::Registers<detail::Value<T>, kRows, kColumns>;

  // fp32's mma leaves its sums in the layout that suits it, so that a loop of them exchanges layouts only at its ends.
  HOTGEMM_DEVICE Registers& arranged(bool for_fma) {
    if (std::is_same_v<T, float> && in_fma_layout != for_fma) {
#pragma unroll
      for (auto& strip : registers.strips) detail::FmaLayout<Layout::kFragments>::exchange(strip.fragments);
    }
    in_fma_layout = for_fma;
    return registers;
  }

  // In the usual layout.
  [[nodiscard]] HOTGEMM_DEVICE Registers values() const { return Tile(*this).arranged(false); }

  Registers registers{};
  detail::Origin<T> origin{};
  bool in_fma_layout = false;
};

namespace detail {

// The register of `from` that has the value for this one of a kRows by kColumns tile.
template <int kRows, int kColumns, class V, int kFromRows, int kFromColumns>
HOTGEMM_DEVICE V broadcast(const Registers<V, kFromRows, kFromColumns>& from, int strip, int fragment, int e) {
  using To = Layout<kRows, kColumns>;
  if constexpr (kFromColumns == 1) {
    return kFromRows == 1 ? from(0, 0, 0) : from(strip, 0, e & 2);
  } else if constexpr (kFromRows == 1) {
    // Every warp has the whole row, and picks its own part without indexing registers at run time.
    V value = from(0, fragment, e % 2);
#pragma unroll
    for (int first = To::kFragments; first < kColumns / 8; first += To::kFragments) {
      if (To::warp_column() == 8 * first) value = from(0, first + fragment, e % 2);
    }
    return value;
  } else {
    return from(strip, fragment, e);
  }
}

template <int... kSides>
constexpr int kLongest = std::max({kSides...});

template <int kRows, int kColumns, class F, class... Inputs>
HOTGEMM_DEVICE Tile<float, kRows, kColumns> map_registers(F& f, const Inputs&... inputs) {
  Tile<float, kRows, kColumns> result;
  Layout<kRows, kColumns>::for_each_register([&](int s, int fragment, int e) {
    result.registers(s, fragment, e) = f(broadcast<kRows, kColumns>(inputs, s, fragment, e)...);
  });
  return result;
}

}  // namespace detail

// The tile of f(one element of each tile), as a float. A tile with a side of 1 repeats along that side.
template <class F, class... T, int... kRows, int... kColumns>
[[nodiscard]] HOTGEMM_DEVICE auto map(F f, const Tile<T, kRows, kColumns>&... tiles) {
  constexpr int kHeight = detail::kLongest<kRows...>, kWidth = detail::kLongest<kColumns...>;
  static_assert((((kRows == kHeight || kRows == 1) && (kColumns == kWidth || kColumns == 1)) && ...),
                "map needs tiles of the same shape, except for sides of 1");
  return detail::map_registers<kHeight, kWidth>(f, tiles.values()...);
}

// Rounds to nearest, ties to even. The integers and e4m3 saturate.
template <class To, class T, int kRows, int kColumns>
[[nodiscard]] HOTGEMM_DEVICE Tile<To, kRows, kColumns> cast(const Tile<T, kRows, kColumns>& from) {
  const auto values = from.values();
  Tile<To, kRows, kColumns> result;
  detail::Layout<kRows, kColumns>::for_each_register([&](int s, int fragment, int e) {
    result.registers(s, fragment, e) = detail::widen<To>(detail::narrow<To>(values(s, fragment, e)));
  });
  return result;
}

}  // namespace hotgemm::tile
