// What the host and the portable kernel agree on.
#pragma once

#include "kernels/params.h"
#include "kernels/scheduler/params.h"
#include "kernels/sizes.h"

namespace hotgemm {

// How the warps divide a tile and the steps of a stage, within the 99 KB of the smallest GPUs.
struct PortableShape {
  int row_warps, token_warps, k_partitions;
  int parts;  // into which it cuts a step of the format, to have more of them under way
  // A step holds the weight's part, then x's, then entries as [entry][row], or a scale for each row and each token.
  int x_offset, scales_offset, step_bytes;
  bool gathers;  // whether it can read operands at any strides

  [[nodiscard]] HOTGEMM_CONSTEXPR int threads() const { return row_warps * token_warps * k_partitions * kWarpThreads; }
  [[nodiscard]] HOTGEMM_CONSTEXPR int stages() const { return 99 * 1024 / (k_partitions * step_bytes); }
  [[nodiscard]] HOTGEMM_CONSTEXPR int shared_bytes() const { return stages() * k_partitions * step_bytes; }
};

// The most packed entries that a row has in one step.
HOTGEMM_CONSTEXPR int most_entries(const Format& format) {
  if (!format.has_groups()) return 0;
  return format.takes_group_size() ? 4 : format.step().step_k * format.scales.bytes / (4 * format.scales.group);
}

HOTGEMM_CONSTEXPR PortableShape portable_shape(const Format& format, int rows, int tokens) {
  const int parts = rows > kRepeatRows ? 2 : 1;
  const int x_offset = rows * format.step().weight_bytes() / parts;
  const int scales_offset = x_offset + tokens * format.step().x_bytes() / parts;
  const int step_bytes = scales_offset + 4 * (format.has_blocks() ? rows + tokens : rows * most_entries(format));
  const bool gathers = (format.is_16_bit() || format.x == XType::kTf32) && (rows == tokens || rows < kGroupRows);
  const auto with_warps = [=](int along_rows, int along_tokens, int along_k) {
    return PortableShape{along_rows, along_tokens, along_k, parts, x_offset, scales_offset, step_bytes, gathers};
  };
  if (rows < kGroupRows) return with_warps(1, 1, 4);
  // Every warp along the tokens dequantizes the weight anew, so there are few of them.
  if (format.is_dequantized() && tokens <= 64) return with_warps(8, 1, 1);
  if (rows > tokens || format.is_dequantized()) return with_warps(4, 2, 1);
  return with_warps(2, 4, 1);
}

struct PortableParams {
  Operand weight, x;
  InnerScaleParams scales;
  SchedulerParams scheduler;  // under a split, each slice of K is a matrix of the batch
  EpilogueParams epilogue;
};

// For sum_slices.cuh. `slices` holds a matrix of fp32 sums for each slice of K.
struct SumSlicesParams {
  Matrix slices;
  int split, columns, runs;  // a run is the columns of one token that a block takes at a time
  Divisor runs_per_token;
  EpilogueParams epilogue;
};

constexpr int kSumSlicesThreads = 128, kSumSlicesRun = 2 * kSumSlicesThreads, kMostSlices = 8;

}  // namespace hotgemm
