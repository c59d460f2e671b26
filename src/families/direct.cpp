// The host's side of kernels/sm80/direct.cuh.
#include "kernels/sm80/direct.h"

#include <algorithm>

#include "families/family.h"

namespace hotgemm {
namespace {

// A very large gated weight takes several uneven waves of swapped tiles, and thousands of small blocks share it out
// more evenly.
bool is_a_long_gated_stream(const Shape& shape) {
  return shape.gated && shape.m <= 8 && shape.k >= 2048 && 1.0 * shape.n * shape.k >= 1e8 &&
         shape.weight_layout == Layout::kKMajor;
}

bool has_small_blocks(const Choice& choice) {
  return choice.rows == 32 && choice.info().depth == 2 && choice.split == 2 && choice.k_partitions == 8;
}

class Direct : public FamilyHost {
 public:
  [[nodiscard]] std::string_view name() const override { return "direct"; }
  [[nodiscard]] bool needs_roomy_l1() const override { return true; }
  [[nodiscard]] bool takes(const Shape& shape, const Device& /*device*/) const override {
    return !shape.portable && shape.k > 0;
  }

  void add_candidates(Search& search, Choice choice) const override {
    const Shape& shape = search.shape;
    if (shape.batch_invariant || choice.info().tokens != round_up(shape.m, 8)) return;
    for (const int split : {1, 2, 4, 8}) {
      for (const int warps : {4, 8, 16}) {
        choice.split = split;
        choice.k_partitions = warps;
        const bool idle_warps = split * warps > std::max(shape.steps(), 4);
        const bool needless_split = split > 1 && search.tiles(choice) * split > 2 * search.sms;
        const bool streams = is_a_long_gated_stream(shape) && has_small_blocks(choice);
        if (streams || (!idle_warps && !needless_split)) search.add(choice);
      }
    }
  }

  const char* complete(Plan& plan, const Shape& shape, const Device& /*device*/) const override {
    const int tokens = plan.info().tokens;
    if (plan.k_partitions < 4 || plan.k_partitions > kDirectMaxWarps) return "direct needs 4 to 16 k_partitions";
    if (plan.share() > 1 || plan.token_units > 1) return "direct takes one tile of tokens, and multicasts nothing";
    if (shape.k % 8 != 0 || shape.k > (1 << 30)) return "direct needs K in whole runs of 8, up to 2^30";
    plan.threads = plan.k_partitions * kWarpThreads;
    plan.shared_bytes =
        kHeaderBytes + plan.k_partitions * plan.rows * tokens * 4 + round_up(tokens / 8, plan.split) * kPatchBytes;
    return nullptr;
  }

  [[nodiscard]] Pace pace(const Plan& plan, const Shape& /*shape*/) const override {
    const KernelInfo& kernel = plan.info();
    const double groups = 1.0 * plan.rows / kGroupRows, clocks = mma_sync_clocks(kernel);
    return {groups, clocks, 1.0 * plan.k_partitions * kernel.depth, clocks + pause_between_steps(kernel)};
  }

  // With its large L1, direct cannot overlap with other families. In a fused layer that costs about 3 microseconds,
  // which only the longest streams win back.
  [[nodiscard]] double premium_in_a_layer(const Plan& plan, const Shape& shape, const Device& device) const override {
    if (device.tuning.favours_direct_streams && is_a_long_gated_stream(shape) && has_small_blocks(plan)) {
      return -0.15 * plan.predicted_us;
    }
    const bool fused = shape.prepared || shape.output == Output::kAdded || shape.gated;
    return fused && 1.0 * shape.n * shape.k > 4e6 ? 3 + 0.05 * plan.predicted_us : 0;
  }

  void launch(const Call& call, const Operands& operands) const override {
    DirectParams params{operands.weight, operands.x, call.constant_weight, make_scheduler(call),
                        make_epilogue(call, operands)};
    params.weight.row_bytes = int64_t{2} * call.shape.k;  // copies in scratch are padded, the caller's rows are not
    launch_product(call, &params);
  }
};

}  // namespace

const FamilyHost& direct_host() {
  static const Direct host;
  return host;
}

}  // namespace hotgemm
