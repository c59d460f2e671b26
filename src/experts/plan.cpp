// A layer as two grouped products, and its scratch memory.
#include <algorithm>
#include <utility>

#include "experts/layer.h"
#include "kernels/experts/params.h"

namespace hotgemm {
namespace {

// Rows in scratch start at multiples of 16 bytes.
Matrix in_scratch(int dtype, int64_t columns) { return {nullptr, dtype, 0, round_up(columns, 8), 1}; }

// A bias has a row for each expert, which a product finds as it finds a matrix of a batch.
Matrix by_expert(const Matrix& bias) { return {bias.data, bias.dtype, bias.row_stride, 0, bias.column_stride}; }

Matrix unbatched(Matrix matrix) {
  matrix.batch_stride = 0;
  return matrix;
}

hotgemm_problem problem_of(int64_t m, int64_t n, int64_t k, const Matrix& x, const Matrix& out) {
  hotgemm_problem problem = HOTGEMM_PROBLEM_INIT;
  problem.m = m;
  problem.n = n;
  problem.k = k;
  problem.x = unbatched(x);
  problem.out = unbatched(out);
  return problem;
}

bool is_reordered(const hotgemm_experts_problem& layer) {
  return layer.gate_up_quantization.reordered != 0 || layer.down_quantization.reordered != 0;
}

GroupedProduct in_layer(const hotgemm_problem& problem, const hotgemm_experts_problem& layer, bool gathers,
                        const hotgemm_options& options) {
  const bool sorted = layer.tokens > 1 || is_reordered(layer);
  const auto x_rows = static_cast<int>(gathers ? layer.tokens : problem.m);
  Grouping grouping{static_cast<int>(layer.experts), x_rows, sorted, gathers};
  if (gathers) {
    const hotgemm_quantization& next = layer.down_quantization;
    grouping.interleaved = layer.interleaved != 0;
    grouping.feeds_fp8_blocks = next.format == HOTGEMM_FP8_BLOCK && next.reordered == 0;
  }
  return {problem, shape_of(problem, options, grouping)};
}

Region take_table(Scratch& scratch, const GroupedProduct& product, const Plan& plan) {
  return scratch.take(product.shape.grouping.sorted ? plan.token_units : 0, sizeof(TokenTile));
}

}  // namespace

GroupedProduct product_of(const hotgemm_grouped_problem& given, const hotgemm_options& options) {
  hotgemm_problem problem = problem_of(given.m, given.n, given.k, given.x, given.out);
  problem.weight = given.weight;
  problem.quantization = given.quantization;
  problem.bias = by_expert(given.bias);
  problem.activation = given.activation;
  problem.clamp = given.clamp;
  return {problem, shape_of(problem, options, {static_cast<int>(given.groups), static_cast<int>(given.m)})};
}

GroupedProduct gate_up_of(const hotgemm_experts_problem& layer, const hotgemm_options& options) {
  const int64_t rows = layer.intermediate * (is_gated(layer.activation) ? 2 : 1);
  hotgemm_problem problem = problem_of(layer.tokens * layer.top_k, rows, layer.hidden, layer.x,
                                       in_scratch(layer.x.dtype, layer.intermediate));
  problem.weight = layer.gate_up;
  problem.quantization = layer.gate_up_quantization;
  problem.bias = by_expert(layer.gate_up_bias);
  problem.norm_gain = layer.norm_gain;
  problem.norm_epsilon = layer.norm_epsilon;
  problem.activation = layer.activation;
  problem.clamp = layer.clamp;
  return in_layer(problem, layer, true, options);
}

GroupedProduct down_of(const hotgemm_experts_problem& layer, const hotgemm_options& options) {
  hotgemm_problem problem =
      problem_of(layer.tokens * layer.top_k, layer.hidden, layer.intermediate,
                 in_scratch(layer.x.dtype, layer.intermediate), in_scratch(layer.x.dtype, layer.hidden));
  problem.weight = layer.down;
  problem.quantization = layer.down_quantization;
  problem.bias = by_expert(layer.down_bias);
  return in_layer(problem, layer, false, options);
}

GroupedPlan::GroupedPlan(const GroupedProduct& product, const Plan& plan) : product(product), plan(plan) {
  Scratch scratch;
  table = take_table(scratch, product, plan);
  claimed = scratch.take(2, 4);
  slot_experts = scratch.take(product.problem.quantization.reordered != 0 ? product.shape.m : 0, 4);
  operands = scratch.take(1, plan.scratch.bytes);
  scratch_bytes = scratch.bytes;
}

LayerPlan::LayerPlan(const hotgemm_experts_problem& layer, const GroupedProduct& gate_up, const Plan& gate_up_plan,
                     const GroupedProduct& down, const Plan& down_plan)
    : gate_up(gate_up), down(down), gate_up_plan(gate_up_plan), down_plan(down_plan) {
  const int slots = down.shape.m, sorted_slots = down.shape.grouping.sorted ? slots : 0;
  Scratch scratch;
  gate_up_table = take_table(scratch, gate_up, gate_up_plan);
  const bool same_tiles = gate_up_plan.unit_tokens() == down_plan.unit_tokens();
  down_table = same_tiles ? gate_up_table : take_table(scratch, down, down_plan);
  claimed = scratch.take(sorted_slots != 0 ? 2 : 0, 4);
  counts = scratch.take(slots > kSlotsSortedAtOnce ? kMostSortBlocks : 0, 4 * layer.experts);
  positions = scratch.take(sorted_slots, 4);
  rows_of_x = scratch.take(sorted_slots, 4);
  slot_experts = scratch.take(is_reordered(layer) ? slots : 0, 4);
  if (gate_up_plan.quantizes_results) {
    hidden = scratch.take(slots, down.shape.k);
    hidden_scales = scratch.take(down.shape.steps(), down_plan.scratch.x_scales.row_bytes);
    hand_on_quantized();
  } else {
    hidden = scratch.take(slots, 2 * down.problem.x.row_stride);
    down_operands = scratch.take(1, down_plan.scratch.bytes);
  }
  results = scratch.take(slots, 2 * down.problem.out.row_stride);
  scratch_bytes = std::max(scratch.bytes, results.offset + gate_up_plan.scratch.bytes);
}

// `down` was planned for an x in 16 bits. Any of its plans takes a quantized one as well.
void LayerPlan::hand_on_quantized() {
  down.problem.x = {nullptr, HOTGEMM_E4M3, 0, hidden.row_bytes, 1};
  down.problem.x_scales = {nullptr, HOTGEMM_F32, 0, 1, hidden_scales.row_bytes / 4};
  down.shape.x_quantized = true;
  down_plan.scratch = {};
  down_plan.predicted_us += std::exchange(gate_up_plan.premium_us, 0);
}

double LayerPlan::predicted_us(const Device& device) const {
  constexpr double kSmallKernelUs = 1.5;
  const double combining = kSmallKernelUs + static_cast<double>(results.bytes) / device.dram_bytes_per_us;
  return (positions ? kSmallKernelUs : 0) + gate_up_plan.predicted_us + down_plan.predicted_us + combining;
}

}  // namespace hotgemm
