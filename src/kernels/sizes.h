// The sizes that kernels and planner must agree on.
#pragma once

#include "kernels/format.h"

namespace hotgemm {

constexpr int kGroupRows = 64;  // weight rows in one wgmma

// Shared memory starts with the ring's barriers, and the inbox's after them.
constexpr int kHeaderBytes = 1024;
constexpr int kMaxStages = 32;
constexpr int kInboxBarrierOffset = 512;

constexpr int kPatchBytes = kGroupRows * 8 * 4;  // see patch.cuh
constexpr int kStagingBytes = 8 * kPatchBytes;   // for each consumer warpgroup of the wide kernel

constexpr int kWideGroups = 2;
constexpr int kWideThreads = (kWideGroups + 1) * kWarpgroupThreads;
constexpr int kDirectMaxWarps = 16;
constexpr int kPrepareMaxThreads = 512;
constexpr int kPackThreads = 256;
constexpr int kPackTile = 64;

HOTGEMM_CONSTEXPR int loader_warps(Format format) { return has_inner_scales(format) ? 3 : 2; }

// The most consumer warpgroups that a swapped kernel has registers for. A scheduler has 512 for a lane of its warps.
HOTGEMM_CONSTEXPR int swapped_max_groups(Format format, int tokens) {
  const int registers = (is_promoted(format) ? tokens : tokens / 2) + (is_decoded(format) ? 64 : 32);
  return lesser(greater(512 / round_up(registers, 8) - 1, 2), 4);
}

// How the portable kernel's warps divide a tile and the steps of a stage, within the 99 KB of the smallest GPUs.
struct PortableShape {
  int row_warps, token_warps, ways, stages, step_bytes;

  [[nodiscard]] HOTGEMM_CONSTEXPR int threads() const { return row_warps * token_warps * ways * kWarpThreads; }
  [[nodiscard]] HOTGEMM_CONSTEXPR int shared_bytes() const { return stages * ways * step_bytes; }
};

HOTGEMM_CONSTEXPR PortableShape portable_shape(Format format, int rows, int tokens) {
  const int step_bytes = rows * geometry(format).weight_bytes() + tokens * geometry(format).x_bytes();
  constexpr int kBudget = 96 * 1024;
  if (rows < kGroupRows) return {1, 1, 4, kBudget / 4 / step_bytes, step_bytes};
  return {2, 4, 1, kBudget / step_bytes, step_bytes};
}

}  // namespace hotgemm
