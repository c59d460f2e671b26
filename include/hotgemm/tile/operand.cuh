// An operand of `mma` on its way into shared memory, one step of K at a time.
#pragma once

#include <hotgemm/tile/registers.cuh>

namespace hotgemm::tile::detail {

// A step is as much of K as a slab's row takes. Tensor cores need 32 bytes of it, so zeros fill up a shallower one.
template <class T, int kDepth>
constexpr int kStepDepth = lesser<int>(greater<int>(kDepth * sizeof(T), kMmaBytes), kSlabRowBytes) / sizeof(T);

// One step of an operand in shared memory. Its lines are contiguous, and those that are longer than a slab's row go on
// in further square slabs.
template <class T>
struct Lines {
  static constexpr int kSide = kSlabRowBytes / sizeof(T);

  SharedAddress base;

  [[nodiscard]] HOTGEMM_DEVICE SharedAddress at(int line, int element) const {
    const SharedAddress slab = base + element / kSide * kSide * kSlabRowBytes;
    const int byte = element % kSide * static_cast<int>(sizeof(T));
    // FMAs read lines that are eight apart at once, and find the seven after each at constant offsets.
    if constexpr (sizeof(T) == 4) return slab + line * kSlabRowBytes + (byte ^ (line & 8) * 8);
    return Slab<>{slab}.at(line, byte);
  }

  // The same element `lines` further down, which is a multiple of 8 or has no bit in common with the line's number.
  static HOTGEMM_DEVICE SharedAddress below(SharedAddress address, int lines) {
    return (sizeof(T) == 4 ? address ^ (lines & 8) * 8 : address) + lines * kSlabRowBytes;
  }
};

// x, or with kIsY y. kExtent is its side along M or N.
template <class T, int kExtent, int kDepth, bool kIsY>
class Operand {
  static constexpr int kStep = kStepDepth<T, kDepth>;
  static constexpr int kRows = kIsY ? kDepth : kExtent, kColumns = kIsY ? kExtent : kDepth;

 public:
  static constexpr int kBytes = greater(kExtent, sizeof(T) == 1 ? 16 : Lines<T>::kSide) * kSlabRowBytes;

  HOTGEMM_DEVICE explicit Operand(const Tile<T, kRows, kColumns>& tile)
      : values_(tile.values()), origin_(tile.origin) {}

  [[nodiscard]] HOTGEMM_DEVICE Major major() const { return by_columns() == kIsY ? Major::kK : Major::kMn; }

  // The caller commits the copies, and waits for them.
  HOTGEMM_DEVICE void stage(Lines<T> to, int step) const {
    if (!origin_.is_known) {
      store(to, step);
    } else if (kDepth >= kStep && origin_.regular.include(origin_.index) &&
               by_columns() == (origin_.regular.by_columns != 0)) {
      by_columns() ? copy_regular<true>(to, step) : copy_regular<false>(to, step);
    } else {
      copy_any(to, origin_.whole.as_bits(), origin_.index, step, by_columns());
    }
  }

 private:
  static constexpr int kChunk = 16 / sizeof(T);  // the elements of one cp.async

  // Whether the lines are the tile's columns. Only 16-bit operands can be multiplied as they lie, whichever way that
  // is.
  [[nodiscard]] HOTGEMM_DEVICE bool by_columns() const {
    return sizeof(T) == 2 ? origin_.is_known && origin_.regular.by_columns != 0 : kIsY && sizeof(T) == 1;
  }

  HOTGEMM_DEVICE void store(Lines<T> to, int step) const {
    Layout<kRows, kColumns>::for_each_pair([&](int s, int fragment, int e, int row, int column) {
      if (kDepth > kStep && (kIsY ? row : column) / kStep != step) return;
#pragma unroll
      for (int filler = 0; filler < kStep; filler += kDepth) {
        const int k = (kIsY ? row : column) % kStep + filler;
        const auto pair = filler == 0 ? narrow_pair<T>(&values_(s, fragment, e)) : Bits<2 * sizeof(T)>{};
        if constexpr (kIsY && sizeof(T) == 1) {
          ptx::store_shared(to.at(column, k), static_cast<uint8_t>(pair));
          ptx::store_shared(to.at(column + 1, k), static_cast<uint8_t>(pair >> 8));
        } else {
          ptx::store_shared(kIsY ? to.at(k, column) : to.at(row, k), pair);
        }
      }
    });
  }

  struct Chunk {
    int line, element;
  };
  static constexpr int kChunks = kExtent * kStep / kChunk;

  // Chunks are numbered along the lines.
  static HOTGEMM_DEVICE Chunk chunk(int index, bool by_columns) {
    constexpr int kAlongK = kStep / kChunk, kAlongExtent = greater(kExtent / kChunk, 1);
    return by_columns == kIsY ? Chunk{index / kAlongK, index % kAlongK * kChunk}
                              : Chunk{index / kAlongExtent, index % kAlongExtent * kChunk};
  }

  template <bool kByColumns>
  HOTGEMM_DEVICE void copy_regular(Lines<T> to, int step) const {
    if (kChunks < kThreads && ptx::thread_index() >= kChunks) return;
    const auto [line, element] = chunk(ptx::thread_index(), kByColumns);
    const uint32_t row = origin_.index.row * kRows + (kIsY ? step * kStep : 0);
    const uint32_t column = origin_.index.column * kColumns + (kIsY ? 0 : step * kStep);
    const auto* from = reinterpret_cast<const char*>(origin_.whole.data + ((kByColumns ? row : column) + element)) +
                       uint64_t{(kByColumns ? column : row) + line} * origin_.regular.pitch;
#pragma unroll
    for (int first = 0; first < kChunks; first += kThreads) {
      const uint32_t lines = chunk(first, kByColumns).line;
      ptx::copy_async(Lines<T>::below(to.at(line, element), lines), from + uint64_t{lines} * origin_.regular.pitch, 16);
    }
  }

  // Out of line, this path does not crowd the registers of the caller's loop.
  static __device__ __noinline__ void copy_any(Lines<T> to, Window<const Bits<sizeof(T)>> whole, Index tile, int step,
                                               bool by_columns) {
    auto part = whole.tile(tile, kRows, kColumns).from(kIsY ? step * kStep : 0, kIsY ? 0 : step * kStep);
    const bool is_aligned =
        by_columns ? !part.is_indexed && part.transposed().has_rows_aligned_to(16) : part.has_rows_aligned_to(16);
    if (is_aligned) {
      if (by_columns) part = part.transposed();
#pragma unroll 2
      for (int index = ptx::thread_index(); index < kChunks; index += kThreads) {
        const auto [line, element] = chunk(index, by_columns);
        const int stored = part.find(line);
        const int count = stored < 0 ? 0 : greater(lesser(part.columns - element, kChunk), 0);
        ptx::copy_async(to.at(line, element), part.data + stored * part.row_stride + element,
                        count * static_cast<int>(sizeof(T)));
      }
      return;
    }
    constexpr int kHeight = kIsY ? kStep : kExtent, kWidth = kIsY ? kExtent : kStep;
    constexpr int kBatch = lesser(ceil_div(kHeight * kWidth, kThreads), 4);  // loads that are in flight together
    constexpr int kApart = kWidth / kBatch;
    const bool across = part.column_stride <= part.row_stride;  // which way neighbouring threads go
#pragma unroll 1
    for (int index = ptx::thread_index(); index < kHeight * kApart; index += kThreads) {
      const int row = across ? index / kApart : index % kHeight, first = across ? index % kApart : index / kHeight;
      const int stored = part.find(row);
      Bits<sizeof(T)> batch[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) batch[i] = part.read(stored, first + i * kApart);
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const int column = first + i * kApart;
        ptx::store_shared(to.at(by_columns ? column : row, by_columns ? row : column), batch[i]);
      }
    }
  }

  const Registers<float, kRows, kColumns> values_;
  const Origin<T>& origin_;
};

}  // namespace hotgemm::tile::detail
