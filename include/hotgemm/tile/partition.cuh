// A tensor cut into tiles, which move between it and the registers.
#pragma once

#include <hotgemm/tile/registers.cuh>

namespace hotgemm::tile {

template <class T, int kRows, int kColumns>
class Partition {
  using Element = std::remove_const_t<T>;
  using Layout = detail::Layout<kRows, kColumns>;
  using Window = detail::Window<T>;

 public:
  explicit HOTGEMM_CONSTEXPR Partition(const Tensor<T>& tensor)
      : whole_{tensor.data, tensor.rows, tensor.columns, tensor.row_stride, tensor.column_stride} {
    if (std::is_const_v<T> && !__builtin_is_constant_evaluated()) regular_ = {whole_, kRows, kColumns};
  }

  HOTGEMM_CONSTEXPR Partition(const Tensor<T>& tensor, const int* indices, int count)
      : whole_{tensor.data,          count,   tensor.columns, tensor.row_stride,
               tensor.column_stride, indices, tensor.rows,    true} {}

  // These count tiles, ragged ones included.
  [[nodiscard]] HOTGEMM_CONSTEXPR int rows() const { return detail::tiles_in(whole_.rows, kRows); }
  [[nodiscard]] HOTGEMM_CONSTEXPR int columns() const { return detail::tiles_in(whole_.columns, kColumns); }
  [[nodiscard]] HOTGEMM_CONSTEXPR int64_t count() const { return int64_t{rows()} * columns(); }

  // This block's tile, of count() blocks. They go down a band of rows and then across, so that those which run together
  // share their operands in L2.
  [[nodiscard]] HOTGEMM_DEVICE Index block_index() const {
    constexpr int kBand = 16;
    const int block = ptx::block_index();
    const int first_row = block / greater(columns(), 1) / kBand * kBand;
    const int height = greater(lesser(rows() - first_row, kBand), 1);
    const int in_band = block - first_row * columns();
    return {first_row + in_band % height, in_band / height};
  }

  // The numbers of the rows in the tiles (i, any), and of the columns in the tiles (any, j).
  [[nodiscard]] HOTGEMM_DEVICE Tile<int, kRows, 1> row_numbers(int i) const {
    return {filled<int, kRows, 1>([&](int row, int) { return i * kRows + row; })};
  }
  [[nodiscard]] HOTGEMM_DEVICE Tile<int, 1, kColumns> column_numbers(int j) const {
    return {filled<int, 1, kColumns>([&](int, int column) { return j * kColumns + column; })};
  }

  // What lies outside the tensor is 0.
  [[nodiscard]] HOTGEMM_DEVICE Tile<Element, kRows, kColumns> load(int i, int j) const {
    return {read(window(i, j)), {whole_, regular_, {i, j}}};
  }

  // Rounds to the tensor's type, and leaves out what lies outside it.
  template <class U, int kTileRows, int kTileColumns>
  HOTGEMM_DEVICE void store(int i, int j, const Tile<U, kTileRows, kTileColumns>& tile) const {
    static_assert(!std::is_const_v<T>, "store cannot write to a tensor of const elements");
    static_assert(kTileRows == kRows && kTileColumns == kColumns, "store needs a tile of the partition's shape");
    const Window part = window(kept(i), kept(j));  // or an earlier load's addresses would hold registers until now
    const auto values = tile.values();
    if constexpr (kIsVector) ptx::sync_block();  // other threads may still be loading their copies of an element
    if (moves_in_pairs(part)) {
      Layout::for_each_pair([&](int s, int fragment, int e, int row, int column) {
        store_pair(part.data + row * part.row_stride + column, values.strips[s], fragment, e);
      });
    } else {
      auto indexed = values;
      for_each_element([&](int s, int fragment, int e, int row, int column) {
        const int stored = part.find(row);
        if (stored < 0 || column >= part.columns) return;
        ptx::store_global(part.at(stored, column), detail::narrow<Element>(indexed(s, fragment, e)));
      });
    }
    ptx::sync_block();  // another thread may be the one to load an element back
  }

 private:
  using Registers = detail::Registers<detail::Value<Element>, kRows, kColumns>;
  static constexpr bool kIsVector = kRows == 1 || kColumns == 1;

  [[nodiscard]] HOTGEMM_DEVICE Window window(int i, int j) const { return whole_.tile({i, j}, kRows, kColumns); }

  static HOTGEMM_DEVICE bool moves_in_pairs(const Window& part) {
    return !kIsVector && part.covers(kRows, kColumns) && part.has_rows_aligned_to(8);
  }

  // The registers that hold f(row, column).
  template <class V, int kHeight, int kWidth, class F>
  static HOTGEMM_DEVICE detail::Registers<V, kHeight, kWidth> filled(F f) {
    using Shape = detail::Layout<kHeight, kWidth>;
    detail::Registers<V, kHeight, kWidth> values;
    Shape::for_each_register([&](int s, int fragment, int e) {
      const int row = kHeight == 1 ? 0 : Shape::row(s, e), column = kWidth == 1 ? 0 : Shape::column(fragment, e);
      if (Shape::kFillsRegisters || (row < kHeight && column < kWidth)) values(s, fragment, e) = f(row, column);
    });
    return values;
  }

  // Calls f(strip, fragment, element, row, column) in a loop, which puts the values that it indexes in local memory.
  // Unrolled, this rare path would take so many registers that an SM could hold only one block.
  template <class F>
  static HOTGEMM_DEVICE void for_each_element(F f) {
#pragma unroll 1
    for (int i = 0; i < Layout::kStrips * Layout::kFragments; ++i) {
      const int s = i / Layout::kFragments, fragment = i % Layout::kFragments;
#pragma unroll
      for (int e = 0; e < 4; ++e) f(s, fragment, e, Layout::row(s, e), Layout::column(fragment, e));
    }
  }

  static HOTGEMM_DEVICE Registers read(const Window& part) {
    const auto element = [&](int row, int column) { return detail::widen<Element>(part.read(part.find(row), column)); };
    if constexpr (kIsVector) return filled<detail::Value<Element>, kRows, kColumns>(element);
    Registers values;
    if (!moves_in_pairs(part)) {
      Registers indexed;
      for_each_element(
          [&](int s, int fragment, int e, int row, int column) { indexed(s, fragment, e) = element(row, column); });
      values = indexed;
      return values;
    }
    Layout::for_each_pair([&](int s, int fragment, int e, int row, int column) {
      const auto pair = ptx::load_global<detail::Bits<2 * sizeof(T)>>(part.data + row * part.row_stride + column);
      detail::widen_pair<Element>(&values(s, fragment, e), pair);
    });
    return values;
  }

  // The 16-bit pairs of a fragment fill only half a sector, so neighbouring lanes trade pairs and write two fragments
  // at once.
  template <class Strip>
  static HOTGEMM_DEVICE void store_pair(T* to, const Strip& strip, int fragment, int e) {
    const auto pair = detail::narrow_pair<Element>(&strip.fragments[fragment][e]);
    if constexpr (sizeof(T) != 2 || Strip::kFragments == 1) {
      ptx::store_global(to, pair);
    } else if (fragment % 2 == 0) {
      const uint32_t next = detail::narrow_pair<Element>(&strip.fragments[fragment | 1][e]);
      const bool odd = lane_index() % 2 != 0;
      const uint32_t traded = ptx::bits_of(ptx::shuffle_xor(ptx::float_of(odd ? pair : next), 1));
      ptx::store_global(to + (odd ? 8 - 2 : 0), uint2{odd ? traded : pair, odd ? next : traded});
    }
  }

  Window whole_;
  detail::RegularTiles regular_;
};

template <int kRows, int kColumns, class T>
HOTGEMM_CONSTEXPR Partition<T, kRows, kColumns> partition(const Tensor<T>& tensor) {
  return Partition<T, kRows, kColumns>(tensor);
}

// Of the matrix whose row r, of `count`, is the tensor's row indices[r]. An index outside the tensor names no row.
template <int kRows, int kColumns, class T>
HOTGEMM_CONSTEXPR Partition<T, kRows, kColumns> partition(const Tensor<T>& tensor, const int* indices, int count) {
  return {tensor, indices, count};
}

}  // namespace hotgemm::tile
