// One product on its way to the GPU.
#pragma once

#include "kernels/pipeline/params.h"
#include "kernels/prologue/params.h"
#include "kernels/scheduler/params.h"
#include "launch/driver.h"
#include "plan/plan.h"

namespace hotgemm {

// What a grouped product learns from the kernels ahead of it, and leaves for the next.
struct Dispatch {
  Routing routing;
  TokenSource source;
  const int* slot_experts;  // for a reordered weight
  int* claimed;             // this and the rest are as in PersistentParams
  float* out_scales;
  int out_scale_pitch;
};

struct Call {
  const hotgemm_problem& problem;
  const Shape& shape;
  const Plan& plan;
  const Device& device;
  bool constant_weight;
  uint8_t* scratch;
  void* stream;
  Dispatch dispatch{};

  [[nodiscard]] bool limited() const { return usable_sms(shape, device) < device.sms; }

  // Kernels that overlap could together take more SMs than a limit allows.
  [[nodiscard]] bool overlaps() const { return device.has(kDependentLaunch) && !limited(); }
};

// The operands as the product's kernel finds them: the caller's own, or copies in scratch.
struct Operands {
  Operand weight, x;
  RawX raw;
  InnerScaleParams inner_scales;
  const float* row_scales;
  const float* token_scales;
  int64_t token_scale_stride;
  TokenSource source;
};

// Enqueues everything.
void launch(const Call& call);

// Enqueues the kernels that make the copies, if the plan has any.
Operands stage_operands(const Call& call);

// The parts that a family makes its kernel's parameters from. make_mainloop also encodes the producers' tensor maps.
SchedulerParams make_scheduler(const Call& call);
EpilogueParams make_epilogue(const Call& call, const Operands& operands);
MainloopParams make_mainloop(const Call& call, const Operands& operands, Maps& maps);
CUtensorMap make_out_map(const Call& call);

// Enqueues the plan's kernel with such parameters.
void launch_product(const Call& call, const void* params);

}  // namespace hotgemm
