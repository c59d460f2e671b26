// `experts`.
#include "epilogue.h"
#include "flags.h"
#include "launch.h"
#include "operators.h"
#include "tokens.h"
#include "weight.h"

namespace hotgemm::binding {
namespace {

struct ExpertsCall {
  static const char* schema() {
    return "Tensor x, Tensor gate_up, int[]? gate_up_packing, Tensor down, int[]? down_packing, Tensor ids, "
           "Tensor weights, int flags, int activation, float[]? clamp, Tensor? gate_up_bias, Tensor? down_bias, "
           "Tensor? gain, float eps, Tensor? residual";
  }

  Stack& stack;
  Tensor x = stack.next<Tensor>();
  Weight gate_up = Weight::read_experts(stack);
  Weight down = Weight::read_experts(stack);
  Tensor ids = stack.next<Tensor>();
  Tensor weights = stack.next<Tensor>();
  Flags flags{stack.next<int64_t>()};
  int32_t activation = static_cast<int32_t>(stack.next<int64_t>());
  Clamp clamp = stack.next<Clamp>();
  OptionalTensor gate_up_bias = stack.next<OptionalTensor>();
  OptionalTensor down_bias = stack.next<OptionalTensor>();
  OptionalTensor gain = stack.next<OptionalTensor>();
  float eps = static_cast<float>(stack.next<double>());
  OptionalTensor residual = stack.next<OptionalTensor>();

  Result check(const Tensor* out) const {
    const Argument input{"x", x};
    check_16_bit(input);
    const auto first = gate_up.check_experts("gate_up", input), second = down.check_experts("down", input);
    const auto [experts, rows, hidden] = first;
    const Sizes shape = x.sizes();
    if (shape.empty() || shape.back() != hidden) {
      refuse("x must have shape [..., ", hidden, "] to match gate_up of shape ", text(first), ", but has shape ",
             text(shape));
    }
    check_shape("down", second, {experts, hidden, activated_columns(activation, "gate_up", rows)});
    check_routing(input);

    if (gate_up_bias) check_addend({"gate_up_bias", *gate_up_bias}, {experts, rows}, input);
    if (down_bias) check_addend({"down_bias", *down_bias}, {experts, hidden}, input);
    if (gain) check_gain(*gain, input);
    if (residual) check_addend({"residual", *residual}, shape, input);
    if (out != nullptr) check_out(*out, shape, input);
    return {shape.vec(), flags.result_dtype(input.dtype), input.device};
  }

  void run(const Tensor& out) const {
    gate_up.check_bytes();
    down.check_bytes();
    if (out.numel() == 0) return;
    prepare_to_write(out);
    Tokens tokens(x);
    launch<hotgemm_experts_scratch_bytes, hotgemm_experts>(problem(tokens, out), flags.options(), x.device());
    tokens.write_back();
  }

  [[nodiscard]] std::string explain(const Tensor& out, const std::string& card) const {
    Tokens tokens(x);
    return tokens.with_copies(plan<hotgemm_experts_explain>(problem(tokens, out), flags.options(), x.device(), card));
  }

 private:
  void check_routing(const Argument& input) const {
    check_indices({"ids", ids}, input);
    const Sizes shape = x.sizes(), slots = ids.sizes();
    if (slots.size() != shape.size() || !std::equal(shape.begin(), shape.end() - 1, slots.begin())) {
      refuse("ids must have a row of top_k for each row of x, which has shape ", text(shape), ", but has shape ",
             text(slots));
    }
    check_top_k(slots.back(), HOTGEMM_MAX_TOP_K);
    check_companion({"weights", weights}, input);
    check_shape("weights", weights.sizes(), slots);
  }

  hotgemm_experts_problem problem(Tokens& tokens, const Tensor& out) const {
    const Matrices first = gate_up.matrices();
    hotgemm_experts_problem p{sizeof(p)};
    p.tokens = tokens.count();
    p.top_k = ids.sizes().back();
    p.experts = gate_up.expert_count();
    p.hidden = first.columns;
    p.intermediate = activated_columns(activation, "gate_up", first.rows);
    p.x = tokens.input("x", x, p.hidden);
    p.ids = tokens.input("ids", ids, p.top_k);
    p.weights = tokens.input("weights", weights, p.top_k);
    p.out = tokens.output(out);
    p.gate_up = first.all();
    p.down = down.matrices().all();
    p.gate_up_quantization = gate_up.quantization();
    p.down_quantization = down.quantization();
    p.gate_up_bias = optional_matrix(gate_up_bias, p.experts, first.rows);
    p.down_bias = optional_matrix(down_bias, p.experts, p.hidden);
    if (residual) p.residual = tokens.input("residual", *residual, p.hidden);
    p.norm_gain = optional_matrix(gain, 1, p.hidden);
    p.norm_epsilon = eps;
    p.activation = activation;
    p.clamp = c_clamp(clamp);
    p.interleaved = flags.interleaved() ? 1 : 0;
    return p;
  }
};

}  // namespace

Forms experts_forms() { return forms_of<ExpertsCall>("experts"); }

}  // namespace hotgemm::binding
