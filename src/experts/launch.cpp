#include <algorithm>

#include "experts/kernels.h"
#include "experts/layer.h"
#include "kernels/experts/params.h"
#include "launch/call.h"

namespace hotgemm {
namespace {

template <class T>
T* place_of(const Queue& queue, const Region& region) {
  return region ? reinterpret_cast<T*>(queue.scratch + region.offset) : nullptr;
}

// Each of the small kernels gets by with any number of blocks. Those that overlap could exceed a limit together.
driver::Grid small_grid(const Queue& queue, int64_t blocks, int threads, int shared_bytes = 0) {
  const int limit = queue.options.sm_limit;
  const bool limited = limit > 0 && limit < queue.device.sms;
  return {static_cast<int>(std::min<int64_t>(blocks, limited ? limit : 1 << 20)), threads, 1, shared_bytes,
          queue.device.has(kDependentLaunch) && !limited};
}

TileTable table_of(const Queue& queue, const Region& region, const Plan& plan) {
  return {place_of<TokenTile>(queue, region), plan.token_units, Divisor(plan.unit_tokens())};
}

void launch_sort(SortParams params, int64_t blocks, const Queue& queue) {
  const int wanted = static_cast<int>(std::max<int64_t>(params.experts, params.slots / blocks));
  const int threads = std::min(round_up(wanted, kWarpThreads), kSortMaxThreads);
  const driver::Grid grid = small_grid(queue, blocks, threads, kSortSharedBytes);
  params.slots_per_block = ceil_div(params.slots, grid.blocks);
  if (params.counts != nullptr) driver::launch(sort_kernel(SortJob::kCount), &params, grid, queue.stream);
  const SortJob job = params.offsets.data != nullptr ? SortJob::kFollowOffsets : SortJob::kSortIds;
  driver::launch(sort_kernel(job), &params, grid, queue.stream);
}

void sort_slots(const hotgemm_experts_problem& layer, const LayerPlan& plan, const Queue& queue) {
  SortParams params{layer.ids, {}, static_cast<int>(layer.experts), plan.down.shape.m};
  params.top_k = Divisor(static_cast<int>(layer.top_k));
  params.tables[0] = table_of(queue, plan.gate_up_table, plan.gate_up_plan);
  if (plan.down_table.offset != plan.gate_up_table.offset) {
    params.tables[1] = table_of(queue, plan.down_table, plan.down_plan);
  }
  params.claimed = place_of<int>(queue, plan.claimed);
  params.positions = place_of<int>(queue, plan.positions);
  params.rows_of_x = place_of<int>(queue, plan.rows_of_x);
  params.slot_experts = place_of<int>(queue, plan.slot_experts);
  params.counts = place_of<int>(queue, plan.counts);
  launch_sort(params, plan.counts ? std::min(ceil_div(params.slots, 512), kMostSortBlocks) : 1, queue);
}

// The routing is settled before a product touches a weight, and so is every earlier write to that weight.
void launch_grouped(const hotgemm_problem& problem, const Shape& shape, const Plan& plan, const Region& operands,
                    const Dispatch& dispatch, const Queue& queue) {
  launch({problem, shape, plan, queue.device, true, queue.scratch + operands.offset, queue.stream, dispatch});
}

void combine_slots(const hotgemm_experts_problem& layer, const LayerPlan& plan, const Queue& queue) {
  const auto is_regular = [&](const Matrix& matrix) {
    return matrix.dtype == layer.x.dtype && layout_of(matrix, 1, layer.tokens, layer.hidden) == Layout::kKMajor;
  };
  const auto chunks_per_token = static_cast<int>(ceil_div(layer.hidden, kCombineColumns));
  const CombineParams params{
      place_of<uint8_t>(queue, plan.results),
      plan.results.row_bytes,
      place_of<int>(queue, plan.positions),
      layer.ids,
      layer.weights,
      layer.residual,
      layer.out,
      static_cast<int>(layer.experts),
      static_cast<int>(layer.top_k),
      static_cast<int>(layer.hidden),
      layer.tokens * chunks_per_token,
      chunks_per_token,
      layer.hidden % 8 == 0 && is_regular(layer.out) && (layer.residual.data == nullptr || is_regular(layer.residual))};
  driver::launch(combine_kernel(layer.x.dtype), &params,
                 small_grid(queue, ceil_div(params.chunks, kCombineWarps), kCombineWarps * kWarpThreads), queue.stream);
}

}  // namespace

void launch(const hotgemm_route_problem& problem, const Queue& queue) {
  driver::launch(route_kernel(static_cast<int>(problem.experts)), &problem,
                 small_grid(queue, ceil_div(problem.tokens, kRouteWarps), kRouteWarps * kWarpThreads), queue.stream);
}

void launch(const hotgemm_grouped_problem& problem, const GroupedPlan& plan, const Queue& queue) {
  const Shape& shape = plan.product.shape;
  SortParams params{{}, problem.offsets, shape.grouping.experts, shape.m};
  params.tables[0] = table_of(queue, plan.table, plan.plan);
  params.slot_experts = place_of<int>(queue, plan.slot_experts);
  params.claimed = place_of<int>(queue, plan.claimed);
  params.out = problem.out;
  params.out_columns = shape.gated ? shape.n / 2 : shape.n;
  // The more blocks, the sooner the rows past the last offset are zero.
  launch_sort(params, std::min<int64_t>(ceil_div(problem.m * problem.n, 1 << 16), queue.device.sms), queue);
  const Dispatch dispatch{
      {params.tables[0].entries, {}, params.experts, false}, {}, params.slot_experts, params.claimed};
  launch_grouped(plan.product.problem, shape, plan.plan, plan.operands, dispatch, queue);
}

void launch(const hotgemm_experts_problem& layer, const LayerPlan& plan, const Queue& queue) {
  if (plan.positions) sort_slots(layer, plan, queue);
  hotgemm_problem gate_up = plan.gate_up.problem, down = plan.down.problem;
  gate_up.out.data = down.x.data = place_of<uint8_t>(queue, plan.hidden);
  down.x_scales.data = place_of<float>(queue, plan.hidden_scales);
  down.out.data = place_of<uint8_t>(queue, plan.results);

  const auto dispatch = [&](const Region& table, int product) {
    int* claimed = plan.claimed ? place_of<int>(queue, plan.claimed) + product : nullptr;
    const Routing routing{place_of<TokenTile>(queue, table), layer.ids, static_cast<int>(layer.experts), product > 0};
    return Dispatch{routing, {}, place_of<int>(queue, plan.slot_experts), claimed};
  };
  Dispatch first = dispatch(plan.gate_up_table, 0);
  first.source = {place_of<int>(queue, plan.rows_of_x), Divisor(static_cast<int>(layer.top_k))};
  first.out_scales = place_of<float>(queue, plan.hidden_scales);
  first.out_scale_pitch = static_cast<int>(plan.hidden_scales.row_bytes / 4);
  launch_grouped(gate_up, plan.gate_up.shape, plan.gate_up_plan, plan.results, first, queue);
  launch_grouped(down, plan.down.shape, plan.down_plan, plan.down_operands, dispatch(plan.down_table, 1), queue);
  combine_slots(layer, plan, queue);
}

}  // namespace hotgemm
