// What the host and the tcgen05 kernel agree on.
#pragma once

#include "kernels/pipeline/params.h"
#include "kernels/scheduler/params.h"
#include "kernels/sizes.h"

namespace hotgemm {

// The M of every multiplication. One of 64 takes as long, and has another layout in tensor memory.
constexpr int kTcgen05Rows = 128;
constexpr int kTcgen05MaxWarpgroups = 4;
constexpr int kTcgen05OtherWarps = 3;  // two producers and the issuer
constexpr int kTensorMemoryColumns = 512;

// In the header, after the reduction's mbarrier.
constexpr int kSumsBarrierOffset = kReductionBarrierOffset + 8, kTensorMemoryAddressOffset = kSumsBarrierOffset + 8;

// The instruction descriptor for fp32 sums of two K-major operands.
HOTGEMM_CONSTEXPR uint32_t tcgen05_instruction(XType type, int tokens) {
  const uint32_t code = type == XType::kBf16 ? 1 : 0;
  return 1 << 4 | code << 7 | code << 10 | tokens / 8 << 17 | kTcgen05Rows / 16 << 24;
}

// A descriptor of shared memory is wgmma's with this version.
constexpr uint64_t kTcgen05Descriptor = uint64_t{1} << 46;

HOTGEMM_CONSTEXPR int tensor_memory_columns(int tokens) {
  int columns = 32;
  while (columns < tokens) columns *= 2;
  return columns;
}

struct Tcgen05Params {
  SchedulerParams scheduler;
  Divisor row_groups;
  int epilogue_warpgroups;  // for each row group
  int reduction_offset;     // from the start of the ring; at 0, the reduction reuses the ring
  int columns;              // of tensor memory
  MainloopParams mainloop;
  EpilogueParams epilogue;
  Maps maps;
};

}  // namespace hotgemm
