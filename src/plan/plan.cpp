#include "plan/plan.h"

#include <algorithm>
#include <climits>

#include "formats/packed_layout.h"
#include "kernels/sizes.h"

namespace hotgemm {
namespace {

bool needs_relayout(const Choice& choice, const Shape& shape, bool is_weight) {
  const KernelInfo& kernel = choice.info();
  const Layout layout = is_weight ? shape.weight_layout : shape.x_layout;
  if (shape.format == Format::kF32) return true;
  if (layout == Layout::kKMajor) return false;
  if (kernel.family == Family::kPortable) return choice.gather == 0 || is_quantized(shape.format);
  if (layout == Layout::kIrregular || !is_16_bit(shape.format) || kernel.family == Family::kDirect ||
      kernel.family == Family::kUpright)
    return true;
  return is_weight ? shape.gated : kernel.tokens % 64 != 0;
}

Scratch lay_out_scratch(const Choice& choice, const Shape& shape) {
  Scratch scratch;
  if (choice.fused_prologue != 0) return scratch;
  const auto take = [&](int64_t rows, int64_t row_bytes) {
    const Region region{scratch.bytes, row_bytes, rows * row_bytes};
    scratch.bytes += round_up(region.bytes, 256);
    return region;
  };
  const Geometry step = geometry(shape.format);
  const bool fp32 = shape.format == Format::kF32 || shape.format == Format::kTf32;
  const int64_t tokens = int64_t{shape.m} * (shape.x_batched ? shape.batch : 1);
  if (shape.prepared) {
    const int bytes = step.activations != Activations::kUnchanged ? 1 : (fp32 ? 4 : 2);
    scratch.prepared_x = take(tokens, round_up(int64_t{shape.k}, kScaleBlock) * bytes);
  }
  if (has_outer_scales(shape.format)) scratch.x_scales = take(1, round_up(tokens, 2) * 4);
  if (shape.format == Format::kFp8Block) scratch.x_scales = take(shape.steps(), round_up(tokens, 4) * 4);
  const int64_t packed_row = round_up(int64_t{shape.k}, kRelayoutTile) * step.x_bytes() / step.step_k;
  if (needs_relayout(choice, shape, false)) scratch.relaid_x = take(tokens, packed_row);
  if (needs_relayout(choice, shape, true)) {
    scratch.relaid_weight = take(int64_t{shape.n} * (shape.weight_batched ? shape.batch : 1), packed_row);
  }
  return scratch;
}

const char* complete_direct(Plan& plan, const Shape& shape) {
  const KernelInfo& kernel = plan.info();
  if (plan.k_partitions < 4 || plan.k_partitions > kDirectMaxWarps) return "direct needs 4 to 16 ways";
  if (plan.share() > 1 || plan.token_units > 1) return "direct takes one tile of tokens, and shares no operand";
  if (shape.k % 8 != 0 || shape.k > (1 << 30)) return "direct needs K in whole runs of 8, up to 2^30";
  plan.threads = plan.k_partitions * kWarpThreads;
  plan.shared_bytes = kHeaderBytes + plan.k_partitions * plan.rows * kernel.tokens * 4 +
                      ceil_div(kernel.tokens / 8, plan.split) * plan.split * kPatchBytes;
  return nullptr;
}

const char* complete_swapped(Plan& plan, const Shape& shape) {
  const int groups = plan.row_groups() * plan.epilogue_warpgroups;
  if (plan.rows % row_granule(shape) != 0) return "the weight cannot be cut into tiles of so many rows";
  if (groups > swapped_max_groups(shape.format, plan.info().tokens)) {
    return "rows and crew need more warpgroups than there are registers for";
  }
  if (plan.epilogue_warpgroups == 3 || plan.epilogue_warpgroups % plan.k_partitions != 0)
    return "the crew must be 1, 2 or 4, and a multiple of the ways";
  if (plan.stages % plan.k_partitions != 0 || plan.stages < 2 * plan.k_partitions)
    return "each way needs two stages or more, all alike";
  if (plan.split * plan.k_partitions > plan.steps(shape.k)) return "K is too short for the ways";
  if (plan.narrow() && plan.share() > 1) return "a narrow tile shares no operand";
  plan.threads = groups * kWarpgroupThreads + producer_warps(shape.format) * kWarpThreads;
  // wgmma reads 64 rows even of a group that has fewer. Whatever it finds there goes into sums that are dropped.
  const int overhang = (plan.row_groups() * kGroupRows - plan.rows - plan.info().tokens) * 128;
  const int ring = plan.stages * plan.step_bytes + std::max(overhang, 0);
  plan.reduction_offset = plan.reduction_buffer != 0 ? ring : 0;
  plan.fused_x_offset = kHeaderBytes + std::max(ring, plan.reduction_offset + reduction_bytes(plan));
  plan.shared_bytes = static_cast<int>(std::min<int64_t>(plan.fused_x_offset + fused_x_bytes(plan, shape), INT_MAX));
  return nullptr;
}

const char* complete_wide(Plan& plan, const Shape& shape) {
  if (tma_epilogue_takes(shape.output, shape.format, plan.rows, plan.info().tokens)) plan.output = shape.output;
  plan.shared_bytes += kPersistentGroups * staging_bytes(shape.format, plan.rows, plan.info().tokens);
  return nullptr;
}

// What the ring leaves over holds results on their way out.
const char* complete_upright(Plan& plan, const Shape& shape, const Device& device) {
  if (shape.output == Output::kGeneral) return "upright has no general epilogue";
  if (shape.gated && !upright_can_gate(plan.rows)) return "the tile is too narrow for a gate";
  if (shape.gated && shape.format == Format::kFp8Block && shape.n % plan.rows != 0) {
    return "half of an upright tile must lie in one block of the weight";
  }
  constexpr int kSlotBytes = 4 * kPersistentGroups * kOutPieceBytes;
  plan.output = shape.output;
  plan.staged_pieces = std::clamp((device.shared_bytes - plan.shared_bytes) / kSlotBytes, 1,
                                  upright_pieces(plan.rows, plan.info().tokens));
  if (plan.blocks < plan.units * plan.share()) plan.shared_bytes += plan.staged_pieces * kSlotBytes;
  return nullptr;
}

const char* complete_persistent(Plan& plan, const Shape& shape, const Device& device) {
  if (plan.split > 1 || plan.k_partitions > 1) return "a persistent block does not divide K";
  const int clusters = std::min(device.clusters.at(plan.share()), usable_sms(shape, device) / plan.share());
  plan.blocks = std::min(plan.units, clusters) * plan.share();
  plan.threads = kPersistentThreads;
  plan.shared_bytes = kHeaderBytes + plan.stages * plan.step_bytes;
  return plan.info().family == Family::kWide ? complete_wide(plan, shape) : complete_upright(plan, shape, device);
}

const char* complete_portable(Plan& plan, const Shape& shape, const Device& device) {
  if (plan.cluster() > 1) return "portable has no clusters";
  const PortableShape layout = portable_shape(shape.format, plan.rows, plan.info().tokens);
  if (usable_sms(shape, device) < device.sms) plan.blocks = std::min(plan.blocks, shape.sm_limit);
  plan.threads = layout.threads();
  plan.shared_bytes = layout.shared_bytes();
  return nullptr;
}

const char* complete_any(Plan& plan, const Shape& shape, const Device& device) {
  const KernelInfo& kernel = plan.info();
  if (kernel.format != shape.format) return "the kernel is for another format";
  if (kernel.family != Family::kPortable && !suits_hopper_kernels(shape, device)) return "only portable can run this";
  if (std::min({plan.rows, plan.cluster(), plan.k_partitions, plan.epilogue_warpgroups, plan.band}) < 1)
    return "a count is 0";
  if (kernel.rows != 0 && plan.rows != kernel.rows) return "the kernel has another number of rows";
  if (plan.fused_prologue != 0 && !may_fuse_prologue(plan, shape)) {
    return "only the narrowest tile can own x, as one aligned token that needs a norm or quantizing";
  }
  if (plan.cluster() > kMaxCluster || device.clusters.at(plan.cluster()) == 0) return "the cluster is too large";
  if (plan.split > std::max(shape.steps(), 1)) return "K is too short for the split";
  if (kernel.has_ring() && (plan.stages < 2 || plan.stages > kMaxStages || plan.rows > 256)) {
    return "a ring has 2 to 32 stages of up to 256 rows";
  }

  plan.row_units = ceil_div(shape.n, plan.rows * plan.share_x);
  plan.token_units = ceil_div(shape.m, kernel.tokens * plan.share_weight);
  const double blocks = 1.0 * shape.batch * plan.row_units * plan.token_units * plan.cluster();
  if (blocks > INT_MAX / 2) return "there are too many tiles";
  plan.blocks = static_cast<int>(blocks);
  plan.units = plan.blocks / plan.cluster();
  if (kernel.has_ring()) plan.step_bytes = step_layout(plan, shape).bytes;

  const char* flaw = kernel.family == Family::kDirect    ? complete_direct(plan, shape)
                     : kernel.family == Family::kSwapped ? complete_swapped(plan, shape)
                     : kernel.persistent()               ? complete_persistent(plan, shape, device)
                                                         : complete_portable(plan, shape, device);
  if (flaw != nullptr) return flaw;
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

bool suits_hopper_kernels(const Shape& shape, const Device& device) {
  // Gating takes the tensor map's third dimension. With scales in the ring, both halves must start on whole fragments.
  const bool awkward_gate = shape.weight_batched || (has_inner_scales(shape.format) && shape.n % 16 != 0);
  return device.is_hopper() && !shape.portable && shape.k > 0 && !(shape.gated && awkward_gate);
}

int row_granule(const Shape& shape) {
  if (is_dequantized(shape.format) || shape.weight_layout != Layout::kKMajor) return kGroupRows;
  return shape.format == Format::kFp8Block ? 16 : 8;  // a lane's two rows must share a scale
}

StepLayout step_layout(const Choice& choice, const Shape& shape) {
  const Geometry step = choice.step();
  const int tokens = choice.narrow() ? std::min(choice.info().tokens, shape.m) : choice.info().tokens;
  const int x_offset = choice.rows * step.weight_bytes();
  const int scales_offset = x_offset + (choice.fused_prologue != 0 ? 0 : tokens * step.x_bytes());
  const int groups = shape.groups_per_step * step.step_k / geometry(shape.format).step_k;
  int scale_bytes = 0;
  if (is_int4(shape.format)) scale_bytes = choice.rows * std::max(groups, 1) * 4;
  if (shape.format == Format::kFp8Block) scale_bytes = tokens * 4;
  return {x_offset, scales_offset, groups, round_up(scales_offset + scale_bytes, 1024)};
}

int reduction_bytes(const Choice& choice) {
  const int fragments = round_up(choice.info().tokens / 8, choice.split);
  return fragments * choice.row_groups() * choice.k_partitions * kPatchBytes;
}

bool may_fuse_prologue(const Choice& choice, const Shape& shape) {
  return choice.narrow() && can_fuse_prologue(shape.format, choice.info().tokens) && shape.m == 1 &&
         shape.raw_x_regular;
}

int64_t fused_x_bytes(const Choice& choice, const Shape& shape) {
  return choice.fused_prologue != 0 ? int64_t{ceil_div(choice.steps(shape.k), choice.split)} * kNarrowTokenBytes : 0;
}

Plan complete(const Choice& choice, const Shape& shape, const Device& device) {
  Plan plan;
  static_cast<Choice&>(plan) = choice;
  plan.flaw = complete_any(plan, shape, device);
  return plan;
}

}  // namespace hotgemm
