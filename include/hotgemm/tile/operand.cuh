// An operand of `mma` on its way into shared memory, one step of K at a time.
#pragma once

#include <hotgemm/tile/copy.cuh>
#include <hotgemm/tile/registers.cuh>

namespace hotgemm::tile::detail {

// x, or with kIsY y. kExtent is its side along M or N.
template <class T, int kExtent, int kDepth, bool kIsY>
class Operand {
  using Copy = StepCopy<T, kExtent, kDepth, kIsY>;
  static constexpr int kStep = Copy::kStep, kRows = Copy::kRows, kColumns = Copy::kColumns;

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
      by_columns() ? Copy::template regular<true>(to, origin_, step) : Copy::template regular<false>(to, origin_, step);
    } else {
      Copy::any(to, origin_.whole.as_bits(), origin_.index, step, by_columns());
    }
  }

  HOTGEMM_DEVICE void prefetch(unsigned share) const {
    if (origin_.is_known) Copy::prefetch(origin_, share);
  }

 private:
  // Whether the lines are the tile's columns. Only 16-bit operands can be multiplied whichever way they lie.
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

  const Registers<float, kRows, kColumns> values_;
  const Origin<T>& origin_;
};

}  // namespace hotgemm::tile::detail
