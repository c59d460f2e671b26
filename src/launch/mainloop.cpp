// Describes a plan's ring to its kernel, and its operands to TMA.
#include <algorithm>
#include <climits>

#include "kernels/pipeline/persistent.h"
#include "launch/call.h"

namespace hotgemm {
namespace {

// A producer's tensor map, and how it steps through it.
struct Source {
  driver::TensorLayout tensor;
  TmaOperand tma;
  int ragged_box;  // the last tile's extent along the operand's axis
};

struct Dimension {
  int64_t size = 1, pitch = 0;
  int box = 1;
};

// TMA checks the pitch of a dimension even where it has one entry.
driver::TensorLayout tensor(CUtensorMapDataType type, const void* data, std::initializer_list<Dimension> dimensions,
                            CUtensorMapSwizzle swizzle) {
  driver::TensorLayout layout{type, data, {}, {}, {}, swizzle};
  uint64_t pitch = round_up(4 * dimensions.begin()->size, 16);
  size_t i = 0;
  for (const Dimension& dimension : dimensions) {
    layout.sizes.at(i) = dimension.size;
    layout.box.at(i) = dimension.box;
    if (i > 0) layout.pitches.at(i - 1) = pitch = dimension.size > 1 ? dimension.pitch : pitch;
    ++i;
  }
  return layout;
}

struct ElementType {
  CUtensorMapDataType type;
  int bytes;
};

// TMA only moves the bits, except that it rounds fp32 to TF32.
ElementType element_type(const Format& format, bool is_weight) {
  if (format.x == XType::kTf32) return {CU_TENSOR_MAP_DATA_TYPE_TFLOAT32, 4};
  if (is_weight ? format.is_quantized() : format.quantizes_x()) return {CU_TENSOR_MAP_DATA_TYPE_UINT8, 1};
  return {CU_TENSOR_MAP_DATA_TYPE_FLOAT16, 2};
}

// A unit's members are numbered along the rows first. Those along the rows share x, and the others the weight.
void describe_multicast(TmaOperand& tma, const Plan& plan) {
  const int along_rows = plan.split, along_tokens = plan.split * plan.share_x;  // from one rank to the next
  tma.multicast = tma.follows_tokens ? plan.share_x : plan.share_weight;
  tma.next_ranks = tma.follows_tokens ? along_tokens : along_rows;
  for (int i = 0; i < tma.multicast; ++i) tma.ranks |= 1 << i * (tma.follows_tokens ? along_rows : along_tokens);
}

Source operand_source(const Call& call, const Operand& operand, bool is_weight) {
  const Shape& shape = call.shape;
  const Geometry step = call.plan.step();
  const auto [type, element_bytes] = element_type(*shape.format, is_weight);
  const int rows = is_weight ? shape.n : shape.m;
  const int tile_rows = is_weight ? call.plan.rows : call.plan.info().tokens;

  Source source{};
  TmaOperand& tma = source.tma;
  tma.offset = is_weight ? 0 : step_layout(call.plan, shape).x_offset;
  tma.follows_tokens = !is_weight;
  tma.batched = operand.batch_stride != 0;
  tma.halved = is_weight && shape.halved();
  describe_multicast(tma, call.plan);
  tma.read_once = (call.plan.read_once & (is_weight ? 1 : 2)) != 0;
  tma.last_tile = (rows - 1) / tile_rows * tile_rows;
  const Dimension batch{tma.batched ? shape.weights() : 1, operand.batch_stride};

  if (!operand.regular) {  // MN-major: a box has a square from each half
    const int parts = tma.halved ? 2 : 1, side = step.step_k;
    const Dimension across{rows / parts, 0, side}, halves{parts, across.size * element_bytes, parts};
    source.tensor = tensor(type, operand.data, {across, {shape.k, operand.column_stride, side}, halves, batch},
                           CU_TENSOR_MAP_SWIZZLE_128B);
    tma.boxes = tile_rows / side / parts;
    tma.box_bytes = parts * side * 128;
    tma.box_distance = tma.middle_step = side;
    tma.landing_bytes = tma.boxes * tma.box_bytes;
    return source;
  }

  const int box_rows = std::min(tile_rows, rows);
  const int last_rows = rows - tma.last_tile;
  const int row_bytes = is_weight ? step.weight_row_bytes : 128;
  const CUtensorMapSwizzle swizzle = row_bytes == 128 ? CU_TENSOR_MAP_SWIZZLE_128B : CU_TENSOR_MAP_SWIZZLE_64B;
  tma.boxes = is_weight ? step.weight_slabs : step.x_slabs;
  tma.box_bytes = tile_rows * row_bytes;
  tma.box_distance = row_bytes / element_bytes;
  tma.inner_step = tma.boxes * tma.box_distance;
  tma.landing_bytes = tma.boxes * box_rows * row_bytes;
  tma.axis = 1;
  tma.ragged_bytes = last_rows < box_rows ? tma.boxes * last_rows * row_bytes : 0;
  source.ragged_box = tma.halved ? last_rows / 2 : last_rows;
  const Dimension k{operand.row_bytes / element_bytes, 0, tma.box_distance},
      halves{2, rows / 2 * operand.row_stride, 2};
  if (!tma.halved) {
    source.tensor = tensor(type, operand.data, {k, {rows, operand.row_stride, box_rows}, {}, batch}, swizzle);
  } else if (call.plan.output == Output::kGated) {  // half a tile from each half
    source.tensor =
        tensor(type, operand.data, {k, {rows / 2, operand.row_stride, tile_rows / 2}, halves, batch}, swizzle);
    tma.landing_bytes = tma.boxes * tma.box_bytes;
    tma.ragged_bytes = 0;  // a smaller box would move the second half
  } else {                 // a row from each half in turn
    source.tensor =
        tensor(type, operand.data, {k, halves, {rows / 2, operand.row_stride, box_rows / 2}, batch}, swizzle);
    tma.axis = 2;
  }
  return source;
}

// The weight's entries, in one box for each half of a gated one; or, for a weight in blocks, x's scales.
Source scale_source(const Call& call, const InnerScaleParams& scales) {
  const Shape& shape = call.shape;
  const StepLayout step = step_layout(call.plan, shape);
  const bool of_weight = shape.format->has_groups();

  Source source{};
  TmaOperand& tma = source.tma;
  tma.offset = step.scales_offset;
  tma.follows_tokens = !of_weight;
  tma.last_tile = INT_MAX;
  tma.halved = of_weight && shape.halved();
  tma.read_once = of_weight && (call.plan.read_once & 1) != 0;
  tma.middle_step = of_weight ? step.entries : 1;
  tma.boxes = tma.halved ? 2 : 1;
  tma.box_distance = shape.n / 2;
  const Dimension across{of_weight ? shape.n : shape.m, 0, of_weight ? call.plan.rows / tma.boxes : step.tokens};
  const Dimension along{std::max(shape.steps() * (of_weight ? shape.entries_per_step : 1), 1),
                        int64_t{4} * (of_weight ? scales.entry_pitch : scales.x_pitch), std::max(tma.middle_step, 1)};
  tma.box_bytes = across.box * along.box * 4;
  tma.landing_bytes = tma.boxes * tma.box_bytes;
  tma.batched = static_cast<bool>(shape.grouping);
  const Dimension experts{tma.batched ? shape.weights() : 1, 4 * scales.expert_words};
  source.tensor =
      tensor(CU_TENSOR_MAP_DATA_TYPE_UINT32, of_weight ? static_cast<const void*>(scales.entries) : scales.x,
             {across, along, {}, experts}, CU_TENSOR_MAP_SWIZZLE_NONE);
  return source;
}

}  // namespace

MainloopParams make_mainloop(const Call& call, const Operands& operands, Maps& maps) {
  const Plan& plan = call.plan;
  const StepLayout step = step_layout(plan, call.shape);
  MainloopParams mainloop{
      plan.steps(call.shape.k), plan.stages, plan.step_bytes,      step.tokens, plan.fused_prologue != 0,
      plan.late_trigger != 0,   {},          operands.inner_scales};
  const auto add = [&](OperandIndex index, Source source) {
    source.tma.constant = call.constant_weight && !source.tma.follows_tokens;
    mainloop.operands[index] = source.tma;
    maps.usual[index] = driver::tensor_map(source.tensor);
    if (index == kScaleOperand || source.tma.ragged_bytes == 0) return;
    source.tensor.box.at(source.tma.axis) = source.ragged_box;
    maps.ragged[index] = driver::tensor_map(source.tensor);
  };
  Source weight = operand_source(call, operands.weight, true);
  // A prefill ring reaches only a few steps along each row, too few for DRAM to see long runs. Layers of
  // experts gain 2 to 4% too.
  if ((plan.info().persistent() && weight.tma.read_once) || call.shape.grouping)
    weight.tensor.promotion = CU_TENSOR_MAP_L2_PROMOTION_L2_256B;
  add(kWeightOperand, weight);
  // The narrow kernel copies x with cp.async, and needs no tensor map for it.
  if (plan.narrow() || (call.shape.grouping && plan.x_by_tma == 0)) {
    mainloop.operands[kXOperand].offset = mainloop.fused_prologue ? plan.fused_x_offset : step.x_offset;
  } else {
    add(kXOperand, operand_source(call, operands.x, false));
  }
  if (plan.x_by_tma != 0) {
    TmaOperand& of_weight = mainloop.operands[kWeightOperand];
    of_weight.landing_bytes += mainloop.operands[kXOperand].landing_bytes;
    if (of_weight.ragged_bytes != 0) of_weight.ragged_bytes += mainloop.operands[kXOperand].landing_bytes;
  }
  if (call.shape.grouping && call.shape.format->has_blocks()) {
    mainloop.operands[kScaleOperand].offset = step.scales_offset;
  } else if (call.shape.format->has_inner_scales()) {
    add(kScaleOperand, scale_source(call, operands.inner_scales));
  }
  return mainloop;
}

// A grouped product's token is the sum of two coordinates, less a piece. The first ends after a piece, and so cuts off
// a box that starts within it. The tokens before the first are never touched.
CUtensorMap make_out_map(const Call& call) {
  const Matrix& out = call.problem.out;
  const Shape& shape = call.shape;
  const int element_bytes = call.plan.quantizes_results ? 1 : 2;  // the map's have two either way
  const Dimension columns{(shape.gated ? shape.n / 2 : shape.n) * element_bytes / 2, 0, kGroupRows};
  const int64_t pitch = shape.m > 1 ? element_bytes * out.row_stride : 2 * columns.size;
  const auto map = [&](const void* data, Dimension tokens, Dimension outer) {
    return driver::tensor_map(
        tensor(CU_TENSOR_MAP_DATA_TYPE_FLOAT16, data, {columns, tokens, outer}, CU_TENSOR_MAP_SWIZZLE_128B));
  };
  if (!shape.grouping) return map(out.data, {shape.m, pitch, kOutPieceTokens}, {shape.batch, 2 * out.batch_stride});
  const uintptr_t start = reinterpret_cast<uintptr_t>(out.data) - kOutPieceTokens * pitch;
  return map(reinterpret_cast<const void*>(start),  // NOLINT(performance-no-int-to-ptr)
             {kOutPieceTokens, pitch, kOutPieceTokens}, {shape.m + 1, pitch});
}

}  // namespace hotgemm
