#include <algorithm>
#include <climits>

#include "kernels/sizes.h"
#include "launch/call.h"

namespace hotgemm {
namespace {

// A loader's tensor, and its way through it.
struct Source {
  driver::TensorLayout tensor;
  TmaOperand tma;
  int ragged_box;  // the last tile's extent along the stream's axis
};

struct ElementType {
  CUtensorMapDataType type;
  int bytes;
};

// TMA only moves the bits, except that it rounds fp32 to TF32.
ElementType element_type(Format format, bool is_weight) {
  if (format == Format::kTf32) return {CU_TENSOR_MAP_DATA_TYPE_TFLOAT32, 4};
  if (is_quantized(format) && (is_weight || !is_int4(format))) return {CU_TENSOR_MAP_DATA_TYPE_UINT8, 1};
  return {CU_TENSOR_MAP_DATA_TYPE_FLOAT16, 2};
}

// TMA checks the pitch of a dimension even where it has one entry.
driver::TensorLayout tensor(CUtensorMapDataType type, const void* data, std::array<int64_t, 3> sizes,
                            std::array<int64_t, 2> pitches, std::array<int, 3> box, CUtensorMapSwizzle swizzle) {
  driver::TensorLayout layout{type, data, {}, {}, {}, swizzle};
  for (int i = 0; i < 3; ++i) {
    layout.sizes.at(i) = sizes.at(i);
    layout.box.at(i) = box.at(i);
  }
  layout.pitches[0] = sizes[1] > 1 ? pitches[0] : round_up(4 * sizes[0], 16);
  layout.pitches[1] = sizes[2] > 1 ? pitches[1] : layout.pitches[0];
  return layout;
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
  const auto [type, element_bytes] = element_type(shape.format, is_weight);
  const int rows = is_weight ? shape.n : shape.m;
  const int tile_rows = is_weight ? call.plan.rows : call.plan.info().tokens;

  Source source{};
  TmaOperand& tma = source.tma;
  tma.offset = is_weight ? 0 : step_layout(call.plan, shape).x_offset;
  tma.follows_tokens = !is_weight;
  tma.batched = operand.batch_stride != 0;
  describe_multicast(tma, call.plan);
  tma.read_once = (call.plan.read_once & (is_weight ? 1 : 2)) != 0;
  tma.last_tile = (rows - 1) / tile_rows * tile_rows;
  const int batch = tma.batched ? shape.batch : 1;

  if (!operand.regular) {  // MN-major
    source.tensor = tensor(type, operand.data, {rows, shape.k, batch}, {operand.column_stride, operand.batch_stride},
                           {64, 64, 1}, CU_TENSOR_MAP_SWIZZLE_128B);
    tma.boxes = tile_rows / 64;
    tma.box_bytes = 64 * 128;
    tma.box_distance = tma.middle_step = 64;
    tma.landing_bytes = tma.boxes * tma.box_bytes;
    return source;
  }

  const int box_rows = std::min(tile_rows, rows);
  const int last_rows = rows - tma.last_tile;
  const int row_bytes = is_weight ? step.weight_row_bytes : 128;
  const int64_t length = operand.row_bytes / element_bytes;
  const CUtensorMapSwizzle swizzle = row_bytes == 128 ? CU_TENSOR_MAP_SWIZZLE_128B : CU_TENSOR_MAP_SWIZZLE_64B;
  tma.boxes = is_weight ? step.weight_slabs : step.x_slabs;
  tma.box_bytes = tile_rows * row_bytes;
  tma.box_distance = row_bytes / element_bytes;
  tma.inner_step = tma.boxes * tma.box_distance;
  tma.landing_bytes = tma.boxes * box_rows * row_bytes;
  tma.halved = is_weight && shape.gated;
  tma.axis = 1;
  tma.ragged_bytes = last_rows < box_rows ? tma.boxes * last_rows * row_bytes : 0;
  source.ragged_box = tma.halved ? last_rows / 2 : last_rows;
  const int half = rows / 2;
  if (!tma.halved) {
    source.tensor = tensor(type, operand.data, {length, rows, batch}, {operand.row_stride, operand.batch_stride},
                           {tma.box_distance, box_rows, 1}, swizzle);
  } else if (call.plan.output == Output::kGated) {  // half a tile from each half
    source.tensor = tensor(type, operand.data, {length, half, 2}, {operand.row_stride, half * operand.row_stride},
                           {tma.box_distance, tile_rows / 2, 2}, swizzle);
    tma.landing_bytes = tma.boxes * tma.box_bytes;
    tma.ragged_bytes = 0;  // a smaller box would move the second half
  } else {                 // a row from each half in turn
    source.tensor = tensor(type, operand.data, {length, 2, half}, {half * operand.row_stride, operand.row_stride},
                           {tma.box_distance, 2, box_rows / 2}, swizzle);
    tma.axis = 2;
  }
  return source;
}

// int4's [group][row] for the weight, in one box for each half of a gated one, or fp8's [step][token] for x.
Source scale_source(const Call& call, const InnerScales& scales) {
  const Shape& shape = call.shape;
  const StepLayout step = step_layout(call.plan, shape);
  const int tokens = call.plan.info().tokens;
  const bool of_weight = is_int4(shape.format);

  Source source{};
  TmaOperand& tma = source.tma;
  tma.offset = step.scales_offset;
  tma.follows_tokens = !of_weight;
  tma.last_tile = INT_MAX;
  tma.halved = of_weight && shape.gated;
  tma.read_once = of_weight && (call.plan.read_once & 1) != 0;
  tma.middle_step = of_weight ? step.groups : 1;
  tma.boxes = tma.halved ? 2 : 1;
  tma.box_distance = shape.n / 2;
  const std::array<int, 3> box{of_weight ? call.plan.rows / tma.boxes : tokens, std::max(tma.middle_step, 1), 1};
  tma.box_bytes = box[0] * box[1] * 4;
  tma.landing_bytes = tma.boxes * tma.box_bytes;
  const int rows = of_weight ? shape.steps() * shape.groups_per_step : shape.steps();
  source.tensor =
      tensor(CU_TENSOR_MAP_DATA_TYPE_UINT32, of_weight ? scales.weight : scales.x,
             {of_weight ? shape.n : shape.m, std::max(rows, 1), 1},
             {int64_t{4} * (of_weight ? scales.weight_pitch : scales.x_pitch), 0}, box, CU_TENSOR_MAP_SWIZZLE_NONE);
  return source;
}

}  // namespace

MainloopParams make_mainloop(const Call& call, const Operands& operands, Maps& maps) {
  const Plan& plan = call.plan;
  MainloopParams mainloop{
      plan.steps(call.shape.k), plan.stages, plan.step_bytes,      plan.share(), plan.fused_prologue != 0,
      call.early_trigger,       {},          operands.inner_scales};
  const auto add = [&](OperandIndex index, Source source) {
    source.tma.constant = call.constant_weight && !source.tma.follows_tokens;
    mainloop.operands[index] = source.tma;
    if (index == kXOperand && plan.narrow()) return;
    maps.usual[index] = driver::tensor_map(source.tensor);
    if (index == kScaleOperand || source.tma.ragged_bytes == 0) return;
    source.tensor.box.at(source.tma.axis) = source.ragged_box;
    maps.ragged[index] = driver::tensor_map(source.tensor);
  };
  Source weight = operand_source(call, operands.weight, true);
  // A prefill ring reaches only a few steps along each row, too few for DRAM to see long runs.
  if (plan.info().persistent() && weight.tma.read_once) {
    weight.tensor.promotion = CU_TENSOR_MAP_L2_PROMOTION_L2_256B;
  }
  add(kWeightOperand, weight);
  if (mainloop.fused_prologue) {
    mainloop.operands[kXOperand].offset = plan.fused_x_offset;
  } else {
    add(kXOperand, operand_source(call, operands.x, false));
  }
  if (has_inner_scales(call.shape.format)) add(kScaleOperand, scale_source(call, operands.inner_scales));
  return mainloop;
}

CUtensorMap make_out_map(const Call& call) {
  const Matrix& out = call.problem.out;
  return driver::tensor_map(tensor(CU_TENSOR_MAP_DATA_TYPE_FLOAT16, out.data,
                                   {call.shape.gated ? call.shape.n / 2 : call.shape.n, call.shape.m, call.shape.batch},
                                   {2 * out.row_stride, 2 * out.batch_stride}, {kGroupRows, 16, 1},
                                   CU_TENSOR_MAP_SWIZZLE_128B));
}

}  // namespace hotgemm
