// How the operands of `mma` lie in shared memory.
#pragma once

#include <hotgemm/tile/slab.cuh>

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

}  // namespace hotgemm::tile::detail
