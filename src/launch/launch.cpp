#include <algorithm>

#include "kernels/sizes.h"
#include "launch/call.h"
#include "launch/kernels.h"

namespace hotgemm {
namespace {

TileOrder make_tile_order(const Plan& plan) {
  const int band = std::min(plan.band, plan.token_units);
  return {plan.units,
          plan.row_units,
          plan.token_units / band,
          Divisor(plan.row_units * plan.token_units),
          Divisor(plan.row_units * band),
          Divisor(band),
          Divisor(std::max(plan.token_units % band, 1)),
          Divisor(plan.share_x),
          plan.share_weight,
          plan.rows,
          plan.info().tokens};
}

static_assert(kRepeatRows == 1 << 7);

EpilogueParams make_epilogue(const Call& call, const Operands& operands) {
  const hotgemm_problem& problem = call.problem;
  const Matrix& out = problem.out;
  const bool paired = out.column_stride == 1 && (problem.m == 1 || out.row_stride % 2 == 0) &&
                      (problem.batch == 1 || out.batch_stride % 2 == 0) &&
                      reinterpret_cast<uintptr_t>(out.data) % (uintptr_t{2} * bytes_of(out.dtype)) == 0;
  const bool accumulates = problem.beta != 0;
  return {out,
          accumulates ? out : problem.residual,
          problem.bias,
          operands.row_scales,
          operands.token_scales,
          problem.alpha,
          accumulates ? problem.beta : 1,
          {call.shape.n, call.shape.gated, static_cast<uint8_t>(call.plan.output == Output::kGated ? 7 : 0)},
          call.shape.m,
          problem.activation,
          paired};
}

}  // namespace

void launch(const Call& call) {
  const Plan& plan = call.plan;
  const Operands operands = stage_operands(call);
  const TileOrder order = make_tile_order(plan);
  const EpilogueParams epilogue = make_epilogue(call, operands);
  const bool quantized = is_quantized(call.shape.format);
  const Family family = plan.info().family;
  const auto run = [&](const driver::Kernel& kernel, const auto& params) {
    const driver::Grid grid{
        plan.blocks,    plan.threads, plan.cluster(), plan.shared_bytes, call.overlaps() && plan.in_order == 0,
        call.roomy_l1()};
    driver::launch(kernel, &params, grid, call.stream);
  };

  switch (family) {
    case Family::kDirect: {
      DirectParams params{operands.weight,         operands.x,           Divisor(plan.split),
                          Divisor(plan.row_units), call.constant_weight, epilogue};
      params.weight.row_bytes = int64_t{2} * call.shape.k;  // copies in scratch are padded, the caller's rows are not
      return run(direct_kernel(plan.kernel), params);
    }
    case Family::kSwapped: {
      SwappedParams params{Divisor(plan.cluster()),
                           Divisor(plan.split),
                           Divisor(plan.row_groups()),
                           plan.rows,
                           plan.k_partitions,
                           plan.epilogue_warpgroups,
                           plan.reduction_offset,
                           order,
                           {},
                           operands.weight,
                           operands.x,
                           operands.raw,
                           epilogue,
                           {}};
      params.mainloop = make_mainloop(call, operands, params.maps);
      return run(quantized ? swapped_quantized_kernel(plan.kernel) : swapped_dense_kernel(plan.kernel), params);
    }
    case Family::kWide:
    case Family::kUpright: {
      PersistentParams params{Divisor(plan.cluster()), plan.output, plan.staged_pieces, order, {}, epilogue, {}, {}};
      params.mainloop = make_mainloop(call, operands, params.maps);
      if (plan.output != Output::kGeneral) params.out_map = make_out_map(call);
      return run(quantized ? wide_quantized_kernel(plan.kernel) : wide_dense_kernel(plan.kernel), params);
    }
    case Family::kPortable:
      return run(portable_kernel(plan.kernel), PortableParams{operands.weight, operands.x, call.shape.steps(),
                                                              operands.inner_scales, order, epilogue});
  }
}

}  // namespace hotgemm
