// The estimate for a grouped product. The host never sees the routing, so it prices the one that it expects.
#include <algorithm>
#include <cmath>

#include "families/family.h"

namespace hotgemm {
namespace {

// How the slots fall to the experts, where some of them are more popular than others, as in trained models.
class Expectation {
 public:
  explicit Expectation(const Shape& shape) : grouping_(shape.grouping), slots_(shape.m) {}

  // Tiles of so many tokens, over all experts.
  [[nodiscard]] double tiles(int width) const {
    if (!grouping_.sorted) return slots_;
    if (mean() > 6.0 * width) return slots_ / width + grouping_.experts / 2.0;
    double tiles = active();
    for (int full = width; full < std::min(slots_, 20 * mean()); full += width) {
      tiles += grouping_.experts * share_above(full);
    }
    return std::min(tiles, slots_);
  }

  // The experts that have any token.
  [[nodiscard]] double active() const {
    if (!grouping_.sorted) return slots_;
    return std::min(grouping_.experts * (1 - std::pow(1 + kSpread * mean(), -1 / kSpread)), slots_);
  }

 private:
  static constexpr double kSpread = 0.25;  // the variance of an expert's popularity, whose mean is 1

  [[nodiscard]] double mean() const { return slots_ / grouping_.experts; }

  // Of the experts, with a log-normal count.
  [[nodiscard]] double share_above(int count) const {
    const double variance = std::log(1 + 1 / mean() + kSpread);
    return 0.5 * std::erfc((std::log((count + 0.5) / mean()) + variance / 2) / std::sqrt(2 * variance));
  }

  Grouping grouping_;
  double slots_;
};

}  // namespace

Estimate grouped_estimate(const Plan& plan, const Shape& shape, const Device& device) {
  const KernelInfo& kernel = plan.info();
  const Expectation expected(shape);
  const Pace pace = kernel.host().pace(plan, shape);
  Estimate e{false};
  e.sms = usable_sms(shape, device);
  e.resident = resident_blocks(plan, device);
  e.steps = std::ceil(1.0 * plan.steps(shape.k) / plan.split);
  e.in_flight = pace.steps_in_flight;
  const double token_tiles = expected.tiles(plan.unit_tokens()) * plan.share_weight,
               tiles = token_tiles * plan.row_units * plan.split;
  const double at_once = std::min(plan.blocks, e.sms * e.resident), rounds = std::ceil(tiles / at_once);
  e.tiles = tiles;
  e.active = expected.active();
  e.load = std::ceil(tiles / e.sms);
  const double narrowing =
      kernel.family == Family::kWide
          ? std::max(kWideGranule * expected.tiles(kWideGranule) / (kernel.tokens * token_tiles), 64.0 / kernel.tokens)
          : 1;
  const double weight = 1.0 * std::min(plan.rows, shape.n) * plan.step().weight_bytes();
  const double x = shape.m / token_tiles * plan.step().x_bytes();
  const double dram_bytes = expected.active() * shape.n * plan.steps(shape.k) * plan.step().weight_bytes();
  const double tile_tail = kernel.persistent() ? 0.3 : 0.35 + 0.002 * kernel.tokens;
  e.limits[kTensorCores] = e.load * e.steps * pace.groups * pace.clocks_per_group * narrowing / kClocksPerUs;
  e.limits[kIntake] = e.load * e.steps * (weight + x) / kIntakeBytesPerClock / kClocksPerUs;
  e.limits[kL2] = 0.7 * tiles * e.steps * (weight / plan.share_weight + x) / kL2BytesPerUs;  // GPCs merge some reads
  e.limits[kDram] = dram_bytes / (kDramEfficiency * device.dram_bytes_per_us);
  e.limits[kLatency] = rounds * e.steps / e.in_flight * kLoadLatencyUs;
  e.limits[kOneWarpgroup] =
      rounds * (e.steps / plan.k_partitions * pace.warpgroup_clocks * narrowing / kClocksPerUs + tile_tail);
  e.tail = pace.tail_us + (plan.split > 1 ? 0.3 : 0);
  if (plan.scratch.prepared_x) e.staging = staging_us(plan.scratch.prepared_x.bytes, device.dram_bytes_per_us);
  return e;
}

}  // namespace hotgemm
