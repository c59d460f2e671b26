#include "plan/cost.h"

#include <algorithm>
#include <cmath>

#include "kernels/sizes.h"

namespace hotgemm {

Cost cost_of(const Plan& plan, const Shape& shape, const Device& device) {
  const KernelInfo& kernel = plan.info();
  const Geometry step = geometry(shape.format);
  const double clock = 1700;
  const int sms = std::min(usable_sms(shape, device), device.clusters.at(plan.cluster()) * plan.cluster());
  const double tiles = 1.0 * plan.units * plan.cluster();
  const double load = std::ceil(tiles / sms);
  const double steps = std::ceil(1.0 * shape.steps() / plan.split);
  const double weight = 1.0 * std::min(plan.rows, shape.n) * step.weight_bytes();
  const double x = 1.0 * std::min(kernel.tokens, shape.m) * step.x_bytes();
  const bool mma = kernel.family == Family::kPortable || kernel.family == Family::kDirect;
  const double mmas = 4 * (shape.format == Format::kF32 ? 6 : step.x_slabs);
  const double groups = plan.rows / 64.0;
  double compute = mmas * groups * std::max(kernel.tokens / 2.0 * (mma ? 2 : 1), 16 + kernel.tokens / 4.0);
  if (is_decoded(shape.format)) compute += groups * 60;
  if (plan.gather != 0) compute += (weight + x) / 4;
  const int resident = std::max(1, std::min(228 * 1024 / (plan.shared_bytes + 1024), 768 / plan.threads));
  if (is_quantized(shape.format) && groups * plan.ways * std::min<double>(load, resident) < 2) compute *= 2;
  const double in_flight = kernel.family == Family::kDirect     ? plan.ways * kernel.depth
                           : kernel.family == Family::kPortable ? 8
                                                                : (plan.stages - 0.5) * plan.depth;
  const double unique = 1.0 * shape.steps() *
                        (1.0 * shape.n * step.weight_bytes() * (shape.weight_batched ? shape.batch : 1) +
                         1.0 * shape.m * step.x_bytes() * shape.batch);
  const std::array<std::pair<double, const char*>, 5> limits{{
      {load * steps * compute / clock, "tensor cores"},
      {load * steps * (weight + x) / 64 / clock, "an SM's intake"},
      {tiles * steps * (weight / plan.share_weight + x / plan.share_x) / 5000 / clock, "L2"},
      {unique / (0.9 * device.dram_bytes_per_us), "DRAM"},
      {std::ceil(load / resident) * steps / in_flight * 0.8, "latency"},
  }};
  double sum = 0;
  for (const auto& limit : limits) sum += std::pow(limit.first, 4);
  const double outputs = 1.0 * plan.rows * kernel.tokens;
  double tail = load * outputs * (kernel.family == Family::kWide && shape.plain_output ? 2e-5 : 6e-5);
  tail += 2.5 + (plan.split > 1 ? 0.3 : 0) + (resident == 1 ? 0.7 : 0) + (kernel.family == Family::kPortable ? 1 : 0);
  for (const Region& region : {plan.scratch.prepared_x, plan.scratch.packed_x, plan.scratch.packed_weight}) {
    if (region) tail += 2 + 2.5 * static_cast<double>(region.bytes) / device.dram_bytes_per_us;
  }
  return {std::pow(sum, 0.25) + tail, std::max_element(limits.begin(), limits.end())->second};
}

}  // namespace hotgemm
