// What lets `mma` copy an operand from global to shared memory itself, instead of taking it from registers.
#pragma once

#include <hotgemm/tile/slab.cuh>
#include <hotgemm/tile/window.cuh>

namespace hotgemm::tile::detail {

// nvcc's default target is sm_75, which has no cp.async. There, every operand goes through the registers.
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ < 800
constexpr bool kCopiesAsync = false;
#else
constexpr bool kCopiesAsync = true;
#endif

// The tiles that are whole, and lie in contiguous lines that start at multiples of 16 bytes. Each instruction ahead of
// their copies keeps the tensor cores waiting, so a partition works this out once, before the caller's loop.
struct RegularTiles {
  RegularTiles() = default;

  template <class T>
  __host__ __device__ RegularTiles(const Window<T>& whole, int height, int width)
      : by_columns(whole.row_stride == 1 && !whole.is_indexed) {
    const Window<T> lines = by_columns != 0 ? whole.transposed() : whole;
    pitch = lines.row_stride * sizeof(T);
    if (!whole.is_indexed && lines.has_rows_aligned_to(16) && pitch == lines.row_stride * sizeof(T)) {
      rows = greater(whole.rows, 0) / height;
      columns = greater(whole.columns, 0) / width;
    }
#ifdef __CUDA_ARCH__
    rows = kept(rows), columns = kept(columns), pitch = kept(pitch), by_columns = kept(by_columns);
#endif
  }

  [[nodiscard]] HOTGEMM_DEVICE bool include(Index tile) const {
    return static_cast<uint32_t>(tile.row) < rows && static_cast<uint32_t>(tile.column) < columns;
  }

  uint32_t rows = 0, columns = 0;  // how many there are
  uint32_t pitch = 0;              // in bytes
  int by_columns = 0;              // whether the lines are columns
};

// Where a tile has just been loaded from. A copy forgets it, since that memory may have changed by then. So only a
// parameter that `load` itself initializes has one, and if its function reads the memory instead of the registers, the
// compiler drops the loads into them.
template <class T>
struct Origin {
  Origin() = default;
  HOTGEMM_DEVICE Origin(const Window<const T>& from, RegularTiles tiles, Index at)
      : whole(from), regular(tiles), index(at), is_known(kCopiesAsync) {}
  HOTGEMM_DEVICE Origin(const Window<T>& /*writable*/, RegularTiles /*tiles*/, Index /*at*/) {}
  HOTGEMM_CONSTEXPR Origin(const Origin& /*other*/) {}
  HOTGEMM_CONSTEXPR Origin& operator=(const Origin& /*other*/) {  // NOLINT(*-self-assignment)
    is_known = false;
    return *this;
  }

  Window<const T> whole;
  RegularTiles regular;
  Index index{};
  bool is_known = false;
};

}  // namespace hotgemm::tile::detail
