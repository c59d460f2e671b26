// What the host and the wide kernel agree on.
#pragma once

#include "kernels/pipeline/persistent.h"

namespace hotgemm {

// Each consumer warpgroup's room for results: 16 KB, or down to half of that where it buys the ring a stage. With
// block scales it is 14 KB, since 16 would cost the largest tile a stage.
HOTGEMM_CONSTEXPR int staging_bytes(const Format& format, int rows, int tokens) {
  if (!format.is_16_bit()) return (format.has_blocks() ? 7 : 8) * kPatchBytes;
  constexpr int kLeast = 4 * kPatchBytes;
  const int spare = (kHopperSharedBytes - kHeaderBytes - 2 * kLeast) % ((rows + tokens) * 128);
  return lesser(kLeast + spare / 2 / kPatchBytes * kPatchBytes, 2 * kLeast);
}

// The patches that the generic epilogue has the registers to finish at once.
HOTGEMM_CONSTEXPR int wide_batch(int rows, int tokens) { return rows * tokens > 256 * kRepeatRows ? 1 : 4; }

// Whether there are registers to keep a 16-bit tile beside the accumulators.
HOTGEMM_CONSTEXPR bool can_hold_a_tile(const Format& format, int rows, int tokens) {
  return rows * tokens <= (format.is_promoted() || format.is_dequantized() ? 128 : 256) * kRepeatRows;
}

HOTGEMM_CONSTEXPR bool tma_epilogue_takes(Output output, const Format& format, int rows, int tokens) {
  if (output == Output::kGated) return rows == 2 * kRepeatRows && tokens <= 160;
  if (output == Output::kAdded) return rows * tokens <= (format.is_promoted() ? 128 : 256) * kRepeatRows;
  return output == Output::kPlain;
}

}  // namespace hotgemm
