#include "plan/outlook.h"

namespace hotgemm {

// Without wgmma, only a stream of weights that DRAM limits is known to keep up.
const char* why_cublas_is_faster(const Plan& plan, const Shape& shape, const Device& device) {
  const bool has_counterpart = !shape.format->is_quantized() && !shape.grouping;
  if (device.has(kWgmma) || !has_counterpart) return nullptr;
  if (plan.info().family == Family::kPortable) return "hotgemm has only its portable kernels for it on this card";
  if (plan.scratch.relaid_weight) return "hotgemm would have to copy the weight first";
  // With more tokens, direct only draws level with cuBLAS, and wins by overlapping with its neighbours.
  if (shape.m > 8 && !device.has(kDependentLaunch))
    return "without dependent launch, hotgemm gains only up to 8 tokens";
  const bool is_small = 1.0 * shape.n * shape.k <= 1 << 18;
  if (2 * plan.blocks < device.sms && !is_small) return "hotgemm's blocks would leave most of this card idle";
  return nullptr;
}

}  // namespace hotgemm
