// `route`.
#include <algorithm>

#include "flags.h"
#include "launch.h"
#include "operators.h"
#include "tokens.h"
#include "weight.h"

namespace hotgemm::binding {
namespace {

void check(const Argument& logits, int64_t top_k, const OptionalTensor& bias, int64_t groups, int64_t kept_groups) {
  check_has_kernel(logits);
  if (logits.tensor.dim() == 0) refuse("logits must have shape [..., E], but has shape []");
  const int64_t experts = logits.tensor.sizes().back();
  check_expert_count("logits", experts);
  if (groups < 1 || experts % groups != 0) refuse(experts, " experts do not form ", groups, " equal groups");
  if (kept_groups < 1 || kept_groups > groups) refuse("of ", groups, " groups, ", kept_groups, " cannot be kept");
  check_top_k(top_k, std::min<int64_t>(HOTGEMM_MAX_TOP_K, experts / groups * kept_groups));
  if (!bias) return;
  const Argument argument{"bias", *bias};
  check_same_device(argument, logits);
  check_has_kernel(argument);
  check_shape("bias", bias->sizes(), {experts});
}

}  // namespace

std::tuple<Tensor, Tensor> route(const Tensor& logits, int64_t top_k, int64_t flags, int64_t score, bool renormalize,
                                 const OptionalTensor& bias, int64_t groups, int64_t kept_groups, double scale) {
  const Argument input{"logits", logits};
  check(input, top_k, bias, groups, kept_groups);
  std::vector<int64_t> shape = logits.sizes().vec();
  const int64_t experts = std::exchange(shape.back(), top_k);
  const Tensor ids = allocate(shape, Dtype::Int, input.device), weights = allocate(shape, Dtype::Float, input.device);
  if (ids.numel() == 0) return {ids, weights};

  Tokens tokens(logits);
  hotgemm_route_problem p{sizeof(p), tokens.count(), experts, top_k};
  p.logits = tokens.input("logits", logits, experts);
  p.bias = optional_matrix(bias, 1, experts);
  p.ids = tokens.output(ids);
  p.weights = tokens.output(weights);
  p.score = static_cast<int32_t>(score);
  p.renormalize = renormalize ? 1 : 0;
  if (kept_groups < groups) {
    p.groups = static_cast<int32_t>(groups);
    p.kept_groups = static_cast<int32_t>(kept_groups);
  }
  p.scale = static_cast<float>(scale);

  const hotgemm_options options = Flags(flags).options();
  const auto guard = make_current(input.device);
  check_status(hotgemm_route(&p, &options, current_stream(input.device)));
  return {ids, weights};
}

}  // namespace hotgemm::binding
