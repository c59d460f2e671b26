// The host's side of kernels/sm90/upright.cuh.
#include "kernels/sm90/upright.h"

#include "families/persistent.h"

namespace hotgemm {
namespace {

class Upright : public Persistent {
 public:
  [[nodiscard]] std::string_view name() const override { return "upright"; }

  // With one tile a block, the ring may take all shared memory. With more, results need room beside it, so a ring one
  // stage shorter is tried too.
  void add_candidates(Search& search, Choice choice) const override {
    if (search.shape.m <= kGroupRows || !is_worth_adding(search, choice)) return;
    const int most = most_stages(search, choice);
    for (choice.stages = most; choice.stages >= most - (search.is_one_wave(choice) ? 0 : 1); --choice.stages) {
      for (const Choice& each : search.traversals(choice)) search.add(each);
    }
  }

  void add_grouped_candidates(Search& search, Choice choice) const override {
    if (search.shape.m < 8 * search.shape.grouping.experts) return;
    const int most = most_stages(search, choice);
    for (choice.stages = most; choice.stages >= most - 1; --choice.stages) add_grouped_traversals(search, choice);
  }

  [[nodiscard]] double premium_in_a_layer(const Plan& plan, const Shape& shape, const Device& device) const override {
    return plan.quantizes_results ? -staging_us(int64_t{shape.m} * shape.n / 2, device.dram_bytes_per_us) : 0;
  }

  [[nodiscard]] Pace pace(const Plan& plan, const Shape& shape) const override {
    const double pause = shape.format->is_promoted() ? 150 + plan.rows : pause_between_steps(plan.info());
    return pace_with(plan, 1.0 * plan.info().tokens / kRepeatRows, pause);
  }

 protected:
  // What the ring leaves over holds results on their way out.
  const char* complete_epilogue(Plan& plan, const Shape& shape, const Device& device) const override {
    if (shape.output == Output::kGeneral) return "upright has no general epilogue";
    if (shape.gated && !upright_can_gate(plan.rows)) return "the tile is too narrow for a gate";
    if (shape.gated && !shape.halved()) return "an upright tile takes no interleaved gate";
    if (shape.gated && shape.format->has_blocks() && shape.n % plan.rows != 0) {
      return "half of an upright tile must lie in one block of the weight";
    }
    constexpr int kSlotBytes = 4 * kPersistentGroups * kOutPieceBytes;
    plan.output = shape.output;
    plan.staged_pieces = std::clamp((device.shared_bytes - plan.shared_bytes) / kSlotBytes, 1,
                                    upright_pieces(plan.rows, plan.info().tokens));
    if (shape.grouping || plan.blocks < plan.units * plan.share()) plan.shared_bytes += plan.staged_pieces * kSlotBytes;
    plan.quantizes_results = shape.gated && shape.grouping.feeds_fp8_blocks;
    return nullptr;
  }
};

}  // namespace

const FamilyHost& upright_host() {
  static const Upright host;
  return host;
}

}  // namespace hotgemm
