// `linear`, with a dense weight or a packed one.
#include "epilogue.h"
#include "operators.h"
#include "product.h"
#include "weight.h"

namespace hotgemm::binding {
namespace {

template <bool kPacked>
struct LinearCall {
  static std::string schema() {
    return std::string(kPacked ? "Tensor x, Tensor packed, int n, int k, int kind" : "Tensor x, Tensor weight") +
           ", int flags, Tensor? bias=None, Tensor? gain=None, float eps=0.0, int activation=0, Tensor? residual=None, "
           "float[]? clamp=None" +
           (kPacked ? ", Tensor? x_scales=None" : "");
  }

  Stack& stack;
  Tensor x = stack.next<Tensor>();
  Weight weight{stack.next<Tensor>(), read_packing()};
  Flags flags{stack.next<int64_t>()};
  OptionalTensor bias = stack.next<OptionalTensor>();
  OptionalTensor gain = stack.next<OptionalTensor>();
  float eps = static_cast<float>(stack.next<double>());
  int32_t activation = static_cast<int32_t>(stack.next<int64_t>());
  OptionalTensor residual = stack.next<OptionalTensor>();
  Clamp clamp = stack.next<Clamp>();
  OptionalTensor x_scales = kPacked ? stack.next<OptionalTensor>() : std::nullopt;

  Result check(const Tensor* out) const {
    const Argument input{"x", x};
    const auto [n, k] = weight.check_matrix(input);
    std::vector<int64_t> shape = x.sizes().vec();
    if (shape.empty() || shape.back() != k) {
      refuse("x must have shape [..., ", k, "] to match a weight of shape ", text({n, k}), ", but has shape ",
             text(shape));
    }
    const Dtype dtype = out != nullptr ? out->scalar_type() : flags.result_dtype(input.dtype);
    Argument model = input;  // what the other tensors must be like
    if (x_scales) {
      check_quantized_x(input, {"x_scales", *x_scales}, shape);
      model.name = "the result";
      model.dtype = dtype;
    } else if (kPacked && !is_16_bit(input.dtype)) {
      refuse("x must be float16 or bfloat16 for a quantized weight on a GPU, but is ", text(input.dtype));
    }
    check_has_kernel(model);
    shape.back() = activated_columns(activation, "weight", n);

    if (bias) check_addend({"bias", *bias}, {n}, model);
    if (gain) check_gain(*gain, model);
    if (residual) check_addend({"residual", *residual}, shape, model);
    if (out != nullptr) check_out(*out, shape, model);
    return {std::move(shape), dtype, input.device};
  }

  void run(const Tensor& out) const {
    weight.check_bytes();
    product(out).run();
  }

  [[nodiscard]] std::string explain(const Tensor& out, const std::string& card) const {
    return product(out).explain(card);
  }

 private:
  std::optional<hotgemm_plain_weight> read_packing() {
    if (!kPacked) return std::nullopt;
    const auto n = stack.next<int64_t>(), k = stack.next<int64_t>(), kind = stack.next<int64_t>();
    return describe(n, k, kind);
  }

  [[nodiscard]] int64_t scales_per_token() const {
    constexpr int64_t kBlock = 128;
    return weight.quantization().format == HOTGEMM_FP8_BLOCK ? (x.sizes().back() + kBlock - 1) / kBlock : 1;
  }

  // The C API knows which of the two dtypes the weight's format takes.
  void check_quantized_x(const Argument& input, const Argument& scales, std::vector<int64_t> shape) const {
    if (input.dtype != Dtype::Char && input.dtype != Dtype::Float8_e4m3fn) {
      refuse("x must be int8 or float8_e4m3fn with x_scales, but is ", text(input.dtype));
    }
    check_same_device(scales, input);
    if (scales.dtype != Dtype::Float) refuse("x_scales must be float32, but is ", text(scales.dtype));
    shape.back() = scales_per_token();
    check_broadcasts(scales, shape);
  }

  [[nodiscard]] Product product(const Tensor& out) const {
    Operands operands{Matrices::of(x), weight.matrices(), Matrices::of(out)};
    const int64_t rows = operands.out.rows;
    if (residual) operands.residual = Matrices::of(*residual).broadcast(rows, operands.out.columns);
    if (x_scales) operands.x_scales = Matrices::of(*x_scales).broadcast(rows, scales_per_token());

    hotgemm_problem problem = HOTGEMM_PROBLEM_INIT;
    problem.bias = optional_matrix(bias, 1, operands.weight.rows);
    problem.norm_gain = optional_matrix(gain, 1, operands.weight.columns);
    problem.norm_epsilon = eps;
    problem.activation = activation;
    problem.quantization = weight.quantization();
    problem.clamp = c_clamp(clamp);
    return {std::move(operands), problem, flags};
  }
};

}  // namespace

Forms linear_forms() { return forms_of<LinearCall<false>>("linear"); }
Forms quantized_linear_forms() { return forms_of<LinearCall<true>>("quantized_linear"); }

}  // namespace hotgemm::binding
