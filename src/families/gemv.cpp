// The host's side of kernels/sm90/gemv.cuh.
#include "kernels/sm90/gemv.h"

#include <algorithm>
#include <climits>
#include <cmath>
#include <set>

#include "families/ring.h"

namespace hotgemm {
namespace {

constexpr int kMostBlockSteps = 64;         // whose digits leave room for a ring
constexpr double kClocksPerGroup = 335;     // of an SM, for a step of 64 rows
constexpr double kClocksPerWarp = 450;      // for a step, however idle the SM
constexpr double kSlowLoadLatencyUs = 1.5;  // while the previous product is still streaming
constexpr int kEntryBytes = 8;              // of a row's scales in one step, at groups of 128

// These products are so short that their neighbours decide which plan is best. So the constants of the price were
// fitted on whole layers, which the correction's sweeps do not time.
constexpr double kPrologueLapUs = 0.62;
constexpr double kClusterUs = 0.45, kLargeClusterUs = 0.25;  // a cluster of more than two pays both
constexpr double kAllSmsUs = 1.6;                            // the next kernel starts soonest on SMs that are left free
constexpr double kSharedSmUs = 0.65;                         // for blocks of this product that run side by side
constexpr double kOverHalfAnSmUs = 0.55;                     // of shared memory, in a layer of experts
constexpr double kPreloadGain = 0.41, kMostPreloadUs = 8;    // of what the rings load before the wait

int row_warps(const Choice& choice) { return choice.rows / kWarpRows; }
int consumer_warps(const Choice& choice) { return row_warps(choice) * choice.k_partitions; }
int block_steps(const Choice& choice, const Shape& shape) { return ceil_div(choice.steps(shape.k), choice.split); }
int reduction_bytes(const Choice& choice) {
  return choice.split * choice.k_partitions * choice.rows * kGemvPartialBytes;
}

int reached_sms(const Choice& choice, const Shape& shape, const Device& device) {
  return std::max(std::min(device.clusters.at(choice.split) * choice.split, usable_sms(shape, device)), 1);
}

// Round numbers, and those that give each SM one block or two. In a layer of experts, m counts the slots.
std::set<int> rows_to_try(const Search& search, const Choice& choice) {
  std::set<int> rows{32, 64, 128, 256};
  for (const int per_sm : {1, 2}) {
    const int tiles = per_sm * reached_sms(choice, search.shape, search.device) / choice.split / search.shape.m;
    for (const int granule : {16, 32}) rows.insert(round_up(ceil_div(search.shape.n, std::max(tiles, 1)), granule));
  }
  return rows;
}

// Only the shortest tiles may leave half the SMs idle, and only tall, unsplit ones may give each more than four blocks.
bool has_useful_grid(const Search& search, const Choice& choice) {
  const double blocks = 1.0 * search.shape.m * search.row_tiles(choice) * choice.split;
  if (2 * blocks < search.sms - 4) return choice.rows <= std::max(narrow_row_granule(search.shape), 32);
  return blocks <= 4 * search.sms + 2 || (choice.split == 1 && choice.rows >= 128);
}

// A ring that takes a part of an SM leaves room for another block, or for the next kernel's.
void add_rings(Search& search, Choice choice) {
  const int steps = block_steps(choice, search.shape), partitions = choice.k_partitions;
  const int extras = kHeaderBytes + reduction_bytes(choice) + steps * kDigitStepBytes;
  const int needed = std::clamp(round_up(steps, partitions), 2, kMaxStages);
  const int fewest = std::min(std::max(2 * partitions, 3), steps);
  int previous_stages = 0;
  for (const int kilobytes : {55, 74, 112, 150, 226}) {
    const int room = (kilobytes * 1024 - extras) / step_layout(choice, search.shape).bytes;
    choice.stages = std::min(room / partitions * partitions, needed);
    if (choice.stages >= fewest && choice.stages != previous_stages) search.add(choice);
    previous_stages = choice.stages;
  }
}

class Gemv : public FamilyHost {
 public:
  [[nodiscard]] std::string_view name() const override { return "gemv"; }

  // It uses no wgmma, but only Hopper's integer mma is known to be fast enough.
  [[nodiscard]] bool takes(const Shape& shape, const Device& device) const override {
    const bool lone_token = shape.grouping ? !shape.grouping.sorted : shape.batch == 1 && shape.m == 1;
    return lone_token && shape.raw_x_regular && shape.k % 32 == 0 && !shape.batch_invariant &&
           suits_wgmma_families(shape, device);
  }

  void add_candidates(Search& search, Choice choice) const override {
    choice.fused_prologue = choice.read_once = 1;
    for (const int split : {1, 2, 3, 4, 6, 8}) {
      choice.split = split;
      const int steps = block_steps(choice, search.shape);
      if (steps > kMostBlockSteps || (steps < 2 && split > 1)) continue;
      for (const int rows : rows_to_try(search, choice)) {
        choice.rows = rows;
        if (rows > 256 || !has_useful_grid(search, choice)) continue;
        for (choice.k_partitions = 1; choice.k_partitions <= 8; choice.k_partitions *= 2) {
          const bool idles_a_scheduler = consumer_warps(choice) < 4 && 2 * choice.k_partitions <= std::min(steps, 8);
          if (!idles_a_scheduler) add_rings(search, choice);
        }
      }
    }
  }

  void add_grouped_candidates(Search& search, Choice choice) const override { add_candidates(search, choice); }

  const char* complete(Plan& plan, const Shape& shape, const Device& /*device*/) const override {
    if (const char* flaw = complete_ring(plan, shape)) return flaw;
    if (plan.fused_prologue == 0) return "a gemv tile needs its fused_prologue";
    if (plan.share() > 1 || plan.blocks_per_sm != 0) return "a gemv block has one tile, and multicasts nothing";
    if (plan.rows % narrow_row_granule(shape) != 0) return "the weight cannot be cut into tiles of so many rows";
    if (consumer_warps(plan) > kGemvMaxConsumerWarps) return "it needs more warps than there are registers for";
    if (plan.stages % plan.k_partitions != 0) return "each partition of K needs as many stages as the others";
    if (plan.split * plan.k_partitions > plan.steps(shape.k)) return "K is too short for its partitions";
    plan.threads = (consumer_warps(plan) + kGemvProducerWarps) * kWarpThreads;
    plan.reduction_offset = kHeaderBytes + plan.stages * plan.step_bytes;
    plan.fused_x_offset = plan.reduction_offset + reduction_bytes(plan);
    const int64_t digit_bytes = int64_t{block_steps(plan, shape)} * kDigitStepBytes;
    plan.shared_bytes = static_cast<int>(std::min<int64_t>(plan.fused_x_offset + digit_bytes, INT_MAX));
    return nullptr;
  }

  [[nodiscard]] bool may_fuse_prologue(const Choice& /*choice*/, const Shape& /*shape*/) const override { return true; }

  [[nodiscard]] Pace pace(const Plan& plan, const Shape& /*shape*/) const override {
    return {1.0 * plan.rows / kGroupRows, kClocksPerGroup, 1.0 * plan.stages, kClocksPerWarp};
  }

  [[nodiscard]] std::optional<Price> own_price(const Plan& plan, const Shape& shape,
                                               const Device& device) const override {
    const int sms = reached_sms(plan, shape, device), resident = resident_blocks(plan, device);
    const int per_sm = ceil_div(plan.blocks, sms), waves = ceil_div(per_sm, resident), steps = block_steps(plan, shape);
    const double row_step_us =
        (plan.step().weight_bytes() + kEntryBytes) / (kDramEfficiency * device.dram_bytes_per_us);

    // The mainloop takes a soft maximum of its four limits.
    const double dram_us = row_step_us * shape.m * shape.n * plan.steps(shape.k);
    const double sm_us = 1.0 * per_sm * steps * plan.rows / kGroupRows * kClocksPerGroup / kClocksPerUs;
    const double ring_us = kSlowLoadLatencyUs * waves * steps / plan.stages;
    const double warp_us = kClocksPerWarp * waves * ceil_div(steps, plan.k_partitions) / kClocksPerUs;
    double cubes = 0;
    for (const double limit : {dram_us, sm_us, ring_us, warp_us}) cubes += limit * limit * limit;
    const int prologue_laps = waves * ceil_div(steps, kDigitBatch * consumer_warps(plan));
    const double time = std::cbrt(cubes) + kPrologueLapUs * prologue_laps + (plan.split > 1 ? kClusterUs : 0) +
                        (plan.split > 2 ? kLargeClusterUs : 0);

    // In a layer, no plan of another family has come within 5% of this kernel, whatever the correction expects.
    const double head_start = 0.25 * dram_us + 2;
    const double premium = kAllSmsUs * plan.blocks / per_sm / device.sms - head_start;
    if (shape.grouping) {
      return Price{time, premium + (2 * plan.shared_bytes > device.shared_bytes ? kOverHalfAnSmUs : 0)};
    }
    const double preload_us =
        row_step_us * std::min(plan.blocks, sms * resident) * std::min(plan.stages, steps) * plan.rows;
    return Price{time, premium - kPreloadGain * std::min(preload_us, kMostPreloadUs) +
                           (per_sm > 1 && resident > 1 ? kSharedSmUs : 0)};
  }

  void launch(const Call& call, const Operands& operands) const override {
    const Plan& plan = call.plan;
    GemvParams params{make_scheduler(call),
                      Divisor(row_warps(plan)),
                      plan.k_partitions,
                      plan.reduction_offset,
                      {},
                      operands.weight,
                      operands.raw,
                      make_epilogue(call, operands),
                      {}};
    params.mainloop = make_mainloop(call, operands, params.maps);
    launch_product(call, &params);
  }
};

}  // namespace

const FamilyHost& gemv_host() {
  static const Gemv host;
  return host;
}

}  // namespace hotgemm
