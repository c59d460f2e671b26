#include "plan/plan.h"

#include <algorithm>
#include <climits>

#include "families/family.h"
#include "kernels/prologue/params.h"

namespace hotgemm {
namespace {

bool needs_relayout(const Choice& choice, const Shape& shape, bool is_weight) {
  const Layout layout = is_weight ? shape.weight_layout : shape.x_layout;
  if (shape.format->terms() > 1) return true;
  return layout != Layout::kKMajor && !choice.info().host().reads_in_place(choice, shape, layout, is_weight);
}

// A tile that keeps its tokens' scales in its header fetches them one by one, however they lie.
bool reads_x_scales_in_place(const Choice& choice, const Shape& shape) {
  const KernelInfo& kernel = choice.info();
  const bool in_header = (kernel.family == Family::kSwapped || choice.narrow()) && kernel.tokens <= kMaxHeaderTokens;
  return shape.x_quantized && (shape.x_scales_regular || (in_header && shape.format->has_token_scales()));
}

Scratch lay_out_scratch(const Choice& choice, const Shape& shape) {
  Scratch scratch;
  if (choice.fused_prologue != 0) return scratch;
  const Format& format = *shape.format;
  const int64_t tokens = shape.x_rows();
  if (shape.prepared) {
    const int bytes = format.x == XType::kF32 ? 4 : format.x_bits() / 8;
    scratch.prepared_x = scratch.take(tokens, round_up(int64_t{shape.k}, kScaleBlock) * bytes);
  }
  if (!reads_x_scales_in_place(choice, shape)) {
    if (format.has_token_scales()) scratch.x_scales = scratch.take(1, round_up(tokens, 2) * 4);
    if (format.has_blocks()) scratch.x_scales = scratch.take(shape.steps(), round_up(tokens, 4) * 4);
  }
  const int64_t row_bytes = round_up(int64_t{shape.k}, kRelayoutTile) * format.terms() * format.x_bits() / 8;
  if (needs_relayout(choice, shape, false)) scratch.relaid_x = scratch.take(tokens, row_bytes);
  if (needs_relayout(choice, shape, true)) {
    scratch.relaid_weight = scratch.take(int64_t{shape.n} * (shape.weight_batched ? shape.batch : 1), row_bytes);
  }
  if (choice.splits_through_scratch())
    scratch.slices = scratch.take(choice.split * tokens, round_up(int64_t{shape.n}, 4) * 4);
  return scratch;
}

// However the slots fall to the experts.
int most_token_tiles(const Shape& shape, int width) {
  if (!shape.grouping.sorted) return shape.m;
  return static_cast<int>((shape.m + int64_t{std::min(shape.grouping.experts, shape.m)} * (width - 1)) / width);
}

const char* flaw_in_grouping(const Plan& plan, const Shape& shape) {
  if (plan.info().grouped != static_cast<bool>(shape.grouping)) return "only grouped kernels take grouped products";
  if (!shape.grouping)
    return plan.blocks_per_sm + plan.late_trigger + plan.x_by_tma != 0 ? "that field is for grouped products" : nullptr;
  if (plan.x_by_tma != 0 && (!plan.info().persistent() || shape.grouping.gathers)) {
    return "only a persistent block loads x by TMA, and only where its rows are in order";
  }
  // A dequantized weight is small beside x, and the producers' proxy fence would not cover another block's loads.
  const bool may_multicast = plan.info().persistent() && !shape.format->is_dequantized();
  if (plan.share_x > 1 || plan.share_weight > (may_multicast ? 4 : 1)) {
    return "a grouped product multicasts only a weight that is not dequantized, to at most four persistent blocks";
  }
  return needs_relayout(plan, shape, true) ? "the kernel cannot read the experts where they lie" : nullptr;
}

const char* complete_any(Plan& plan, const Shape& shape, const Device& device) {
  const KernelInfo& kernel = plan.info();
  if (kernel.format != shape.format) return "the kernel is for another format";
  if (!kernel.host().takes(shape, device)) return "the kernel's family cannot run this on this card";
  if (const char* flaw = flaw_in_grouping(plan, shape)) return flaw;
  if (std::min({plan.rows, plan.split, plan.cluster(), plan.k_partitions, plan.epilogue_warpgroups, plan.band}) < 1) {
    return "a count is 0";
  }
  if (kernel.rows != 0 && plan.rows != kernel.rows) return "the kernel has another number of rows";
  if (plan.fused_prologue != 0 && !kernel.host().may_fuse_prologue(plan, shape)) {
    return "only the narrowest tile has a fused prologue, for one aligned token that needs a norm or quantizing";
  }
  if (plan.cluster() > kMaxCluster || device.clusters.at(plan.cluster()) == 0) return "the cluster is too large";
  if (plan.split > std::max(shape.steps(), 1)) return "K is too short for the split";

  plan.row_units = ceil_div(shape.n, plan.rows * plan.share_x);
  plan.token_units =
      shape.grouping ? most_token_tiles(shape, plan.unit_tokens()) : ceil_div(shape.m, plan.unit_tokens());
  const double blocks = 1.0 * shape.batch * plan.row_units * plan.token_units * plan.cluster();
  if (blocks > INT_MAX / 2) return "there are too many tiles";
  plan.blocks = static_cast<int>(blocks);
  plan.units = plan.blocks / plan.cluster();

  if (const char* flaw = kernel.host().complete(plan, shape, device)) return flaw;
  if (plan.shared_bytes > device.shared_bytes) return "it needs too much shared memory";
  if (plan.blocks == 0 || (usable_sms(shape, device) < device.sms && plan.blocks > shape.sm_limit)) {
    return "it needs more SMs than the limit";
  }
  plan.scratch = lay_out_scratch(plan, shape);
  return nullptr;
}

}  // namespace

int usable_sms(const Shape& shape, const Device& device) {
  return shape.sm_limit > 0 ? std::min(shape.sm_limit, device.sms) : device.sms;
}

bool suits_tma_families(const Shape& shape, const Device& device) {
  // With scales in the ring, both halves of a gated weight must start on whole fragments.
  const bool awkward_gate = shape.halved() && shape.format->has_inner_scales() && shape.n % 16 != 0;
  return device.has(kTma | kClusters) && !shape.portable && shape.k > 0 && !awkward_gate;
}

bool suits_wgmma_families(const Shape& shape, const Device& device) {
  return device.has(kWgmma) && suits_tma_families(shape, device);
}

StepLayout step_layout(const Choice& choice, const Shape& shape) {
  const Geometry step = choice.step();
  const int most_tokens = shape.grouping.sorted ? shape.m : 1;
  const int tokens = choice.narrow() ? std::min(choice.info().tokens, most_tokens) : choice.info().tokens;
  const int x_offset = choice.rows * step.weight_bytes();
  const int scales_offset = x_offset + (choice.fused_prologue != 0 ? 0 : tokens * step.x_bytes());
  const int entries = shape.entries_per_step * (choice.narrow() ? 2 : 1);
  int scale_bytes = 0;
  if (shape.format->has_groups()) scale_bytes = choice.rows * std::max(entries, 1) * 4;
  if (shape.format->has_blocks()) scale_bytes = tokens * 4;
  return {x_offset, scales_offset, entries, tokens, round_up(scales_offset + scale_bytes, 1024)};
}

Plan complete(const Choice& choice, const Shape& shape, const Device& device) {
  Plan plan;
  static_cast<Choice&>(plan) = choice;
  plan.flaw = complete_any(plan, shape, device);
  return plan;
}

}  // namespace hotgemm
