// A tensor from some element on, whose rows may be picked by index.
#pragma once

#include <hotgemm/tile/element.cuh>

namespace hotgemm::tile {

struct Index {
  int row, column;
};

namespace detail {

HOTGEMM_CONSTEXPR int tiles_in(int size, unsigned side) {
  return static_cast<int>(ceil_div(static_cast<unsigned>(greater(size, 0)), side));
}

template <class T>
struct Window {
  T* data = nullptr;
  int rows = 0, columns = 0;
  int64_t row_stride = 0, column_stride = 0;
  const int* indices = nullptr;  // of each row among `stored_rows`; without them, the rows are the stored ones
  int stored_rows = 0;
  bool is_indexed = false;  // not `indices != nullptr`, which the compiler could not know in advance

  [[nodiscard]] HOTGEMM_DEVICE Window from(int row, int column) const {
    Window rest = *this;
    rest.rows -= row;
    rest.columns -= column;
    rest.data += column * column_stride;
    if (is_indexed) {
      rest.indices += row;
    } else {
      rest.data += row * row_stride;
    }
    return rest;
  }

  // Of one without indices.
  [[nodiscard]] HOTGEMM_CONSTEXPR Window transposed() const { return {data, columns, rows, column_stride, row_stride}; }

  // nvcc 13.0 fails to compile a function that is not inlined and reads global memory through a pointer to e4m3.
  [[nodiscard]] HOTGEMM_DEVICE Window<const Bits<sizeof(T)>> as_bits() const {
    const auto* bits = reinterpret_cast<const Bits<sizeof(T)>*>(data);
    return {bits, rows, columns, row_stride, column_stride, indices, stored_rows, is_indexed};
  }

  // Empty if there is no such tile.
  [[nodiscard]] HOTGEMM_DEVICE Window tile(Index index, int height, int width) const {
    const auto [i, j] = index;
    const bool exists = i >= 0 && i < tiles_in(rows, height) && j >= 0 && j < tiles_in(columns, width);
    Window part = from(exists ? i * height : 0, exists ? j * width : 0);
    part.rows = exists ? lesser(part.rows, height) : 0;
    part.columns = exists ? lesser(part.columns, width) : 0;
    return part;
  }

  // The stored row that holds this one, or -1.
  [[nodiscard]] HOTGEMM_DEVICE int find(int row) const {
    if (row >= rows) return -1;
    if (!is_indexed) return row;
    const int stored = ptx::load_global<int>(indices + row);
    return stored >= 0 && stored < stored_rows ? stored : -1;
  }

  [[nodiscard]] HOTGEMM_DEVICE T* at(int stored_row, int column) const {
    return data + stored_row * row_stride + column * column_stride;
  }

  // Zeros for an element that is not there.
  [[nodiscard]] HOTGEMM_DEVICE Bits<sizeof(T)> read(int stored_row, int column) const {
    return stored_row >= 0 && column < columns ? ptx::load_global<Bits<sizeof(T)>>(at(stored_row, column)) : 0;
  }

  // Whether so much of it is there, in consecutive rows.
  [[nodiscard]] HOTGEMM_DEVICE bool covers(int height, int width) const {
    return !is_indexed && rows >= height && columns >= width;
  }

  [[nodiscard]] __host__ __device__ bool has_rows_aligned_to(int bytes) const {
    return column_stride == 1 && (reinterpret_cast<uintptr_t>(data) | row_stride * sizeof(T)) % bytes == 0;
  }
};

}  // namespace detail
}  // namespace hotgemm::tile
