#include "families/swapped.h"

#include <algorithm>
#include <climits>

namespace hotgemm {
namespace {

// A tile's rows are a multiple of this.
int row_granule(const Choice& choice, const Shape& shape) {
  if (choice.narrow() && !shape.grouping) return narrow_row_granule(shape);
  if (shape.format->is_dequantized() || shape.weight_layout != Layout::kKMajor) return kGroupRows;
  return shape.format->has_blocks() ? 16 : 8;  // a lane's two rows must share a scale
}

int reduction_bytes(const Choice& choice) {
  const int fragments = round_up(choice.info().tokens / 8, choice.split);
  return fragments * choice.row_groups() * choice.k_partitions * kPatchBytes;
}

constexpr int kMostFusedXBytes = 32 * 1024;

int64_t fused_x_bytes(const Choice& choice, const Shape& shape) {
  if (choice.fused_prologue == 0) return 0;
  return int64_t{ceil_div(choice.steps(shape.k), choice.split)} * choice.step().x_bytes();
}

// The rows of a tile that give each SM one block, or 0 if those are whole groups or no tile can have them.
int evenly_dealt_rows(const Search& search, const Choice& choice) {
  const Shape& shape = search.shape;
  const int clusters = std::min(search.device.clusters.at(choice.split), search.sms / choice.split);
  const int row_tiles = clusters / (shape.grouping ? shape.m : search.token_tiles(choice)) / shape.batch;
  if (row_tiles == 0 || shape.n / row_tiles > 256) return 0;
  const int rows = round_up(ceil_div(shape.n, row_tiles), row_granule(choice, shape));
  return rows < 16 || rows > 256 || rows % kGroupRows == 0 ? 0 : rows;
}

bool is_sensible(const Search& search, const Choice& choice) {
  const double blocks = search.tiles(choice) * choice.split;
  const int token_tiles = search.token_tiles(choice);
  if (search.shape.batch_invariant) {
    const bool as_wide_as_needed = token_tiles == 1 || choice.info().tokens >= 64;
    return choice.split == search.invariant_split() && (as_wide_as_needed || blocks <= 4 * search.sms);
  }
  if (choice.info().tokens < 40 && token_tiles > 20) return false;
  if (token_tiles == 1 && choice.split == 1) return true;
  return blocks <= (token_tiles == 1 ? 4 : 2) * search.sms &&
         2 * choice.split <= std::max(choice.steps(search.shape.k), 2);
}

// A block goes on to further tiles only if it is alone with each, and if each starts with the first partition of K.
const char* complete_grouped(Plan& plan, const Shape& shape, const Device& device) {
  if (plan.reduction_buffer == 0) return "a grouped product needs a reduction_buffer";
  if (plan.blocks_per_sm == 0) return nullptr;
  if (plan.split > 1) return "blocks that go through several tiles cannot split K";
  if (plan.steps(shape.k) % plan.k_partitions != 0) return "k_partitions must divide the steps of K";
  plan.blocks = std::min(plan.blocks, usable_sms(shape, device) * plan.blocks_per_sm);
  return nullptr;
}

}  // namespace

void Swapped::add_grouped_candidates(Search& search, Choice choice) const {
  const Shape& shape = search.shape;
  const bool lone = !shape.grouping.sorted, invariant = shape.batch_invariant;
  if (invariant ? !keeps_invariance(choice.info()) : lone && choice.info().tokens > 8) return;
  choice.reduction_buffer = choice.read_once = 1;
  const int most_split = lone && !invariant ? 4 : 1,
            most_partitions = shape.format->is_quantized() && !invariant ? 4 : 1,
            fuses = may_fuse_prologue(choice, shape) && !invariant ? 1 : 0;
  for (choice.split = 1; choice.split <= most_split; choice.split *= 2) {
    for (const int rows : {64, 128, 192, 256, lone ? evenly_dealt_rows(search, choice) : 0}) {
      if (rows == 0 || rows > round_up(shape.n, kGroupRows)) continue;
      choice.rows = rows;
      if (choice.split > 1 && shape.m * search.row_tiles(choice) * choice.split > 3 * search.sms) continue;
      for (choice.k_partitions = 1; choice.k_partitions <= most_partitions; choice.k_partitions *= 2) {
        for (choice.fused_prologue = 0; choice.fused_prologue <= fuses; ++choice.fused_prologue) {
          add_grouped_rings(search, choice);
        }
      }
    }
  }
}

// An SM has room for `share` such blocks. One of those places may be left to the next kernel.
void Swapped::add_grouped_rings(Search& search, Choice choice) const {
  const Shape& shape = search.shape;
  const int turns = choice.k_partitions, step_bytes = step_layout(choice, shape).bytes;
  const int tile_stages = std::max(round_up(ceil_div(choice.steps(shape.k), choice.split), turns), 2 * turns);
  const double lone_blocks = 1.0 * shape.m * search.row_tiles(choice) * choice.split;
  const int64_t extras = kHeaderBytes + reduction_bytes(choice) + fused_x_bytes(choice, shape);
  if (fused_x_bytes(choice, shape) > kMostFusedXBytes) return;
  int previous_stages = 0;
  for (int share = 1; share <= 4; ++share) {
    // Each block takes 1 KB beyond its own, and the small kernels around the product need a little.
    const int room = (search.device.shared_bytes - 1024) / share - 1024 - static_cast<int>(extras);
    const int stages = std::min(room / step_bytes, kMaxStages) / turns * turns;
    if (stages < 2 * turns) return;
    choice.epilogue_warpgroups = share == 1 ? epilogue_warpgroups_for(choice) : turns;
    choice.stages = std::min(stages, tile_stages);
    choice.blocks_per_sm = 0;
    if (!shape.grouping.sorted && choice.stages != previous_stages) search.add_with_either_trigger(choice);
    previous_stages = choice.stages;
    choice.stages = stages;
    for (choice.blocks_per_sm = std::max(share - 1, 1); choice.blocks_per_sm <= share; ++choice.blocks_per_sm) {
      const bool repeats_the_above = !shape.grouping.sorted && lone_blocks <= search.sms * choice.blocks_per_sm;
      if (!repeats_the_above) search.add_with_either_trigger(choice);
    }
  }
}

void Swapped::add_candidates(Search& search, Choice choice) const {
  const Shape& shape = search.shape;
  if (search.narrower_kernel_suffices(choice) || (shape.batch_invariant && !keeps_invariance(choice.info()))) return;
  for (const int split : {1, 2, 3, 4, 6, 8}) {
    choice.split = split;
    for (const int rows : {64, 128, 192, 256, evenly_dealt_rows(search, choice)}) {
      if (rows == 0 || rows > round_up(shape.n, kGroupRows)) continue;
      choice.rows = rows;
      if (!is_sensible(search, choice)) continue;
      for (const Choice& each : search.traversals(choice)) add_k_partitions(search, each);
    }
  }
}

void Swapped::add_k_partitions(Search& search, Choice choice) const {
  const Shape& shape = search.shape;
  if (choice.share() > 1 && choice.info().tokens < 32) return;
  if (choice.share() > 1 && choice.cluster() > 4 && !search.suits_large_clusters(choice)) return;
  // Dequantizing and promotion leave the tensor cores idle, unless another warpgroup has work ready.
  const int most = shape.format->is_quantized() && !shape.batch_invariant ? 4 : 1;
  // Under batch invariance, the order of a norm's sum must not follow from the plan, and so from M.
  const int fuses = may_fuse_prologue(choice, shape) && !shape.batch_invariant ? 1 : 0;
  for (choice.k_partitions = 1; choice.k_partitions <= most; choice.k_partitions *= 2) {
    for (choice.fused_prologue = 0; choice.fused_prologue <= fuses; ++choice.fused_prologue) add_rings(search, choice);
  }
}

// A ring that takes a half or a third of an SM leaves room for other blocks, or for the next kernel's.
void Swapped::add_rings(Search& search, Choice choice) const {
  const Shape& shape = search.shape;
  if (fused_x_bytes(choice, shape) > kMostFusedXBytes) return;
  const int step_bytes = step_layout(choice, shape).bytes, turns = choice.k_partitions;
  const int needed = std::clamp(round_up(ceil_div(choice.steps(shape.k), choice.split), turns), 2 * turns, kMaxStages);
  choice.reduction_buffer = reduction_bytes(choice) <= 16 * 1024 ? 1 : 0;
  const auto extras =
      static_cast<int>(fused_x_bytes(choice, shape)) + choice.reduction_buffer * reduction_bytes(choice);
  // Leaves 2 KB, so that the next call's prepare kernel fits on the SM.
  const int whole = search.device.shared_bytes - (shape.prepared ? 2048 : 0);
  int previous_stages = 0;
  for (const int budget : {55 * 1024, 74 * 1024, 112 * 1024, whole}) {
    const bool alone = budget == whole;
    choice.stages = std::min((budget - kHeaderBytes - extras) / step_bytes / turns * turns, needed);
    const bool too_shallow = !alone && choice.stages < std::min(budget < 74 * 1024 ? 5 : 3, needed);
    if (choice.stages == previous_stages || too_shallow) continue;
    choice.epilogue_warpgroups = alone ? epilogue_warpgroups_for(choice) : turns;
    add_with_ring(search, choice);
    previous_stages = choice.stages;
  }
}

// The epilogue warpgroups that finish a block's share of the tile in one batch each, as far as registers allow.
int Swapped::epilogue_warpgroups_for(const Choice& choice) const {
  const int most = max_warpgroups(choice.info()) / choice.row_groups();
  int warpgroups = choice.k_partitions;
  while (2 * warpgroups <= most && 32 * warpgroups * choice.split < choice.info().tokens) warpgroups *= 2;
  return warpgroups;
}

int Swapped::max_warpgroups(const KernelInfo& kernel) const {
  return swapped_max_warpgroups(*kernel.format, kernel.tokens, kernel.grouped);
}

const char* Swapped::complete(Plan& plan, const Shape& shape, const Device& device) const {
  if (const char* flaw = complete_ring(plan, shape)) return flaw;
  const int warpgroups = plan.row_groups() * plan.epilogue_warpgroups, turns = plan.k_partitions;
  if (plan.rows % row_granule(plan, shape) != 0) return "the weight cannot be cut into tiles of so many rows";
  if (warpgroups > max_warpgroups(plan.info())) return "it needs more warpgroups than there are registers for";
  if (plan.epilogue_warpgroups == 3 || plan.epilogue_warpgroups % turns != 0) {
    return "epilogue_warpgroups must be 1, 2 or 4, and a multiple of k_partitions";
  }
  if (plan.stages % turns != 0 || plan.stages < 2 * turns)
    return "each partition of K needs two stages or more, all alike";
  if (plan.split * turns > plan.steps(shape.k)) return "K is too short for its partitions";
  plan.threads = warpgroups * kWarpgroupThreads + producer_warps(*shape.format) * kWarpThreads;
  // wgmma reads 64 rows even of a group that has fewer. Whatever it finds there goes into sums that are dropped.
  const int overhang = (plan.row_groups() * kGroupRows - plan.rows - plan.info().tokens) * 128;
  const int ring = plan.stages * plan.step_bytes + std::max(overhang, 0);
  plan.reduction_offset = plan.reduction_buffer != 0 ? ring : 0;
  plan.fused_x_offset = kHeaderBytes + std::max(ring, plan.reduction_offset + reduction_bytes(plan));
  plan.shared_bytes = static_cast<int>(std::min<int64_t>(plan.fused_x_offset + fused_x_bytes(plan, shape), INT_MAX));
  return shape.grouping ? complete_grouped(plan, shape, device) : nullptr;
}

Pace Swapped::pace(const Plan& plan, const Shape& /*shape*/) const {
  const double clocks = wgmma_clocks(plan.info());
  return {1.0 * plan.row_groups(), clocks, steps_in_a_ring(plan), clocks + pause_between_steps(plan.info())};
}

void Swapped::launch(const Call& call, const Operands& operands) const {
  const Plan& plan = call.plan;
  SwappedParams params{make_scheduler(call),
                       Divisor(plan.row_groups()),
                       plan.k_partitions,
                       plan.epilogue_warpgroups,
                       plan.reduction_offset,
                       {},
                       operands.weight,
                       operands.x,
                       operands.raw,
                       make_epilogue(call, operands),
                       {}};
  params.mainloop = make_mainloop(call, operands, params.maps);
  launch_product(call, &params);
}

const FamilyHost& swapped_host() {
  static const Swapped host;
  return host;
}

}  // namespace hotgemm
