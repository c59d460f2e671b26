// One step of an operand of `mma`, from global to shared memory, in chunks of 16 bytes.
#pragma once

#include <hotgemm/tile/layout.cuh>
#include <hotgemm/tile/lines.cuh>
#include <hotgemm/tile/origin.cuh>

namespace hotgemm::tile::detail {

// Of x, or with kIsY of y. kExtent is its side along M or N.
template <class T, int kExtent, int kDepth, bool kIsY>
class StepCopy {
  using Element = Bits<sizeof(T)>;

 public:
  static constexpr int kStep = kStepDepth<T, kDepth>;
  static constexpr int kRows = kIsY ? kDepth : kExtent, kColumns = kIsY ? kExtent : kDepth;

  // For one of the RegularTiles.
  template <bool kByColumns>
  static HOTGEMM_DEVICE void regular(Lines<T> to, const Origin<T>& origin, int step) {
    if (kChunks < kThreads && ptx::thread_index() >= kChunks) return;
    const Chunk chunk = along_lines(ptx::thread_index(), kByColumns);
    const char* from = address<kByColumns>(origin, origin.index, step, chunk);
#pragma unroll
    for (int first = 0; first < kChunks; first += kThreads) {
      const uint32_t lines = along_lines(first, kByColumns).line;
      ptx::copy_async(Lines<T>::below(to.at(chunk.line, chunk.element), lines),
                      from + uint64_t{lines} * origin.regular.pitch, 16);
    }
  }

  // Asks L2 for one share of the next tile along K, which is probably wanted next. That tile cannot be copied yet,
  // since its memory may still change. The blocks that multiply it take different shares. Tiles have one step.
  static HOTGEMM_DEVICE void prefetch(const Origin<T>& origin, unsigned share) {
    const unsigned thread = ptx::thread_index() - (kIsY ? kThreads / 2 : 0);
    const Index next{origin.index.row + (kIsY ? 1 : 0), origin.index.column + (kIsY ? 0 : 1)};
    if (thread >= kShareLines || !origin.regular.include(next)) return;
    const bool by_columns = origin.regular.by_columns != 0;
    const int apart = by_columns ? lesser(chunks_in_line(true), 8) : lesser(chunks_in_line(false), 8);
    const int index = (share % kShares * kShareLines + thread) * apart;
    if (index >= kChunks) return;
    const Chunk chunk = along_lines(index, by_columns);
    ptx::prefetch_l2(by_columns ? address<true>(origin, next, 0, chunk) : address<false>(origin, next, 0, chunk));
  }

  // For any other tile. Out of line, this does not crowd the registers of the caller's loop.
  static __device__ __noinline__ void any(Lines<T> to, Window<const Element> whole, Index tile, int step,
                                          bool by_columns) {
    const auto part = whole.tile(tile, kRows, kColumns).from(kIsY ? step * kStep : 0, kIsY ? 0 : step * kStep);
    const bool runs_across_indices = kIsY && sizeof(T) == 1 && part.is_indexed;
    const auto lines = by_columns ? part.transposed() : part;
    if (!runs_across_indices && lines.has_rows_aligned_to(16)) {
#pragma unroll 1
      for (int index = ptx::thread_index(); index < kChunks; index += kThreads) {
        const auto [line, element] = along_lines(index, by_columns);
        const int stored = lines.find(line);
        const int count = stored < 0 ? 0 : greater(lesser(lines.columns - element, kChunk), 0);
        ptx::copy_async(to.at(line, element), lines.data + stored * lines.row_stride + element,
                        count * static_cast<int>(sizeof(T)));
      }
    } else {
      const bool along = lines.column_stride <= lines.row_stride;  // neighbouring threads go the way that memory does
#pragma unroll 1
      for (int index = ptx::thread_index(); index < kChunks; index += kThreads) {
        const auto [line, element] = along ? along_lines(index, by_columns) : across_lines(index, by_columns);
        const int stored = lines.find(line);
        if (!runs_across_indices && stored >= 0 && element + kChunk <= lines.columns) {
          ptx::store_shared(to.at(line, element), gather(lines.at(stored, element), lines.column_stride));
          continue;
        }
#pragma unroll 1
        for (int i = element; i < element + kChunk; ++i) {
          ptx::store_shared(to.at(line, i),
                            runs_across_indices ? part.read(part.find(i), line) : lines.read(stored, i));
        }
      }
    }
    // If a warp's divergent branches each end in a return, ptxas 13.0 lets one overwrite the other's uniform registers.
    ptx::sync_warp();
  }

 private:
  static constexpr int kChunk = 16 / sizeof(T);  // in elements
  static constexpr int kChunks = kExtent * kStep / kChunk;

  // A step has about kExtent cache lines. Every block asking for all of them would cost L2 more than it saves.
  static constexpr int kShares = 4, kShareLines = kExtent / kShares;

  struct Chunk {
    int line, element;
  };

  static HOTGEMM_CONSTEXPR int chunks_in_line(bool by_columns) {
    return by_columns == kIsY ? kStep / kChunk : greater(kExtent / kChunk, 1);
  }

  // Two ways to number the chunks. The divisors are constants in each branch.
  static HOTGEMM_DEVICE Chunk along_lines(int index, bool by_columns) {
    const auto with = [&](int chunks) { return Chunk{index / chunks, index % chunks * kChunk}; };
    return by_columns ? with(chunks_in_line(true)) : with(chunks_in_line(false));
  }
  static HOTGEMM_DEVICE Chunk across_lines(int index, bool by_columns) {
    const auto with = [&](int lines) { return Chunk{index % lines, index / lines * kChunk}; };
    return by_columns == kIsY ? with(kExtent) : with(kStep);
  }

  template <bool kByColumns>
  static HOTGEMM_DEVICE const char* address(const Origin<T>& origin, Index tile, int step, Chunk chunk) {
    const uint32_t row = tile.row * kRows + (kIsY ? step * kStep : 0);
    const uint32_t column = tile.column * kColumns + (kIsY ? 0 : step * kStep);
    return reinterpret_cast<const char*>(origin.whole.data + ((kByColumns ? row : column) + chunk.element)) +
           uint64_t{(kByColumns ? column : row) + chunk.line} * origin.regular.pitch;
  }

  // A chunk's loads are all in flight together.
  static HOTGEMM_DEVICE uint4 gather(const Element* from, int64_t stride) {
    uint32_t words[4] = {};
#pragma unroll
    for (int i = 0; i < kChunk; ++i, from += stride) {
      words[i * sizeof(T) / 4] |= uint32_t{ptx::load_global<Element>(from)} << i * sizeof(T) % 4 * 8;
    }
    return {words[0], words[1], words[2], words[3]};
  }
};

}  // namespace hotgemm::tile::detail
