// `grouped_linear`.
#include "epilogue.h"
#include "flags.h"
#include "launch.h"
#include "operators.h"
#include "weight.h"

namespace hotgemm::binding {
namespace {

struct GroupedCall {
  static const char* schema() {
    return "Tensor x, Tensor weight, int[]? packing, Tensor offsets, int flags, Tensor? bias=None, int activation=0, "
           "float[]? clamp=None";
  }

  Stack& stack;
  Tensor x = stack.next<Tensor>();
  Weight weight = Weight::read_experts(stack);
  Tensor offsets = stack.next<Tensor>();
  Flags flags{stack.next<int64_t>()};
  OptionalTensor bias = stack.next<OptionalTensor>();
  int32_t activation = static_cast<int32_t>(stack.next<int64_t>());
  Clamp clamp = stack.next<Clamp>();

  Result check(const Tensor* out) const {
    const Argument input{"x", x};
    check_16_bit(input);
    const auto sizes = weight.check_experts("weight", input);
    const auto [groups, n, k] = sizes;
    if (x.dim() != 2 || x.size(1) != k) {
      refuse("x must have shape [M, ", k, "] to match weight of shape ", text(sizes), ", but has shape ",
             text(x.sizes()));
    }
    std::vector<int64_t> shape{x.size(0), activated_columns(activation, "weight", n)};
    check_indices({"offsets", offsets}, input);
    check_shape("offsets", offsets.sizes(), {groups});
    if (bias) check_addend({"bias", *bias}, {groups, n}, input);
    if (out != nullptr) check_out(*out, shape, input);
    return {std::move(shape), flags.result_dtype(input.dtype), input.device};
  }

  void run(const Tensor& out) const {
    weight.check_bytes();
    if (out.numel() == 0) return;
    prepare_to_write(out);
    launch<hotgemm_grouped_scratch_bytes, hotgemm_grouped>(problem(out), flags.options(), x.device());
  }

  [[nodiscard]] std::string explain(const Tensor& out, const std::string& card) const {
    return plan<hotgemm_grouped_explain>(problem(out), flags.options(), x.device(), card);
  }

 private:
  [[nodiscard]] hotgemm_grouped_problem problem(const Tensor& out) const {
    hotgemm_grouped_problem p{sizeof(p)};
    p.groups = weight.expert_count();
    p.m = x.size(0);
    p.n = weight.matrices().rows;
    p.k = x.size(1);
    p.x = Matrices::of(x).first();
    p.weight = weight.matrices().all();
    p.offsets = Matrices::of(offsets).first();
    p.bias = optional_matrix(bias, p.groups, p.n);
    p.out = Matrices::of(out).first();
    p.quantization = weight.quantization();
    p.activation = activation;
    p.clamp = c_clamp(clamp);
    return p;
  }
};

}  // namespace

Forms grouped_linear_forms() { return forms_of<GroupedCall>("grouped_linear"); }

}  // namespace hotgemm::binding
