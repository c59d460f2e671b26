#include <algorithm>

#include "families/family.h"
#include "launch/kernels.h"

namespace hotgemm {

SchedulerParams make_scheduler(const Call& call) {
  const Plan& plan = call.plan;
  const int band = std::min(plan.band, plan.token_units);
  const Raster raster{plan.units,
                      plan.row_units,
                      plan.token_units / band,
                      Divisor(plan.row_units * (call.shape.grouping ? 1 : plan.token_units)),
                      Divisor(plan.row_units * band),
                      Divisor(band),
                      Divisor(std::max(plan.token_units % band, 1)),
                      Divisor(plan.share_x),
                      plan.share_weight,
                      plan.rows,
                      plan.info().tokens,
                      call.shape.m};
  Routing routing = call.dispatch.routing;
  routing.settled |= static_cast<bool>(plan.scratch.prepared_x);
  return {Divisor(plan.cluster()), Divisor(plan.split), plan.steps(call.shape.k), plan.share(), raster, routing};
}

EpilogueParams make_epilogue(const Call& call, const Operands& operands) {
  const hotgemm_problem& problem = call.problem;
  const Matrix& out = problem.out;
  const bool paired = out.column_stride == 1 && (problem.m == 1 || out.row_stride % 2 == 0) &&
                      (problem.batch == 1 || out.batch_stride % 2 == 0) &&
                      reinterpret_cast<uintptr_t>(out.data) % (uintptr_t{2} * bytes_of(out.dtype)) == 0;
  const bool accumulates = problem.beta != 0;
  static_assert(kRepeatRows == 1 << 7);
  const Rows rows{call.shape.n, call.shape.gated, call.shape.halved(),
                  static_cast<uint8_t>(call.plan.output == Output::kGated ? 7 : 0)};
  return {out,
          accumulates ? out : problem.residual,
          problem.bias,
          operands.row_scales,
          operands.token_scales,
          problem.alpha,
          accumulates ? problem.beta : 1,
          rows,
          paired,
          {problem.activation, problem.clamp.limit, problem.clamp.alpha, problem.clamp.offset},
          operands.source,
          operands.inner_scales.expert_words,
          operands.token_scale_stride};
}

void launch_product(const Call& call, const void* params) {
  const Plan& plan = call.plan;
  const driver::Grid grid{plan.blocks,
                          plan.threads,
                          plan.cluster(),
                          plan.shared_bytes,
                          call.overlaps() && plan.in_order == 0,
                          plan.info().host().needs_roomy_l1()};
  driver::launch(product_kernel(plan.kernel), params, grid, call.stream);
}

void launch(const Call& call) { call.plan.info().host().launch(call, stage_operands(call)); }

}  // namespace hotgemm
