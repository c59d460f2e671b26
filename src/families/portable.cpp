// The host's side of kernels/sm80/portable.cuh.
#include "kernels/sm80/portable.h"

#include <algorithm>
#include <climits>

#include "families/family.h"
#include "launch/kernels.h"

namespace hotgemm {
namespace {

PortableShape shape_of(const KernelInfo& kernel) { return portable_shape(*kernel.format, kernel.rows, kernel.tokens); }

int runs_per_token(int columns) { return ceil_div(columns, kSumSlicesRun); }

// The product's kernel leaves each slice's scaled sums in scratch, with the weight's rows in their own order.
void launch_split(const Call& call, PortableParams params) {
  const Shape& shape = call.shape;
  const Region& region = call.plan.scratch.slices;
  const int64_t pitch = region.row_bytes / 4;
  const Matrix slices{call.scratch + region.offset, HOTGEMM_F32, shape.m * pitch, pitch, 1};
  const int columns = shape.gated ? shape.n / 2 : shape.n, runs = shape.m * runs_per_token(columns);
  const SumSlicesParams sum{slices, call.plan.split, columns, runs, Divisor(runs_per_token(columns)), params.epilogue};

  EpilogueParams& e = params.epilogue;
  e.out = slices;
  e.addend = e.bias = {};
  e.alpha = 1;
  e.rows = {shape.n};
  e.paired = true;
  e.activation = {};
  launch_product(call, &params);
  const int blocks = call.limited() ? std::min(runs, shape.sm_limit) : runs;
  driver::launch(sum_slices_kernel(), &sum, {blocks, kSumSlicesThreads, 1, 0, call.overlaps()}, call.stream);
}

class Portable : public FamilyHost {
 public:
  [[nodiscard]] std::string_view name() const override { return "portable"; }
  [[nodiscard]] bool takes(const Shape& /*shape*/, const Device& /*device*/) const override { return true; }

  // Portable tiles round differently from wgmma, and so do those that divide K, so batch invariance allows neither mix.
  void add_candidates(Search& search, Choice choice) const override {
    const Shape& shape = search.shape;
    const bool has_rivals = suits_wgmma_families(shape, search.device), thin = choice.rows < kGroupRows;
    if (shape.batch_invariant && (thin || has_rivals)) return;
    // Beside wgmma, a thin tile and a large one are enough.
    if (has_rivals && !thin && choice.rows >= 2 * choice.info().tokens) return;
    choice.band = 8;
    const bool regular = shape.weight_layout == Layout::kKMajor && shape.x_layout == Layout::kKMajor;
    const int most_gather = !regular && shape_of(choice.info()).gathers ? 1 : 0;
    const bool may_split = !has_rivals && !shape.batch_invariant;
    for (const int split : {1, 2, 3, 4, 5, 6, 8}) {
      if (split > 1 && (!may_split || search.tiles(choice) * split > 3 * search.sms || 2 * split > shape.steps()))
        return;
      choice.split = split;
      for (choice.gather = 0; choice.gather <= most_gather; ++choice.gather) search.add(choice);
    }
  }

  void add_grouped_candidates(Search& search, Choice choice) const override {
    const Shape& shape = search.shape;
    // The others come first in the catalog, and what they take does not depend on M.
    const bool others_take_it = !search.plans.empty() && search.plans.front().info().family != Family::kPortable;
    if (shape.batch_invariant && (choice.rows < kGroupRows || others_take_it)) return;
    choice.gather = shape.weight_layout != Layout::kKMajor ? 1 : 0;
    search.add(choice);
  }

  const char* complete(Plan& plan, const Shape& shape, const Device& device) const override {
    if (plan.share() > 1) return "portable multicasts nothing";
    if (plan.split > 1) {
      if (shape.batch > 1 || shape.grouping) return "portable splits K only for a single product";
      if (plan.split > kMostSlices) return "portable splits K into at most 8 slices";
      if (1.0 * shape.m * runs_per_token(shape.n) > INT_MAX / 16) return "the product is too large for a split";
      plan.blocks = plan.units *= plan.split;
    }
    const PortableShape layout = shape_of(plan.info());
    if (usable_sms(shape, device) < device.sms) plan.blocks = std::min(plan.blocks, shape.sm_limit);
    plan.stages = layout.stages();
    plan.threads = layout.threads();
    plan.shared_bytes = layout.shared_bytes();
    return nullptr;
  }

  [[nodiscard]] bool reads_in_place(const Choice& choice, const Shape& /*shape*/, Layout /*layout*/,
                                    bool /*is_weight*/) const override {
    return choice.gather != 0 && shape_of(choice.info()).gathers;
  }

  // The fit is left out: this family has few plans to choose among, and mostly runs on cards that the fit has not seen.
  [[nodiscard]] Pace pace(const Plan& plan, const Shape& shape) const override {
    const KernelInfo& kernel = plan.info();
    const PortableShape layout = shape_of(kernel);
    const double clocks =
        mma_sync_clocks(kernel) + 0.5 * (layout.token_warps - 1) * kernel.format->weight.dequantize_clocks;
    Pace pace{1.0 * plan.rows / kGroupRows, clocks, (layout.stages() - 1.0) * layout.k_partitions / layout.parts};
    // Four warps are one for each scheduler, which then has nothing to hide their latencies with.
    pace.warpgroup_clocks = (layout.threads() == kWarpgroupThreads ? 1.5 : 1) * pace.groups * clocks;
    pace.tail_us = 1.5 + (plan.split > 1 ? 2 + plan.split * (0.3 + 1.5e-6 * shape.m * shape.n) : 0);
    pace.fitted = false;
    return pace;
  }

  void launch(const Call& call, const Operands& operands) const override {
    const PortableParams params{operands.weight, operands.x, operands.inner_scales, make_scheduler(call),
                                make_epilogue(call, operands)};
    call.plan.split > 1 ? launch_split(call, params) : launch_product(call, &params);
  }
};

}  // namespace

const FamilyHost& portable_host() {
  static const Portable host;
  return host;
}

}  // namespace hotgemm
