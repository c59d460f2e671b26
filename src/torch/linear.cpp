#include "linear.h"

#include "kernels/epilogue/activation.h"

namespace hotgemm::binding {
namespace {

void check_epilogue_operand(Argument argument, Argument x) {
  check_same_device(argument, x);
  check_same_dtype_or_float(argument, x);
}

Matrices dense_weight(const Tensor& weight, const Tensor& x) {
  check_same_device({"weight", weight}, {"x", x});
  check_same_dtype({"weight", weight}, {"x", x});
  if (weight.dim() != 2) refuse("weight must have shape [N, K], but has shape ", text(weight.sizes()));
  return Matrices::of(weight);
}

Product dense_product(const LinearCall& call, const Matrices& weight, const Tensor& out, Flags flags) {
  return {call.operands(weight, out), call.epilogue(weight), flags};
}

}  // namespace

std::vector<int64_t> LinearCall::check(const Matrices& weight, const Tensor* out) const {
  const Argument input{"x", x};
  const int64_t n = weight.rows, k = weight.columns;
  check_has_kernel(input);
  std::vector<int64_t> shape = x.sizes().vec();
  if (shape.empty() || shape.back() != k) {
    refuse("x must have shape [..., ", k, "] to match a weight of shape ", text({n, k}), ", but has shape ",
           text(shape));
  }
  if (is_gated(activation) && n % 2 != 0) {
    refuse("a gated activation needs a weight with an even number of rows, but weight has ", n);
  }
  shape.back() = is_gated(activation) ? n / 2 : n;

  if (bias) {
    check_epilogue_operand({"bias", *bias}, input);
    check_broadcasts({"bias", *bias}, {n});
  }
  if (gain) {
    check_epilogue_operand({"rms_norm's gain", *gain}, input);
    if (!gain->sizes().equals({k})) {
      refuse("rms_norm's gain must have shape [", k, "], but has shape ", text(gain->sizes()));
    }
  }
  if (residual) {
    check_epilogue_operand({"residual", *residual}, input);
    check_broadcasts({"residual", *residual}, shape);
  }
  if (out != nullptr) check_out(*out, shape, input);
  return shape;
}

Tensor LinearCall::planned_result(const Matrices& weight, const OptionalTensor& out, Flags flags) const {
  const std::vector<int64_t> shape = check(weight, out ? &*out : nullptr);
  return out ? *out : allocate(shape, flags.result_dtype(x), Device(torch::headeronly::DeviceType::Meta));
}

hotgemm_problem LinearCall::epilogue(const Matrices& weight) const {
  hotgemm_problem problem = HOTGEMM_PROBLEM_INIT;
  if (bias) problem.bias = Matrices::of(*bias).broadcast(1, weight.rows).first();
  if (gain) problem.norm_gain = Matrices::of(*gain).first();
  problem.norm_epsilon = static_cast<float>(eps);
  problem.activation = static_cast<int32_t>(activation);
  return problem;
}

Operands LinearCall::operands(const Matrices& weight, const Tensor& out) const {
  Operands all{Matrices::of(x), weight, Matrices::of(out), std::nullopt};
  if (residual) all.residual = Matrices::of(*residual).broadcast(all.out.rows, all.out.columns);
  return all;
}

Tensor linear(const Tensor& x, const Tensor& weight, int64_t flags, const OptionalTensor& bias,
              const OptionalTensor& gain, double eps, int64_t activation, const OptionalTensor& residual) {
  const LinearCall call{x, bias, gain, eps, activation, residual};
  const Matrices dense = dense_weight(weight, x);
  Tensor out = allocate(call.check(dense, nullptr), Flags(flags).result_dtype(x), x.device());
  dense_product(call, dense, out, Flags(flags)).run();
  return out;
}

void linear_out(const Tensor& out, const Tensor& x, const Tensor& weight, int64_t flags, const OptionalTensor& bias,
                const OptionalTensor& gain, double eps, int64_t activation, const OptionalTensor& residual) {
  const LinearCall call{x, bias, gain, eps, activation, residual};
  const Matrices dense = dense_weight(weight, x);
  call.check(dense, &out);
  dense_product(call, dense, out, Flags(flags)).run();
}

std::string explain_linear(const std::string& card, const OptionalTensor& out, const Tensor& x, const Tensor& weight,
                           int64_t flags, const OptionalTensor& bias, const OptionalTensor& gain, double eps,
                           int64_t activation, const OptionalTensor& residual) {
  const LinearCall call{x, bias, gain, eps, activation, residual};
  const Matrices dense = dense_weight(weight, x);
  return dense_product(call, dense, call.planned_result(dense, out, Flags(flags)), Flags(flags)).explain(card);
}

}  // namespace hotgemm::binding
