// One product on its way to the GPU.
#pragma once

#include "kernels/params.h"
#include "launch/driver.h"
#include "plan/plan.h"

namespace hotgemm {

struct Call {
  const hotgemm_problem& problem;
  const Shape& shape;
  const Plan& plan;
  const Device& device;
  bool constant_weight;
  bool early_trigger;  // the next kernel may start before the previous one has ended
  uint8_t* scratch;
  void* stream;

  [[nodiscard]] bool limited() const { return usable_sms(shape, device) < device.sms; }

  // The direct family's loads wait in L1.
  [[nodiscard]] bool roomy_l1() const { return plan.info().family == Family::kDirect; }

  // Kernels that overlap could together take more SMs than a limit allows.
  [[nodiscard]] bool overlaps() const { return device.is_hopper() && !limited(); }
};

// The operands as the product's kernel finds them: the caller's own, or copies in scratch.
struct Operands {
  Operand weight, x;
  RawX raw;
  InnerScales inner_scales;
  const float* row_scales;
  const float* token_scales;
};

// Enqueues the kernels that make the copies, if the plan has any.
Operands stage_operands(const Call& call);

// Describes the ring and its loaders, and encodes their tensor maps.
MainloopParams make_mainloop(const Call& call, const Operands& operands, Maps& maps);
CUtensorMap make_out_map(const Call& call);

// Enqueues everything.
void launch(const Call& call);

}  // namespace hotgemm
