#include "linear.h"

#include "epilogue.h"
#include "product.h"
#include "quantized.h"
#include "weight.h"

namespace hotgemm::binding {

std::string linear_arguments(Storage storage) {
  return std::string(storage == Storage::kDense ? "Tensor x, Tensor weight"
                                                : "Tensor x, Tensor packed, int n, int k, int kind") +
         ", int flags, Tensor? bias=None, Tensor? gain=None, float eps=0.0, int activation=0, Tensor? residual=None, "
         "float[]? clamp=None";
}

namespace {

Weight read_weight(Stack& stack, Storage storage) {
  auto tensor = stack.next<Tensor>();
  if (storage == Storage::kDense) return {std::move(tensor), std::nullopt};
  const auto n = stack.next<int64_t>(), k = stack.next<int64_t>(), kind = stack.next<int64_t>();
  return {std::move(tensor), describe(n, k, kind)};
}

struct Call {
  // Checks the arguments, and `out` if there is one. Gives the result's shape.
  std::vector<int64_t> check(const Matrices& matrix, const Tensor* out) const;

  [[nodiscard]] Product product(const Matrices& matrix, const Tensor& out) const;

  Stack& stack;
  Storage storage;

  // In the order of linear_arguments.
  Tensor x = stack.next<Tensor>();
  Weight weight = read_weight(stack, storage);
  Flags flags{stack.next<int64_t>()};
  OptionalTensor bias = stack.next<OptionalTensor>();
  OptionalTensor gain = stack.next<OptionalTensor>();
  float eps = static_cast<float>(stack.next<double>());
  int32_t activation = static_cast<int32_t>(stack.next<int64_t>());
  OptionalTensor residual = stack.next<OptionalTensor>();
  Clamp clamp = stack.next<Clamp>();
};

std::vector<int64_t> Call::check(const Matrices& matrix, const Tensor* out) const {
  const Argument input{"x", x};
  const int64_t n = matrix.rows, k = matrix.columns;
  if (!weight.packed && weight.tensor.dim() != 2) {
    refuse("weight must have shape [N, K], but has shape ", text(weight.tensor.sizes()));
  }
  check_has_kernel(input);
  std::vector<int64_t> shape = x.sizes().vec();
  if (shape.empty() || shape.back() != k) {
    refuse("x must have shape [..., ", k, "] to match a weight of shape ", text({n, k}), ", but has shape ",
           text(shape));
  }
  shape.back() = activated_columns(activation, "weight", n);

  if (bias) {
    check_companion({"bias", *bias}, input);
    check_broadcasts({"bias", *bias}, {n});
  }
  if (gain) check_gain(*gain, x);
  if (residual) {
    check_companion({"residual", *residual}, input);
    check_broadcasts({"residual", *residual}, shape);
  }
  if (out != nullptr) check_out(*out, shape, input);
  return shape;
}

Product Call::product(const Matrices& matrix, const Tensor& out) const {
  hotgemm_problem problem = HOTGEMM_PROBLEM_INIT;
  if (bias) problem.bias = Matrices::of(*bias).broadcast(1, matrix.rows).first();
  if (gain) problem.norm_gain = Matrices::of(*gain).first();
  problem.norm_epsilon = eps;
  problem.activation = activation;
  problem.quantization = weight.quantization();
  problem.clamp = c_clamp(clamp);

  Operands operands{Matrices::of(x), matrix, Matrices::of(out), std::nullopt};
  if (residual) operands.residual = Matrices::of(*residual).broadcast(operands.out.rows, operands.out.columns);
  return {std::move(operands), problem, flags};
}

}  // namespace

template <Storage kStorage>
Tensor Linear<kStorage>::returning(Stack& stack) {
  const Call call{stack, kStorage};
  const Matrices matrix = call.weight.checked("weight", call.x);
  call.weight.check_bytes();
  Tensor out = allocate(call.check(matrix, nullptr), call.flags.result_dtype(call.x), call.x.device());
  call.product(matrix, out).run();
  return out;
}

template <Storage kStorage>
void Linear<kStorage>::writing(Stack& stack) {
  const auto out = stack.next<Tensor>();
  const Call call{stack, kStorage};
  const Matrices matrix = call.weight.checked("weight", call.x);
  call.weight.check_bytes();
  call.check(matrix, &out);
  call.product(matrix, out).run();
}

template <Storage kStorage>
std::string Linear<kStorage>::explaining(Stack& stack) {
  const auto card = stack.next<std::string>();
  const auto out = stack.next<OptionalTensor>();
  const Call call{stack, kStorage};
  const Matrices matrix = call.weight.checked("weight", call.x);
  const std::vector<int64_t> shape = call.check(matrix, out ? &*out : nullptr);
  return call.product(matrix, out ? *out : stand_in(shape, call.flags.result_dtype(call.x))).explain(card);
}

template struct Linear<Storage::kDense>;
template struct Linear<Storage::kPacked>;

}  // namespace hotgemm::binding
