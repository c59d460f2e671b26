// A tensor cut into tiles, which move between it and the registers.
#pragma once

#include <hotgemm/tile/registers.cuh>

namespace hotgemm::tile {

struct Index {
  int row, column;
};

template <class T, int kRows, int kColumns>
class Partition {
  using Element = std::remove_const_t<T>;
  using Layout = detail::Layout<kRows, kColumns>;

 public:
  explicit HOTGEMM_CONSTEXPR Partition(const Tensor<T>& tensor) : tensor_(tensor) {}

  // These count tiles, ragged ones included.
  [[nodiscard]] HOTGEMM_CONSTEXPR int rows() const { return ceil_div(int64_t{tensor_.rows}, kRows); }
  [[nodiscard]] HOTGEMM_CONSTEXPR int columns() const { return ceil_div(int64_t{tensor_.columns}, kColumns); }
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

  // What lies outside the tensor is 0.
  [[nodiscard]] HOTGEMM_DEVICE Tile<Element, kRows, kColumns> load(int i, int j) const {
    const Tensor<T> part = window(i, j);
    Tile<Element, kRows, kColumns> tile;
    if (is_whole_and_aligned(part)) {
      Layout::for_each_pair([&](int s, int fragment, int e, int row, int column) {
        load_pair(&tile.strips[s].fragments[fragment][e], part.data + row * part.row_stride + column);
      });
    } else {
      for_each_inside(part, tile, [](float& value, const T* from) { value = load_element(from); });
    }
    return tile;
  }

  // Rounds to the tensor's type, and leaves out what lies outside it.
  template <class U, int kTileRows, int kTileColumns>
  HOTGEMM_DEVICE void store(int i, int j, const Tile<U, kTileRows, kTileColumns>& tile) const {
    static_assert(!std::is_const_v<T>, "store cannot write to a tensor of const elements");
    static_assert(kTileRows == kRows && kTileColumns == kColumns, "store needs a tile of the partition's shape");
    const Tensor<T> part = window(i, j);
    if (is_whole_and_aligned(part)) {
      Layout::for_each_pair([&](int s, int fragment, int e, int row, int column) {
        store_pair(part.data + row * part.row_stride + column, tile.strips[s], fragment, e);
      });
    } else {
      for_each_inside(part, tile, [](float value, T* to) { store_element(to, value); });
    }
    ptx::sync_block();  // another thread may be the one to load an element back
  }

 private:
  // The part of the tensor that a tile covers.
  [[nodiscard]] HOTGEMM_DEVICE Tensor<T> window(int i, int j) const {
    if (i < 0 || i >= rows() || j < 0 || j >= columns()) return {nullptr, 0, 0};
    const int row = i * kRows;
    const int column = j * kColumns;
    return {tensor_.data + row * tensor_.row_stride + column * tensor_.column_stride, lesser(tensor_.rows - row, kRows),
            lesser(tensor_.columns - column, kColumns), tensor_.row_stride, tensor_.column_stride};
  }

  static HOTGEMM_DEVICE bool is_whole_and_aligned(const Tensor<T>& part) {
    return part.rows == kRows && part.columns == kColumns && part.column_stride == 1 &&
           (reinterpret_cast<uintptr_t>(part.data) | part.row_stride * sizeof(T)) % 8 == 0;
  }

  // Calls f(value, address).
  template <class AnyTile, class F>
  static HOTGEMM_DEVICE void for_each_inside(const Tensor<T>& part, AnyTile& tile, F f) {
    Layout::for_each_pair([&](int s, int fragment, int e, int row, int column) {
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        if (row >= part.rows || column + i >= part.columns) continue;
        f(tile.strips[s].fragments[fragment][e + i],
          part.data + row * part.row_stride + (column + i) * part.column_stride);
      }
    });
  }

  static HOTGEMM_DEVICE float load_element(const T* from) {
    if constexpr (sizeof(T) == 4) {
      return ptx::load_global<float>(from);
    } else {
      return ptx::widen<Element>(ptx::load_global<uint16_t>(from));
    }
  }

  static HOTGEMM_DEVICE void store_element(T* to, float value) {
    if constexpr (sizeof(T) == 4) {
      ptx::store_global(to, value);
    } else {
      ptx::store_global(to, static_cast<uint16_t>(ptx::round_pair<T>(value, 0)));
    }
  }

  static HOTGEMM_DEVICE void load_pair(float* pair, const T* from) {
    if constexpr (sizeof(T) == 4) {
      const auto both = ptx::load_global<float2>(from);
      pair[0] = both.x;
      pair[1] = both.y;
    } else {
      const auto both = ptx::load_global<uint32_t>(from);
      pair[0] = ptx::widen<Element>(static_cast<uint16_t>(both));
      pair[1] = ptx::widen<Element>(static_cast<uint16_t>(both >> 16));
    }
  }

  // The 16-bit pairs of a fragment fill only half a sector, so neighbouring lanes trade pairs and write two fragments
  // at once.
  template <class Strip>
  static HOTGEMM_DEVICE void store_pair(T* to, const Strip& strip, int fragment, int e) {
    const auto pair = detail::narrow_pair<Element>(&strip.fragments[fragment][e]);
    if constexpr (sizeof(T) == 4 || Strip::kFragments == 1) {
      ptx::store_global(to, pair);
    } else if (fragment % 2 == 0) {
      const uint32_t next = detail::narrow_pair<Element>(&strip.fragments[fragment | 1][e]);
      const bool odd = lane_index() % 2 != 0;
      const uint32_t traded = ptx::bits_of(ptx::shuffle_xor(ptx::float_of(odd ? pair : next), 1));
      ptx::store_global(to + (odd ? 8 - 2 : 0), uint2{odd ? traded : pair, odd ? next : traded});
    }
  }

  Tensor<T> tensor_;
};

template <int kRows, int kColumns, class T>
HOTGEMM_CONSTEXPR Partition<T, kRows, kColumns> partition(const Tensor<T>& tensor) {
  return Partition<T, kRows, kColumns>(tensor);
}

}  // namespace hotgemm::tile
