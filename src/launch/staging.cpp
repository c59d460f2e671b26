#include <algorithm>

#include "families/family.h"
#include "formats/packed_layout.h"
#include "launch/kernels.h"

namespace hotgemm {
namespace {

// These kernels loop over their work, so any number of blocks will do.
driver::Grid looping_grid(const Call& call, int units, int threads, int shared_bytes) {
  return {call.limited() ? std::min(units, call.shape.sm_limit) : units,
          threads,
          1,
          shared_bytes,
          call.overlaps(),
          call.plan.info().host().needs_roomy_l1()};
}

Operand in_place(const Matrix& matrix, const Shape& shape, bool batched, Layout layout) {
  const int bytes = bytes_of_any(matrix.dtype);
  return {static_cast<const uint8_t*>(matrix.data),
          batched ? matrix.batch_stride * bytes : 0,
          matrix.row_stride * bytes,
          matrix.column_stride * bytes,
          int64_t{shape.k} * bytes,
          layout == Layout::kKMajor};
}

Operand in_scratch(const Call& call, const Region& region, int rows, bool batched) {
  return {
      call.scratch + region.offset, batched ? rows * region.row_bytes : 0, region.row_bytes, 0, region.row_bytes, true};
}

Operand relayout(const Call& call, const Matrix& from, int rows, bool batched, const Region& to) {
  const int row_tiles = ceil_div(rows, kRelayoutTile);
  const int k_tiles = ceil_div(call.shape.k, kRelayoutTile);
  const RelayoutParams params{from,
                              call.scratch + to.offset,
                              to.row_bytes,
                              rows,
                              call.shape.k,
                              (batched ? call.shape.batch : 1) * row_tiles * k_tiles,
                              Divisor(row_tiles),
                              Divisor(k_tiles)};
  driver::launch(relayout_kernel(*call.shape.format), &params,
                 looping_grid(call, params.tiles, kRelayoutThreads, kRelayoutTile * (kRelayoutTile + 1) * 4),
                 call.stream);
  return in_scratch(call, to, rows, batched);
}

void prepare(const Call& call, const Operands& operands) {
  constexpr int kPrefetchedBytes = 4 << 20;
  const RawX& raw = operands.raw;
  const Scratch& scratch = call.plan.scratch;
  // The thread count fixes the order of the norm's sum, so it follows from K alone.
  const int threads = std::min(round_up(ceil_div(call.shape.k, 16), kWarpThreads), kPrepareMaxThreads);
  const int lap_columns = 8 * prepare_runs(call.shape.raw_x_regular) * threads;
  const PrepareParams params{raw,
                             call.scratch + scratch.prepared_x.offset,
                             reinterpret_cast<float*>(call.scratch + scratch.x_scales.offset),
                             scratch.prepared_x.row_bytes,
                             Divisor(call.shape.m),
                             call.shape.x_rows(),
                             static_cast<int>(scratch.x_scales.row_bytes / 4),
                             ceil_div(round_up(call.shape.k, kScaleBlock), lap_columns),
                             static_cast<int>(ceil_div(kPrefetchedBytes, 2 * int64_t{call.shape.k} + 1)),
                             !call.shape.grouping || call.dispatch.routing.settled,
                             raw.order != nullptr ? call.dispatch.slot_experts : nullptr,
                             call.dispatch.source,
                             operands.inner_scales.expert_words};
  // Starting a block of one warp takes longer than its row's bytes do, and a layer of experts has many such rows.
  const int blocks = threads == kWarpThreads ? std::min(params.all_tokens, 32 * call.device.sms) : params.all_tokens;
  driver::launch(prepare_kernel(call.shape.format->x_quantization(), call.shape.raw_x_regular ? raw.x.dtype : 0),
                 &params, looping_grid(call, blocks, threads, kStatisticsBytes), call.stream);
}

void stage_quantized_x(const Call& call, Operands& operands) {
  const Shape& shape = call.shape;
  const Matrix& scales = call.problem.x_scales;
  const Region &codes = call.plan.scratch.prepared_x, &copied_scales = call.plan.scratch.x_scales;
  if (codes) operands.x = in_scratch(call, codes, shape.m, false);
  if (!copied_scales) {
    operands.token_scales = operands.inner_scales.x = static_cast<const float*>(scales.data);
    operands.token_scale_stride = scales.row_stride;
    operands.inner_scales.x_pitch = static_cast<int>(scales.column_stride);
  }
  if (!codes && !copied_scales) return;
  const CopyQuantizedParams params{
      call.problem.x,
      scales,
      codes ? call.scratch + codes.offset : nullptr,
      copied_scales ? reinterpret_cast<float*>(call.scratch + copied_scales.offset) : nullptr,
      codes.row_bytes,
      shape.m,
      shape.k,
      shape.format->has_blocks() ? shape.steps() : 1,
      static_cast<int>(copied_scales.row_bytes / 4)};
  const int64_t blocks = ceil_div(std::max(codes.bytes, copied_scales.bytes / 4), kCopyThreads);
  driver::launch(copy_quantized_kernel(), &params,
                 looping_grid(call, static_cast<int>(std::min<int64_t>(blocks, 1024)), kCopyThreads, 0), call.stream);
}

// Fills in what lies in a packed weight.
void find_packed_parts(const Call& call, Operands& operands) {
  const hotgemm_quantization& how = call.problem.quantization;
  const Shape& shape = call.shape;
  const PackedLayout layout = packed_layout(*shape.format, shape.n, shape.k, how);
  const auto* packed = static_cast<const uint8_t*>(call.problem.weight.data);
  const Region& x_scales = call.plan.scratch.x_scales;
  operands.weight = {packed, shape.grouping ? layout.expert_stride() : 0, layout.row_bytes, 0, layout.row_bytes, true};
  operands.row_scales = reinterpret_cast<const float*>(packed + layout.row_scales_offset);
  operands.token_scales = reinterpret_cast<const float*>(call.scratch + x_scales.offset);
  operands.token_scale_stride = 1;
  operands.inner_scales = {reinterpret_cast<const uint32_t*>(packed + layout.entries_offset),
                           operands.token_scales,
                           static_cast<int>(layout.entry_pitch),
                           static_cast<int>(x_scales.row_bytes / 4),
                           shape.entries_per_step,
                           layout.expert_stride() / 4};
  if (how.reordered != 0) operands.raw.order = reinterpret_cast<const int*>(packed + layout.order_offset);
}

}  // namespace

Operands stage_operands(const Call& call) {
  const Shape& shape = call.shape;
  const Scratch& scratch = call.plan.scratch;
  Operands operands{};
  const float inverse_k = 1 / static_cast<float>(std::max(shape.k, 1));
  operands.raw = {call.problem.x, call.problem.norm_gain, nullptr, shape.k, inverse_k, call.problem.norm_epsilon};
  if (shape.format->is_quantized()) {
    find_packed_parts(call, operands);
  } else if (scratch.relaid_weight) {
    operands.weight = relayout(call, call.problem.weight, shape.n, shape.weight_batched, scratch.relaid_weight);
  } else {
    operands.weight = in_place(call.problem.weight, shape, shape.weight_batched, shape.weight_layout);
  }

  operands.source = operands.raw.order == nullptr ? call.dispatch.source : TokenSource{};
  Matrix x = call.problem.x;
  operands.x = in_place(x, shape, shape.x_batched, shape.x_layout);
  if (shape.x_quantized) {
    stage_quantized_x(call, operands);
  } else if (scratch.prepared_x) {
    prepare(call, operands);
    operands.x = in_scratch(call, scratch.prepared_x, shape.m, shape.x_batched);
    const int64_t pitch = scratch.prepared_x.row_bytes / bytes_of(x.dtype);
    x = {call.scratch + scratch.prepared_x.offset, x.dtype, shape.m * pitch, pitch, 1};
  }
  if (scratch.relaid_x) operands.x = relayout(call, x, shape.m, shape.x_batched, scratch.relaid_x);
  return operands;
}

}  // namespace hotgemm
