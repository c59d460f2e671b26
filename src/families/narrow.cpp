// The host's side of kernels/sm90/narrow.cuh. To users, these are swapped tiles.
#include <algorithm>

#include "families/swapped.h"

namespace hotgemm {
namespace {

// How many groups of 64 rows a step is worth, to the busiest of an SM's four warp schedulers.
double busiest_groups(const Choice& choice) {
  return 1.0 * ceil_div(choice.rows / kWarpRows * choice.k_partitions, 4) / choice.k_partitions;
}

// Four partitions of 48 rows give each scheduler three warps in place of four. Other short tiles were no faster in a
// sweep, and those of fewer rows read so much more of x that they lost up to 20%. A block that quantizes x for itself
// loses more than that tile gains.
bool has_useful_rows(const Choice& choice, const Shape& shape) {
  if (choice.rows % kGroupRows == 0) return true;
  if (choice.fused_prologue != 0 && shape.format->quantizes_x()) return false;
  return choice.rows == 3 * kWarpRows && choice.k_partitions == 4;
}

class Narrow : public Swapped {
 public:
  // Without wgmma, batch invariance is left to the portable family.
  [[nodiscard]] bool takes(const Shape& shape, const Device& device) const override {
    return suits_tma_families(shape, device) && (device.has(kWgmma) || !shape.batch_invariant);
  }

  const char* complete(Plan& plan, const Shape& shape, const Device& device) const override {
    return plan.share() > 1 ? "a narrow tile multicasts nothing" : Swapped::complete(plan, shape, device);
  }

  [[nodiscard]] bool may_fuse_prologue(const Choice& choice, const Shape& shape) const override {
    return can_fuse_prologue(choice.info().tokens) && shape.x_rows() == 1 && shape.prepared && shape.raw_x_regular;
  }

  [[nodiscard]] Pace pace(const Plan& plan, const Shape& /*shape*/) const override {
    const double clocks = 2 * mma_sync_clocks(plan.info());  // see narrow_step
    return {busiest_groups(plan), clocks, steps_in_a_ring(plan), clocks + pause_between_steps(plan.info())};
  }

 protected:
  [[nodiscard]] int max_warpgroups(const KernelInfo& kernel) const override {
    return narrow_max_warpgroups(kernel.tokens, kernel.grouped);
  }

  // More warps finish a fused prologue sooner. They also keep two blocks of one wave off the same SM, where
  // dequantizing to 16 bits would take twice as long while other SMs idle.
  void add_with_ring(Search& search, Choice choice) const override {
    if (!has_useful_rows(choice, search.shape)) return;
    if (choice.fused_prologue == 0) return search.add(choice);
    if (!search.shape.format->quantizes_x() && search.is_one_wave(choice)) {
      choice.epilogue_warpgroups = std::max(choice.epilogue_warpgroups, 4 / choice.row_groups());
      return search.add(choice);
    }
    search.add(choice);
    choice.epilogue_warpgroups *= 2;
    if (choice.epilogue_warpgroups <= 4) search.add(choice);
  }
};

}  // namespace

const FamilyHost& narrow_host() {
  static const Narrow host;
  return host;
}

}  // namespace hotgemm
