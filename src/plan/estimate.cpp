#include "plan/estimate.h"

#include <algorithm>
#include <cmath>
#include <map>

#include "families/family.h"

namespace hotgemm {
namespace {

constexpr double kLaunchUs = 2.8;
constexpr double kShortestWgmma = 32;  // clocks

// The card's power limit, as the amount of each resource that would use it up in a microsecond.
constexpr double kPoweredTensorClocks = 1650;  // on every SM
constexpr double kPoweredL2Bytes = 6e7;
constexpr double kPoweredDramBytes = 1.05e7;

// A thread's registers come from the compiled kernels, since no formula foresees them and eight more can cost an SM a
// block.
int registers_of(const Choice& choice) {
  static const auto by_kernel = [] {
    const std::map<std::string_view, int> by_name{
#include "plan/registers.inc"
    };
    std::array<int, kCatalog.size()> counts{};
    std::transform(kCatalog.begin(), kCatalog.end(), counts.begin(), [&](const KernelInfo& kernel) {
      const auto found = by_name.find(name_of(kernel));
      return found != by_name.end() ? found->second : (kernel.persistent() ? 168 : 128);
    });
    return counts;
  }();
  return by_kernel.at(choice.kernel);
}

int mmas_in_a_step(const Format& format) { return 4 * (format.terms() > 1 ? 6 : format.step().x_slabs); }

// A GPC merges its SMs' simultaneous requests for one line. Without clusters, neighbouring blocks tend to share a GPC.
double unmerged_share(const Plan& plan) {
  if (plan.cluster() == 1) return plan.in_order != 0 ? 0.4 : 0.52;
  return plan.share() == 1 ? 0.65 : 0.9;
}

// Tiles that do not come in fours along the tokens cover a GPC unevenly.
bool merges_unreliably(const Plan& plan) {
  return plan.cluster() == 1 && plan.token_units > 2 && plan.token_units % 4 != 0;
}

// The share of sixteen consecutive blocks' reads that is left if a GPC merges all that it can.
double distinct_in_a_gpc(const Plan& plan, double weight_bytes, double x_bytes) {
  const int units = std::min(16 / plan.cluster(), plan.units);
  const int across = std::min({plan.band, plan.token_units, units});
  const double along = (units + across - 1.0) / across;
  const double distinct = along * plan.share_x * weight_bytes + across * plan.share_weight * x_bytes;
  return std::min(distinct / (units * plan.share() * (weight_bytes + x_bytes)), 1.0);
}

double tail_of_a_tile(const Plan& plan, const Shape& shape, const Pace& pace) {
  const double outputs = 1.0 * plan.rows * std::min(plan.info().tokens, round_up(shape.m, 8));
  if (plan.output != Output::kGeneral) return outputs * (plan.output == Output::kPlain ? 2e-5 : 5e-5);
  const double per_output = (shape.output == Output::kPlain ? 1.5e-4 : 2.5e-4) * pace.epilogue_padding;
  const double reducing = plan.split * plan.k_partitions > 1 ? 0.3 + outputs * plan.k_partitions * 7e-5 : 0;
  return reducing + outputs * per_output / plan.split / std::sqrt(plan.epilogue_warpgroups);
}

}  // namespace

// A warp scheduler has 512 registers for each lane, and a block takes 1 KB of shared memory beyond its own.
int resident_blocks(const Plan& plan, const Device& device) {
  const int warps = 4 * std::min(512 / registers_of(plan), 16);
  const int by_memory = (device.shared_bytes + 1024) / (plan.shared_bytes + 1024);
  return std::max(std::min(warps / (plan.threads / kWarpThreads), by_memory), 1);
}

double wgmma_clocks(const KernelInfo& kernel) {
  const Format& format = *kernel.format;
  return mmas_in_a_step(format) * std::max(kernel.tokens / 2.0, kShortestWgmma) + 0.2 * format.weight.dequantize_clocks;
}

// fp8 is widened to fp16 there.
double mma_sync_clocks(const KernelInfo& kernel) {
  const Format& format = *kernel.format;
  return format.weight.dequantize_clocks + 1.0 * mmas_in_a_step(format) * kernel.tokens * (format.is_fp8() ? 2.2 : 0.9);
}

double pause_between_steps(const KernelInfo& kernel) {
  if (kernel.format->is_dequantized()) return 250;
  if (!kernel.format->is_promoted()) return 40;
  return 150 + kernel.tokens * (kernel.format->has_blocks() ? 1.5 : 1);
}

double Estimate::product() const {
  double sum = 0;  // a soft maximum, since limits that come close do not overlap perfectly
  for (const double limit : limits) sum += limit * limit * limit * limit * limit * limit;
  return kLaunchUs + std::cbrt(std::sqrt(sum)) + tail;
}

const char* Estimate::tightest_limit() const {
  constexpr std::array<const char*, kLimits> kNames{
      "the tensor cores",     "an SM's intake",  "L2", "DRAM", "the loads' latency",
      "one warpgroup's pace", "the card's power"};
  const auto* tightest = std::max_element(limits.begin(), limits.end());
  return *tightest < kLaunchUs ? "the launch itself" : kNames.at(tightest - limits.begin());
}

Estimate estimate(const Plan& plan, const Shape& shape, const Device& device) {
  if (shape.grouping) return grouped_estimate(plan, shape, device);
  const KernelInfo& kernel = plan.info();
  const Geometry step = plan.step();
  const int steps = plan.steps(shape.k);
  const double tiles = 1.0 * plan.units * plan.cluster();
  const Pace pace = kernel.host().pace(plan, shape);
  Estimate e{pace.fitted};
  e.resident = resident_blocks(plan, device);
  // Large clusters strand SMs. Where an SM takes several blocks, they strand no more than clusters of three do.
  const auto reached = [&](int cluster) { return device.clusters.at(cluster) * cluster; };
  e.sms = std::min(usable_sms(shape, device), std::max(reached(plan.cluster()), e.resident > 1 ? reached(3) : 0));
  e.load = std::ceil(tiles / e.sms);
  e.steps = std::ceil(1.0 * steps / plan.split);
  e.in_flight = pace.steps_in_flight;

  const double waves = std::ceil(e.load / e.resident);
  const double groups = pace.groups;
  const double weight = 1.0 * std::min(plan.rows, shape.n) * step.weight_bytes();
  const double x = 1.0 * std::min(kernel.tokens, shape.m) * step.x_bytes();
  const double all_weights = 1.0 * shape.n * step.weight_bytes() * (shape.weight_batched ? shape.batch : 1);
  const double all_x = 1.0 * shape.m * step.x_bytes() * (shape.x_batched ? shape.batch : 1);
  const double dram_rate = kDramEfficiency * device.dram_bytes_per_us;
  const double operand_bytes = steps * (all_weights + all_x);
  const double dram_bytes =
      operand_bytes + (shape.output == Output::kAdded ? 3.0 : 1.0) * shape.batch * shape.m * shape.n;
  const double requested_bytes = tiles * e.steps * (weight / plan.share_weight + x / plan.share_x);
  const double l2_bytes = operand_bytes + std::max(requested_bytes - operand_bytes, 0.0) * unmerged_share(plan);
  const double gathering = plan.gather != 0 ? (weight + x) / 4 : 0;

  e.reread = ((plan.token_units > 1 ? all_weights : 0) + (plan.row_units > 1 ? all_x : 0)) / (all_weights + all_x);
  e.distinct = distinct_in_a_gpc(plan, weight, x);
  if (e.load == 1 && merges_unreliably(plan)) e.unmerged = requested_bytes / kL2BytesPerUs;
  e.limits[kTensorCores] =
      e.load * e.steps * (groups * pace.clocks_per_group / device.tuning.tensor_rate + gathering) / kClocksPerUs;
  e.limits[kIntake] = e.load * e.steps * (weight + x) / kIntakeBytesPerClock / kClocksPerUs;
  e.limits[kL2] = l2_bytes / kL2BytesPerUs;
  e.limits[kDram] = dram_bytes / dram_rate;
  e.limits[kLatency] = waves * e.steps / e.in_flight * kLoadLatencyUs;
  e.limits[kOneWarpgroup] = waves * e.steps / plan.k_partitions * pace.warpgroup_clocks / kClocksPerUs;
  // Rows and tokens past the edge are zeros or unchanging, and draw less power than real ones.
  const double real_share =
      1.0 * shape.batch * shape.m * shape.n * plan.split / (tiles * groups * kGroupRows * kernel.tokens);
  const double tensor_clocks = tiles * e.steps * groups * pace.clocks_per_group * (0.3 + 0.7 * real_share) / device.sms;
  e.limits[kPower] = tensor_clocks / kPoweredTensorClocks + l2_bytes / kPoweredL2Bytes + dram_bytes / kPoweredDramBytes;
  e.tail = waves * tail_of_a_tile(plan, shape, pace) + pace.tail_us;
  if (plan.share() > 1) e.tail += 0.2 * std::log2(plan.cluster());  // its blocks wait for each other at both ends
  if (plan.in_order != 0) e.tail += 0.7;
  if (plan.fused_prologue != 0) e.tail += waves * (0.3 + 0.015 * shape.k / plan.threads);
  for (const Region& region : {plan.scratch.prepared_x, plan.scratch.relaid_x, plan.scratch.relaid_weight}) {
    if (region) e.staging += staging_us(region.bytes, dram_rate);
  }
  return e;
}

}  // namespace hotgemm
