// What the host and the persistent kernels, wide and upright, agree on.
#pragma once

#include "kernels/pipeline/params.h"
#include "kernels/scheduler/params.h"
#include "kernels/sizes.h"

namespace hotgemm {

constexpr int kPersistentGroups = kRepeatRows / kGroupRows;  // consumer warpgroups
constexpr int kPersistentThreads = (kPersistentGroups + 1) * kWarpgroupThreads;
constexpr int kOutPieceTokens = 16;  // in one TMA store
constexpr int kOutPieceBytes = kOutPieceTokens * 128;

struct PersistentParams {
  SchedulerParams scheduler;
  Output output;
  int staged_pieces;  // upright: how many a warp has room for
  MainloopParams mainloop;
  Operand x;  // for a grouped product, which gathers it
  EpilogueParams epilogue;
  Maps maps;
  CUtensorMap out_map;
  // The rest is for a grouped product.
  int* claimed;       // how many units the clusters have taken after their first; null for a lone token
  float* out_scales;  // [block of columns][token], where an upright tile quantizes its results; otherwise null
  int out_scale_pitch;
};

}  // namespace hotgemm
