// What the host and the gemv kernel agree on.
#pragma once

#include "kernels/sizes.h"
#include "kernels/sm90/narrow.h"

namespace hotgemm {

// The kernel reads two unsigned codes to a byte.
HOTGEMM_CONSTEXPR bool has_gemv(const Format& format) { return format.code == HOTGEMM_INT4; }

constexpr int kGemvMaxConsumerWarps = 16, kGemvProducerWarps = 2;

// A step of x in fixed point is two planes, each with 16 bytes for every lane. The padding after a plane spreads the
// writers over the banks, and the first one's holds the step's scale and its sum of squares.
constexpr int kDigitPlaneBytes = 512 + 64, kDigitScaleOffset = 512;
constexpr int kDigitStepBytes = 2 * kDigitPlaneBytes;

constexpr int kDigitBatch = 2;  // the steps of x that a warp loads together

constexpr int kGemvPartialBytes = 8;  // for each row: its partial sum, and that of the squares of x

struct GemvParams {
  SchedulerParams scheduler;
  Divisor row_warps;
  int k_partitions;
  int reduction_offset;  // from the start of shared memory
  MainloopParams mainloop;
  Operand weight;  // for its prefetch
  RawX raw;
  EpilogueParams epilogue;
  Maps maps;
};

}  // namespace hotgemm
