// The host's side of kernels/pipeline/persistent.cuh, which wide and upright build on.
#pragma once

#include <algorithm>

#include "families/ring.h"
#include "kernels/pipeline/persistent.h"

namespace hotgemm {

class Persistent : public FamilyHost {
 public:
  const char* complete(Plan& plan, const Shape& shape, const Device& device) const final {
    if (const char* flaw = complete_ring(plan, shape)) return flaw;
    if (plan.split > 1 || plan.k_partitions > 1) return "a persistent block does not divide K";
    if (shape.grouping && plan.stages >= kQueuedTiles) return "the ring is deeper than the queue of tiles";
    const int clusters = std::min(device.clusters.at(plan.share()), usable_sms(shape, device) / plan.share());
    plan.blocks = std::min(plan.units, clusters) * plan.share();
    plan.threads = kPersistentThreads;
    plan.shared_bytes = kHeaderBytes + plan.stages * plan.step_bytes;
    return complete_epilogue(plan, shape, device);
  }

  void launch(const Call& call, const Operands& operands) const final {
    const Plan& plan = call.plan;
    PersistentParams params{
        make_scheduler(call), plan.output, plan.staged_pieces, {}, operands.x, make_epilogue(call, operands), {}, {}};
    params.mainloop = make_mainloop(call, operands, params.maps);
    if (plan.output != Output::kGeneral) params.out_map = make_out_map(call);
    params.claimed = call.dispatch.claimed;
    params.out_scales = call.dispatch.out_scales;
    params.out_scale_pitch = call.dispatch.out_scale_pitch;
    launch_product(call, &params);
  }

 protected:
  // Chooses the plan's output, and adds the shared memory that it needs.
  virtual const char* complete_epilogue(Plan& plan, const Shape& shape, const Device& device) const = 0;

  [[nodiscard]] static bool is_worth_adding(const Search& search, const Choice& choice) {
    return !search.narrower_kernel_suffices(choice) && (!search.shape.batch_invariant || search.invariant_split() == 1);
  }

  [[nodiscard]] static int most_stages(const Search& search, const Choice& choice, int reserved_bytes = 0) {
    return (search.device.shared_bytes - kHeaderBytes - reserved_bytes) / step_layout(choice, search.shape).bytes;
  }

  static void add_grouped_traversals(Search& search, Choice choice) {
    choice.x_by_tma = search.shape.grouping.gathers ? 0 : 1;
    const bool crowded = search.shape.m >= 32 * search.shape.grouping.experts;
    for (choice.share_weight = 1; choice.share_weight <= (crowded ? 2 : 1); ++choice.share_weight) {
      for (choice.read_once = 0; choice.read_once <= 1; ++choice.read_once) search.add(choice);
    }
  }

  // A warpgroup pauses `pauses` times in a step, for `pause` clocks each.
  [[nodiscard]] static Pace pace_with(const Plan& plan, double pauses, double pause) {
    const double groups = 1.0 * plan.rows / kGroupRows, clocks = wgmma_clocks(plan.info());
    return {groups, clocks, steps_in_a_ring(plan), groups / kPersistentGroups * clocks + pauses * pause};
  }
};

}  // namespace hotgemm
