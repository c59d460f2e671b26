// What the host and the portable kernel agree on.
#pragma once

#include "kernels/params.h"
#include "kernels/scheduler/params.h"
#include "kernels/sizes.h"

namespace hotgemm {

// How the warps divide a tile and the steps of a stage, within the 99 KB of the smallest GPUs.
struct PortableShape {
  int row_warps, token_warps, k_partitions, stages, step_bytes;

  [[nodiscard]] HOTGEMM_CONSTEXPR int threads() const { return row_warps * token_warps * k_partitions * kWarpThreads; }
  [[nodiscard]] HOTGEMM_CONSTEXPR int shared_bytes() const { return stages * k_partitions * step_bytes; }
};

HOTGEMM_CONSTEXPR PortableShape portable_shape(const Format& format, int rows, int tokens) {
  const int step_bytes = rows * format.step().weight_bytes() + tokens * format.step().x_bytes();
  constexpr int kBudget = 96 * 1024;
  if (rows < kGroupRows) return {1, 1, 4, kBudget / 4 / step_bytes, step_bytes};
  return {2, format.is_16_bit() ? 2 : 4, 1, kBudget / step_bytes, step_bytes};
}

struct PortableParams {
  Operand weight, x;
  InnerScaleParams scales;
  SchedulerParams scheduler;
  EpilogueParams epilogue;
};

}  // namespace hotgemm
