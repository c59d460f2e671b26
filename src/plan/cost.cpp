#include "plan/cost.h"

#include <algorithm>
#include <cmath>

#include "families/family.h"
#include "plan/correction.h"

namespace hotgemm {
namespace {

#include "plan/fitted.inc"

// The fit cannot tell when merging will fail, and learns the usual case. A plan that would lose much pays a premium.
double merging_risk(const Estimate& e, double typical) { return 0.3 * std::max(e.unmerged - 1.3 * typical, 0.0); }

}  // namespace

std::array<float, kFeatures> features_of(const Plan& plan, const Shape& shape, const Estimate& e) {
  const KernelInfo& kernel = plan.info();
  const double total = e.product();
  const auto part = [&](double microseconds) { return static_cast<float>(4 * microseconds / total - 2); };
  const double fill = 1.0 * plan.units * plan.cluster() / e.sms;
  const double reuse = 1.0 * plan.token_units * plan.share_weight;
  // clang-format off
  return {
      part(e.limits[kTensorCores]), part(e.limits[kIntake]), part(e.limits[kL2]), part(e.limits[kDram]),
      part(e.limits[kLatency]), part(e.limits[kOneWarpgroup]), part(e.limits[kPower]), 2 * part(e.tail),
      ratio(total / 30), ratio(fill), 4 * ratio(fill / e.load), ratio(e.resident), ratio(e.load / e.resident),
      flag(e.resident == 1), flag(e.load > e.resident), flag(e.resident >= 2 * e.load),
      ratio(e.steps / e.in_flight / 2), ratio(e.in_flight / 6), ratio(plan.rows / 128.0), ratio(kernel.tokens / 64.0),
      ratio(reuse), ratio(plan.row_units * plan.share_x / 16.0), ratio(plan.split), flag(plan.cluster() == 2),
      flag(plan.cluster() > 2), flag(plan.cluster() > 4), flag(plan.cluster() % 3 == 0), ratio(plan.share_x),
      ratio(plan.share_weight), flag(plan.share() > 1), ratio(plan.k_partitions), ratio(1.0 * plan.epilogue_warpgroups / plan.k_partitions),
      flag(plan.reduction_buffer != 0), flag((plan.read_once & 1) != 0), flag((plan.read_once & 2) != 0),
      flag(kernel.family == Family::kDirect), flag(kernel.persistent()), flag(shape.prepared),
      flag(shape.format->has_groups()), flag(shape.format->is_dequantized()), flag(shape.format->is_promoted()),
      flag(shape.format->has_blocks() && kernel.family != Family::kUpright),
      flag(shape.output != Output::kPlain), flag(kernel.family == Family::kSwapped && plan.rows % kGroupRows != 0),
      flag(kernel.family == Family::kUpright), flag(plan.fused_prologue != 0), flag(plan.in_order != 0),
      ratio(1.0 * shape.m / shape.n) / 2, ratio(e.steps / 32),
      static_cast<float>(e.reread), ratio(2 * e.distinct), flag(kernel.tokens <= 16), flag(shape.format->is_microscaled()),
  };
  // clang-format on
}

void set_price(Plan& plan, const Shape& shape, const Device& device) {
  if (const auto own = plan.info().host().own_price(plan, shape, device)) {
    plan.predicted_us = own->predicted_us;
    plan.premium_us = own->premium_us;
    return;
  }
  if (shape.grouping) return set_grouped_price(plan, shape, device);
  const Estimate e = estimate(plan, shape, device);
  const double unseen = plan.info().family == Family::kPortable ? 1.2 : 1;
  const double typical =
      (e.fitted ? correction(features_of(plan, shape, e), kFirst, kMiddle, kLast) : unseen) * e.product();
  plan.predicted_us = e.staging + typical;
  plan.premium_us =
      plan.info().host().premium_in_a_layer(plan, shape, device) + (e.fitted ? merging_risk(e, typical) : 0);
}

}  // namespace hotgemm
