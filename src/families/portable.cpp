// The host's side of kernels/sm80/portable.cuh.
#include "kernels/sm80/portable.h"

#include <algorithm>

#include "families/family.h"

namespace hotgemm {
namespace {

PortableShape shape_of(const KernelInfo& kernel) { return portable_shape(*kernel.format, kernel.rows, kernel.tokens); }

class Portable : public FamilyHost {
 public:
  [[nodiscard]] std::string_view name() const override { return "portable"; }
  [[nodiscard]] bool takes(const Shape& /*shape*/, const Device& /*device*/) const override { return true; }

  // Portable tiles round differently from wgmma, and the thin one differently from the square one, so batch invariance
  // allows only one of the three.
  void add_candidates(Search& search, Choice choice) const override {
    const Shape& shape = search.shape;
    if (shape.batch_invariant && (choice.rows < kGroupRows || suits_wgmma_families(shape, search.device))) return;
    choice.band = 8;
    search.add(choice);
    const bool regular = shape.weight_layout == Layout::kKMajor && shape.x_layout == Layout::kKMajor;
    if (regular || shape.format->is_quantized() || shape.format->terms() > 1) return;
    choice.gather = 1;
    search.add(choice);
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
    if (plan.cluster() > 1) return "portable has no clusters";
    const PortableShape layout = shape_of(plan.info());
    if (usable_sms(shape, device) < device.sms) plan.blocks = std::min(plan.blocks, shape.sm_limit);
    plan.stages = layout.stages;
    plan.threads = layout.threads();
    plan.shared_bytes = layout.shared_bytes();
    return nullptr;
  }

  [[nodiscard]] bool reads_in_place(const Choice& choice, const Shape& shape, Layout /*layout*/,
                                    bool /*is_weight*/) const override {
    return choice.gather != 0 && !shape.format->is_quantized();
  }

  // The fit is left out: this family has few plans to choose among, and mostly runs on cards that the fit has not seen.
  [[nodiscard]] Pace pace(const Plan& plan, const Shape& /*shape*/) const override {
    const PortableShape layout = shape_of(plan.info());
    Pace pace{1.0 * plan.rows / kGroupRows, mma_sync_clocks(plan.info()), (layout.stages - 1.0) * layout.k_partitions};
    pace.tail_us = 1.5;
    pace.fitted = false;
    return pace;
  }

  void launch(const Call& call, const Operands& operands) const override {
    const PortableParams params{operands.weight, operands.x, operands.inner_scales, make_scheduler(call),
                                make_epilogue(call, operands)};
    launch_product(call, &params);
  }
};

}  // namespace

const FamilyHost& portable_host() {
  static const Portable host;
  return host;
}

}  // namespace hotgemm
