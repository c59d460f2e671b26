// Sums and maxima along a tile's rows or columns: within a thread, then a warp, and then among warps, always in one
// order.
#pragma once

#include <cmath>
#include <hotgemm/tile/registers.cuh>
#include <hotgemm/tile/shared.cuh>

namespace hotgemm::tile {
namespace detail {

struct Add {
  HOTGEMM_DEVICE float operator()(float a, float b) const { return a + b; }
  HOTGEMM_DEVICE int operator()(int a, int b) const { return static_cast<int>(0U + a + b); }  // wraps around
};

struct Larger {
  HOTGEMM_DEVICE float operator()(float a, float b) const { return fmaxf(a, b); }
  HOTGEMM_DEVICE int operator()(int a, int b) const { return greater(a, b); }
};

// Among the lanes whose indices differ only in the bits from kFirst up to kEnd. Each of them gets the result.
template <int kFirst, int kEnd, class V, class Combine>
HOTGEMM_DEVICE V reduce_lanes(V value, Combine combine) {
#pragma unroll
  for (int bit = kFirst; bit < kEnd; bit *= 2) value = combine(value, shuffle_xor(value, bit));
  return value;
}

// The partial results are a table with a row for each warp that has a part of the same line.
template <class V>
struct Partials {
  static constexpr int kWidth = kPartialBytes / kWarps / sizeof(V);

  static HOTGEMM_DEVICE SharedAddress at(int part, int line) {
    return partials_base() + (part * kWidth + line % kWidth) * sizeof(V);
  }

  template <int kParts, class Combine>
  static HOTGEMM_DEVICE V reduce(int line, Combine combine) {
    V value = ptx::load_shared<V>(at(0, line));
#pragma unroll
    for (int part = 1; part < kParts; ++part) value = combine(value, ptx::load_shared<V>(at(part, line)));
    return value;
  }
};

template <class V, int kRows, int kColumns, class Combine>
HOTGEMM_DEVICE Registers<V, kRows, 1> reduce_rows(const Registers<V, kRows, kColumns>& from, Combine combine) {
  static_assert(kColumns > 1, "a row of one element has nothing to reduce");
  using From = Layout<kRows, kColumns>;
  Registers<V, kRows, 1> to;
  const auto set = [&](int s, int e, V value) { to(s, 0, e) = to(s, 0, e + 1) = value; };
  Layout<kRows, 1>::template for_each_register<2>([&](int s, int /*fragment*/, int e) {
    V value = from(s, 0, e);
#pragma unroll
    for (int i = 1; i < 2 * From::kFragments; ++i) value = combine(value, from(s, i / 2, e + i % 2));
    set(s, e, reduce_lanes<1, 4>(value, combine));
  });

  if constexpr (From::kRowWarps < kWarps) {  // then there is one strip, of at most 64 rows
    const int part = From::warp_column() / From::kWarpColumns;
    ptx::sync_block();
    if (lane_index() % 4 == 0) {
      for (const int e : {0, 2}) ptx::store_shared(Partials<V>::at(part, From::row(0, e)), to(0, 0, e));
    }
    ptx::sync_block();
    constexpr int kParts = kColumns / From::kWarpColumns;
    for (const int e : {0, 2}) set(0, e, Partials<V>::template reduce<kParts>(From::row(0, e), combine));
  }
  return to;
}

template <class V, int kRows, int kColumns, class Combine>
HOTGEMM_DEVICE Registers<V, 1, kColumns> reduce_columns(const Registers<V, kRows, kColumns>& from, Combine combine) {
  static_assert(kRows > 1, "a column of one element has nothing to reduce");
  using From = Layout<kRows, kColumns>;
  using To = Layout<1, kColumns>;
  constexpr int kWidth = Partials<V>::kWidth;
  V of_warp[2 * From::kFragments];
#pragma unroll
  for (int i = 0; i < 2 * From::kFragments; ++i) {
    V value = from(0, i / 2, i % 2);
#pragma unroll
    for (int eighth = 1; eighth < lesser(kRows / 8, 2 * From::kStrips); ++eighth) {
      value = combine(value, from(eighth / 2, i / 2, eighth % 2 * 2 + i % 2));
    }
    of_warp[i] = reduce_lanes<4, kWarpThreads>(value, combine);
  }

  Registers<V, 1, kColumns> to;
#pragma unroll
  for (int first = 0; first < kColumns; first += kWidth) {
    ptx::sync_block();
#pragma unroll
    for (int i = 0; i < 2 * From::kFragments; ++i) {
      const int column = From::column(i / 2, i % 2);
      if (lane_index() < 4 && column >= first && column < lesser(first + kWidth, kColumns)) {
        ptx::store_shared(Partials<V>::at(From::warp_row() / 16, column), of_warp[i]);
      }
    }
    ptx::sync_block();
#pragma unroll
    for (int i = first / 4; i < lesser((first + kWidth) / 4, 2 * To::kFragments); ++i) {
      const int column = To::column(i / 2, i % 2) % kColumns;
      to(0, i / 2, i % 2) = to(0, i / 2, i % 2 + 2) = Partials<V>::template reduce<From::kRowWarps>(column, combine);
    }
  }
  return to;
}

}  // namespace detail

// Each gives a tile of int for a tile of int, and otherwise one of float. Maxima pass over NaN, as fmaxf does.

template <class T, int kRows, int kColumns>
[[nodiscard]] HOTGEMM_DEVICE Tile<detail::Value<T>, kRows, 1> row_sums(const Tile<T, kRows, kColumns>& tile) {
  return {detail::reduce_rows(tile.values(), detail::Add{})};
}

template <class T, int kRows, int kColumns>
[[nodiscard]] HOTGEMM_DEVICE Tile<detail::Value<T>, kRows, 1> row_maxima(const Tile<T, kRows, kColumns>& tile) {
  return {detail::reduce_rows(tile.values(), detail::Larger{})};
}

template <class T, int kRows, int kColumns>
[[nodiscard]] HOTGEMM_DEVICE Tile<detail::Value<T>, 1, kColumns> column_sums(const Tile<T, kRows, kColumns>& tile) {
  return {detail::reduce_columns(tile.values(), detail::Add{})};
}

template <class T, int kRows, int kColumns>
[[nodiscard]] HOTGEMM_DEVICE Tile<detail::Value<T>, 1, kColumns> column_maxima(const Tile<T, kRows, kColumns>& tile) {
  return {detail::reduce_columns(tile.values(), detail::Larger{})};
}

}  // namespace hotgemm::tile
