#include "product.h"

#include <cstdlib>
#include <nlohmann/json.hpp>

#include "quantized.h"

namespace hotgemm::test {
namespace {

enum class Role : uint8_t { kInput, kWeight, kOutput };

// Fills in the C API's problem. `place` turns an operand into a hotgemm_matrix, and may put it on the device.
template <class Place>
hotgemm_problem problem_of(const Case& c, Values& values, const Place& place) {
  hotgemm_problem problem = HOTGEMM_PROBLEM_INIT;
  problem.batch = c.batch;
  problem.m = c.m;
  problem.n = c.n;
  problem.k = c.k;
  problem.alpha = c.alpha;
  problem.beta = c.beta;
  problem.activation = c.activation;
  problem.clamp = c.clamp;
  problem.norm_epsilon = kNormEpsilon;
  problem.quantization = c.quantization;

  const Shape out{c.batch, c.m, c.out_columns()};
  if (c.x_scales) {
    const int format = c.quantization.format;
    const hotgemm_dtype codes = format == HOTGEMM_INT8 || format == HOTGEMM_TERNARY ? HOTGEMM_I8 : HOTGEMM_E4M3;
    const Shape scales{1, c.m, format == HOTGEMM_FP8_BLOCK ? ceil_div(c.k, 128) : 1};
    problem.x = place(Role::kInput, {1, c.m, c.k}, codes, c.x, values.x_codes);
    problem.x_scales = place(Role::kInput, scales, HOTGEMM_F32, *c.x_scales, values.x_scales);
  } else {
    problem.x = place(Role::kInput, {c.batch, c.m, c.k}, c.dtype, c.x, values.x);
  }
  if (!c.is_quantized()) problem.weight = place(Role::kWeight, {c.batch, c.n, c.k}, c.dtype, c.weight, values.weight);
  problem.out = place(Role::kOutput, out, c.out_dtype, c.out, values.out);
  if (c.bias) problem.bias = place(Role::kInput, {1, 1, c.n}, c.bias->dtype, c.bias->layout, values.bias);
  if (c.norm_gain) {
    problem.norm_gain = place(Role::kInput, {1, 1, c.k}, c.norm_gain->dtype, c.norm_gain->layout, values.norm_gain);
  }
  if (c.residual) problem.residual = place(Role::kInput, out, c.out_dtype, *c.residual, values.residual);
  if (c.residual_is_out) problem.residual = problem.out;
  return problem;
}

}  // namespace

std::vector<std::string> compiled_kernels(bool grouped) {
  std::vector<std::string> names = nlohmann::json::parse(hotgemm_build_info()).at("kernels");
  std::erase_if(names, [&](const std::string& name) { return name.starts_with("grouped_") != grouped; });
  // Only a layer with a lone token reaches these, so experts_test.cpp runs them.
  std::erase_if(names, [](const std::string& name) { return name.starts_with("grouped_gemv"); });
  return names;
}

int seed_count() {
  const char* count = std::getenv("HOTGEMM_TEST_SEEDS");
  return count ? std::stoi(count) : 60;
}

hotgemm_options options_of(const Case& c) {
  hotgemm_options options = HOTGEMM_OPTIONS_INIT;
  options.sm_limit = c.sm_limit;
  options.portable = c.portable;
  options.constant_weight = c.constant_weight;
  options.allow_tf32 = c.allow_tf32;
  options.batch_invariant = c.batch_invariant;
  return options;
}

std::vector<Plan> parse_plans(const char* json) {
  std::vector<Plan> plans;
  for (const auto& plan : nlohmann::json::parse(json)) {
    plans.push_back({plan.at("plan"), plan.at("kernel"), plan.at("family"), plan.at("split"), plan.at("blocks"),
                     plan.at("tile"), plan.at("share"), !plan.at("packs").empty()});
  }
  return plans;
}

std::vector<Plan> plans_of(const Case& c) {
  backend::begin(c.card, c.seed);
  Values none;
  const hotgemm_problem problem =
      problem_of(c, none, [](Role, Shape shape, hotgemm_dtype dtype, const Layout& layout, std::vector<float>&) {
        return outline(shape, dtype, layout);
      });
  const hotgemm_options options = options_of(c);
  const char* json = nullptr;
  if (hotgemm_list_plans(&problem, &options, nullptr, &json) != HOTGEMM_OK) {
    throw std::runtime_error((testing::Message() << hotgemm_last_error() << "\nproblem: " << c).GetString());
  }
  return parse_plans(json);
}

Product::Product(const Case& c, Values values) : options(options_of(c)), case_(c), values_(std::move(values)) {
  backend::begin(c.card, c.seed);
  problem = problem_of(
      c, values_, [&](Role role, Shape shape, hotgemm_dtype dtype, const Layout& layout, std::vector<float>& elements) {
        Matrix matrix(shape, dtype, layout, elements);
        const hotgemm_matrix view = matrix.view();
        elements = matrix.values();
        if (role == Role::kOutput) {
          out_ = std::make_unique<Matrix>(std::move(matrix));
        } else {
          const bool constant = role == Role::kWeight && c.constant_weight;
          inputs_.emplace_back(std::move(matrix), constant ? Access::kConstant : Access::kInput);
        }
        return view;
      });
  if (c.is_quantized()) {
    packed_weight_ = pack(c, values_.plain_weight);
    problem.weight.data = packed_weight_->device();
  }
}

bool Product::accepts(const std::string& plan) const {
  hotgemm_options forced = options;
  forced.plan = plan.c_str();
  size_t bytes = 0;
  return hotgemm_scratch_bytes(&problem, &forced, &bytes) == HOTGEMM_OK;
}

void Product::upload() {
  backend::begin(case_.card, case_.seed);
  for (const auto& [matrix, access] : inputs_) matrix.upload(access);
  out_->upload(Access::kOutput);
  if (packed_weight_) packed_weight_->upload(case_.constant_weight ? Access::kConstant : Access::kInput);
}

testing::AssertionResult Product::runs(const std::string& plan) {
  upload();
  hotgemm_options forced = options;
  if (!plan.empty()) forced.plan = plan.c_str();

  // Asked first, because a GPU answers nothing once a kernel has faulted.
  const char* json = nullptr;
  plan_ = plan;
  if (hotgemm_explain(&problem, &forced, nullptr, &json) != HOTGEMM_OK) return failure(hotgemm_last_error());
  plan_ = nlohmann::json::parse(json).at("plan");

  size_t scratch_bytes = 0;
  if (hotgemm_scratch_bytes(&problem, &forced, &scratch_bytes) != HOTGEMM_OK) return failure(hotgemm_last_error());
  const Buffer scratch(scratch_bytes);
  scratch.upload(Access::kOutput);

  if (hotgemm_gemm(&problem, &forced, scratch.device(), scratch_bytes, nullptr) != HOTGEMM_OK) {
    return failure(hotgemm_last_error());
  }
  if (const auto complaint = backend::finish()) return failure(*complaint);
  const bool result_is_empty = case_.batch * case_.m * case_.n == 0;
  if (!result_is_empty && backend::triggered_early().value_or(false)) return failure("triggered before its wait");

  if (!scratch.download()) return failure("wrote outside the scratch memory");
  for (const auto& [matrix, access] : inputs_) {
    if (!matrix.is_unchanged()) return failure("wrote to an input or its guards");
  }
  if (packed_weight_ && !packed_weight_->is_unchanged()) return failure("wrote to the weight or its guards");
  std::optional<std::vector<float>> elements = out_->download();
  if (!elements) return failure("wrote to the guard bytes round or between out's elements");
  result = std::move(*elements);
  return testing::AssertionSuccess();
}

testing::AssertionResult Product::is_right(const std::string& plan) {
  if (const testing::AssertionResult ran = runs(plan); !ran) return ran;
  if (expected_.empty()) expected_ = reference(case_, values_);

  const std::string wrong = differences(result, expected_, case_.out_columns());
  return wrong.empty() ? testing::AssertionSuccess() : failure(wrong);
}

testing::AssertionResult Product::failure(const std::string& what) const {
  return testing::AssertionFailure() << "\n" << what << "\nproblem: " << case_ << "\nplan: " << plan_ << "\n";
}

}  // namespace hotgemm::test
