#include "families/family.h"
#include "plan/correction.h"
#include "plan/cost.h"

namespace hotgemm {
namespace {

#include "plan/fitted_grouped.inc"

}  // namespace

// The sweeps have no norm, so no feature may tell of one.
std::array<float, kGroupedFeatures> grouped_features_of(const Plan& plan, const Shape& shape, const Estimate& e) {
  const KernelInfo& kernel = plan.info();
  const Format& format = *shape.format;
  const double total = e.product();
  const auto part = [&](double microseconds) { return static_cast<float>(4 * microseconds / total - 2); };
  const double fill = e.tiles / e.sms;
  const double blocks = std::min(std::ceil(1.0 * plan.blocks / e.sms), 1.0 * e.resident);  // on an SM at once
  const double bytes_in_flight =
      blocks * std::min(e.in_flight, e.steps * e.load) * plan.rows * plan.step().weight_bytes();
  // clang-format off
  return {
      part(e.limits[kTensorCores]), part(e.limits[kIntake]), part(e.limits[kL2]), part(e.limits[kDram]), part(e.limits[kLatency]),
      part(e.limits[kOneWarpgroup]), ratio(total / 60), ratio(fill / 4), 4 * ratio(fill / e.load), ratio(blocks),
      ratio(e.load / blocks / 2), flag(e.load > blocks), flag(e.resident > blocks), flag(plan.blocks_per_sm == 0),
      static_cast<float>(3 * blocks * plan.shared_bytes / kHopperSharedBytes - 2), ratio(blocks * plan.threads / 512),
      2 * ratio(bytes_in_flight / 1e5), ratio(e.steps / e.in_flight / 2), ratio(e.steps / 16), ratio(plan.rows / 128.0),
      ratio(kernel.tokens / 32.0), ratio(shape.m / (e.active * kernel.tokens)),
      2 * ratio(e.tiles / (e.active * plan.row_units * plan.split)),
      ratio(plan.split), ratio(plan.k_partitions), ratio(1.0 * plan.epilogue_warpgroups / plan.k_partitions),
      flag(plan.read_once != 0), flag(plan.late_trigger != 0), flag(kernel.persistent()), flag(plan.narrow()),
      flag(plan.output != Output::kGeneral), flag(plan.rows % kGroupRows != 0), flag(!shape.grouping.sorted),
      flag(shape.grouping.gathers), ratio(plan.share_weight), flag(format.quantizes_x()), flag(format.is_dequantized()), flag(format.is_promoted()),
      flag(format.is_microscaled()), ratio(format.weight.bits / 8.0), flag(kernel.family == Family::kUpright),
      flag(plan.quantizes_results),
  };
  // clang-format on
}

void set_grouped_price(Plan& plan, const Shape& shape, const Device& device) {
  const Estimate e = estimate(plan, shape, device);
  // No portable kernel has been timed for the fit, and none should win where another can run.
  const double factor = plan.info().family == Family::kPortable
                            ? 2.5
                            : correction(grouped_features_of(plan, shape, e), kFirst, kMiddle, kLast);
  plan.predicted_us = e.staging + factor * e.product();
  plan.premium_us = plan.info().host().premium_in_a_layer(plan, shape, device);
}

}  // namespace hotgemm
