// What the host and the direct kernel agree on.
#pragma once

#include "kernels/params.h"
#include "kernels/scheduler/params.h"

namespace hotgemm {

constexpr int kDirectMaxWarps = 16;

struct DirectParams {
  Operand weight, x;
  bool constant_weight;
  SchedulerParams scheduler;
  EpilogueParams epilogue;
};

}  // namespace hotgemm
