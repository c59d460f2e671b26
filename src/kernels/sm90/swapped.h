// What the host and the swapped kernels, narrow ones included, agree on.
#pragma once

#include "kernels/pipeline/params.h"
#include "kernels/prologue/params.h"
#include "kernels/scheduler/params.h"

namespace hotgemm {

// The most consumer warpgroups that a swapped kernel has registers for. An SM has 512 registers for each of a
// warpgroup's 128 threads.
HOTGEMM_CONSTEXPR int swapped_max_warpgroups(const Format& format, int tokens, bool grouped) {
  const int factors = format.has_blocks() && tokens > 64 ? 16 : 0;
  const int fragments = format.is_dequantized() ? 32 : (format.x == XType::kTf32 ? 16 : 0);
  const int registers = (format.is_promoted() ? tokens : tokens / 2) + 32 + fragments + factors +
                        (grouped && format.is_promoted() ? 8 : 0);
  return lesser(greater(512 / round_up(registers, 8) - 1, 2), 4);
}

struct SwappedParams {
  SchedulerParams scheduler;
  Divisor row_groups;
  int k_partitions, epilogue_warpgroups;  // see swapped_block.cuh
  int reduction_offset;                   // from the start of the ring; at 0, the reduction reuses the ring
  MainloopParams mainloop;
  Operand weight, x;  // for the weight's prefetch and the narrow kernel's cp.async, which use no tensor map
  RawX raw;           // for the fused prologue
  EpilogueParams epilogue;
  Maps maps;
};

}  // namespace hotgemm
