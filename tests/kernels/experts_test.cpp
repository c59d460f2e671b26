// Layers of experts, held to their products run one by one. Those have tests of their own.
#include <algorithm>
#include <cmath>
#include <map>
#include <nlohmann/json.hpp>

#include "operands.h"

namespace hotgemm::test {
namespace {

struct LayerCase {
  Case gate_up, down;  // their m is the tokens; down has the layer's output and options
  int experts, top_k;
  std::vector<int64_t> ids;
  hotgemm_dtype ids_dtype = HOTGEMM_I64, weights_dtype = HOTGEMM_F32;
  bool interleaved = false;  // of dense experts alone
};

// Takes a row from each half of a matrix in turn.
std::vector<float> interleave(const std::vector<float>& halves, size_t rows) {
  const size_t columns = halves.size() / rows;
  std::vector<float> mixed(halves.size());
  for (size_t i = 0; i < mixed.size(); ++i) {
    const size_t row = i / columns;
    mixed[i] = halves[(row % 2 * rows / 2 + row / 2) * columns + i % columns];
  }
  return mixed;
}

LayerCase draw_case(uint64_t seed) {
  Random random(seed);
  Case up{.m = random.among({1, 1, 2, 7, 40}), .n = random.size(200), .k = random.size(400), .seed = seed};
  if (!random.one_in(4)) up.n = round_up(up.n, 16), up.k = round_up(up.k, 8);
  up.dtype = up.out_dtype = random.among({HOTGEMM_F16, HOTGEMM_BF16});
  up.weight.transposed = random.one_in(4);
  if (random.one_in(2)) up.bias = Vector{up.dtype};
  draw_weight_format(random, up);
  draw_options(random, up);
  up.portable = random.one_in(8);

  Case down = up;
  std::swap(down.n, down.k);
  down.out_dtype = random.one_in(4) ? HOTGEMM_F32 : up.dtype;
  down.out.transposed = random.one_in(6);
  if (random.one_in(3)) down.residual = Layout{.offset = random.between(0, 1)};
  down.residual_is_out = !down.residual && random.one_in(3);
  // Both are bounded, so that fp16 holds the second product.
  up.activation = random.among({HOTGEMM_CLAMPED_SWIGLU, HOTGEMM_CLAMPED_SWIGLU, HOTGEMM_RELU});
  if (up.is_gated()) up.n *= 2;
  if (up.activation == HOTGEMM_RELU || random.one_in(3)) up.norm_gain = Vector{up.dtype};
  up.x.offset = random.one_in(8) ? 1 : 0;

  LayerCase layer{up, down, random.between(1, 6), random.between(1, 4)};
  layer.ids_dtype = random.among({HOTGEMM_I32, HOTGEMM_I64});
  layer.weights_dtype = random.among({up.dtype, HOTGEMM_F32});
  const int64_t far = layer.ids_dtype == HOTGEMM_I64 ? int64_t{1} << 32 : INT32_MIN;
  layer.ids.resize(up.m * layer.top_k);
  for (int64_t& id : layer.ids) {
    id = random.one_in(6) ? random.among<int64_t>({-1, layer.experts, far}) : random.between(0, layer.experts - 1);
  }
  layer.interleaved = up.is_gated() && up.quantization.format == HOTGEMM_DENSE && random.one_in(2);
  return layer;
}

class Layer {
 public:
  explicit Layer(const LayerCase& c) : case_(c), operands_(c.down) {
    const Case &up = c.gate_up, &down = c.down;
    for (int expert = 0; expert < c.experts; ++expert) {
      gate_up_.push_back(draw_values(with_seed(up, 2 * expert)));
      down_.push_back(draw_values(with_seed(down, 2 * expert + 1)));
    }
    // The weight of a slot that has no expert must not matter.
    for (size_t slot = 0; slot < c.ids.size(); ++slot)
      weights_.push_back(has_expert(slot) ? 1 - slot % 4 * 0.75F : NAN);

    std::vector<Values> stored = gate_up_;
    if (c.interleaved) {
      for (Values& each : stored) each.weight = interleave(each.weight, up.n), each.bias = interleave(each.bias, up.n);
    }

    const Values &first = gate_up_.front(), &last = down_.front();
    const Shape out{1, down.m, down.n};
    problem_.tokens = up.m;
    problem_.top_k = c.top_k;
    problem_.experts = c.experts;
    problem_.hidden = up.k;
    problem_.intermediate = down.k;
    problem_.x = operands_.input({1, up.m, up.k}, up.dtype, up.x, first.x);
    problem_.ids = operands_.integers(c.top_k, c.ids_dtype, c.ids);
    problem_.weights = operands_.input({1, up.m, c.top_k}, c.weights_dtype, {}, weights_);
    problem_.out = operands_.output(out, down.out_dtype, down.out, last.out);
    problem_.gate_up = operands_.weights(up, stored);
    problem_.down = operands_.weights(down, down_);
    problem_.gate_up_quantization = up.quantization;
    problem_.down_quantization = down.quantization;
    problem_.gate_up_bias = operands_.biases(up, stored);
    problem_.down_bias = operands_.biases(down, down_);
    if (down.residual) problem_.residual = operands_.input(out, down.out_dtype, *down.residual, last.residual);
    if (down.residual_is_out) problem_.residual = problem_.out;
    if (up.norm_gain) problem_.norm_gain = operands_.input({1, 1, up.k}, up.dtype, {}, first.norm_gain);
    problem_.norm_epsilon = kNormEpsilon;
    problem_.activation = up.activation;
    problem_.clamp = up.clamp;
    problem_.interleaved = c.interleaved ? 1 : 0;
  }

  [[nodiscard]] std::vector<std::string> plans() const {
    backend::begin(case_.down.card, case_.down.seed);
    const hotgemm_options options = options_of(case_.down);
    const char* json = nullptr;
    if (hotgemm_experts_list_plans(&problem_, &options, nullptr, &json) != HOTGEMM_OK) {
      throw std::runtime_error(hotgemm_last_error());
    }
    std::vector<std::string> plans;
    for (const auto& plan : nlohmann::json::parse(json)) plans.push_back(plan.at("plan"));
    return plans;
  }

  testing::AssertionResult is_right(const std::string& plan) {
    const bool by_gemv = (plan.empty() ? plans().front() : plan).starts_with("grouped_gemv");
    std::vector<Expected>& expected = expected_[by_gemv];
    if (expected.empty()) expected = reference(by_gemv);
    const testing::AssertionResult ran = operands_.runs(problem_, plan, hotgemm_experts_scratch_bytes, hotgemm_experts);
    return (ran ? operands_.gave(expected, plan) : testing::AssertionResult(ran))
           << "gate_up: " << case_.gate_up << "\nids: " << testing::PrintToString(case_.ids);
  }

  [[nodiscard]] const std::vector<float>& result() const { return operands_.result; }
  void keep_tokens(int64_t tokens) { problem_.tokens = tokens; }
  testing::AssertionResult runs() {
    return operands_.runs(problem_, "", hotgemm_experts_scratch_bytes, hotgemm_experts);
  }

 private:
  static Case with_seed(Case c, int offset) {
    c.seed = 100 * c.seed + offset;
    return c;
  }

  static std::vector<float> run(Case c, Values values, bool by_gemv = false) {
    c.out_dtype = c.dtype;
    c.residual.reset();
    c.residual_is_out = false;
    // Either norms x as the layer does. The gemv kernel alone does not round the result to 16 bits.
    c.batch_invariant = !by_gemv;
    if (by_gemv) c.sm_limit = 0;
    Product product(c, std::move(values));
    EXPECT_TRUE(product.runs(by_gemv ? "gemv_int4" + std::string(c.dtype == HOTGEMM_F16 ? "f16" : "bf16") +
                                           "_8 rows=64 stages=2 fused_prologue=1"
                                     : ""));
    return product.result;
  }

  [[nodiscard]] bool has_expert(size_t slot) const { return case_.ids[slot] >= 0 && case_.ids[slot] < case_.experts; }

  // A slot's result may be off by a rounding, since its sums are not exact and come in another order.
  [[nodiscard]] std::vector<Expected> reference(bool by_gemv) const {
    const Case& down = case_.down;
    const double roundoff = down.dtype == HOTGEMM_F16 ? 0x1p-10 : 0x1p-7;
    std::vector<Expected> expected(down.m * down.n, {0, 0});
    for (size_t i = 0; i < expected.size(); ++i) {
      expected[i].value = down.residual ? down_[0].residual[i] : (down.residual_is_out ? down_[0].out[i] : 0);
    }
    for (int expert = 0; expert < case_.experts; ++expert) {
      if (std::ranges::count(case_.ids, expert) == 0) continue;
      Values first = gate_up_[expert], second = down_[expert];
      first.x = gate_up_[0].x;
      first.norm_gain = gate_up_[0].norm_gain;
      second.x = run(case_.gate_up, first, by_gemv);
      const std::vector<float> results = run(down, second);
      const double noise = roundoff / 8 * std::abs(std::ranges::max(results, {}, [](float v) { return std::abs(v); }));
      for (size_t slot = 0; slot < case_.ids.size(); ++slot) {
        for (size_t i = slot / case_.top_k * down.n, end = i + down.n; case_.ids[slot] == expert && i < end; ++i) {
          expected[i].value += weights_[slot] * results[i];
          expected[i].tolerance += std::abs(weights_[slot]) * (roundoff * std::abs(results[i]) + noise);
        }
      }
    }
    for (Expected& each : expected) each.tolerance += roundoff * std::abs(each.value);
    return expected;
  }

  LayerCase case_;
  Operands operands_;
  std::vector<Values> gate_up_, down_;  // the first expert's also have the layer's x, gain and residual
  std::vector<float> weights_;
  hotgemm_experts_problem problem_ = HOTGEMM_EXPERTS_PROBLEM_INIT;
  std::map<bool, std::vector<Expected>> expected_;  // by whether gate_up is a gemv
};

class Experts : public DeviceTest, public testing::WithParamInterface<int> {};

TEST_P(Experts, AnyPlanIsRight) {
  Layer layer(draw_case(GetParam()));
  const std::vector<std::string> plans = layer.plans();
  Random random(GetParam());
  EXPECT_TRUE(layer.is_right(""));
  for (int i = 0; i < 3; ++i) EXPECT_TRUE(layer.is_right(plans[random.bits() % plans.size()]));
}

TEST_P(Experts, GemvPlansAreRight) {
  if (!backend::has_hopper()) GTEST_SKIP() << "this kernel needs Hopper";
  LayerCase c = draw_case(GetParam() + 2000);
  Random random(GetParam());
  Case &up = c.gate_up, &down = c.down;
  down.n = up.k = 32 * random.between(1, 40);
  down.k = 32 * random.between(1, 20);
  up.n = up.is_gated() ? 2 * down.k : down.k;
  up.x = {};
  for (Case* product : {&up, &down}) {
    product->m = 1;
    product->quantization = {HOTGEMM_INT4, random.among({0, 32, 64, 128})};
    product->sm_limit = 0;
    product->portable = product->batch_invariant = false;
  }
  c.ids.resize(c.top_k);
  c.interleaved = false;

  Layer layer(c);
  std::vector<std::string> plans = layer.plans();
  std::erase_if(plans, [](const std::string& plan) { return plan.find("gemv") == std::string::npos; });
  ASSERT_FALSE(plans.empty());
  for (int i = 0; i < 3; ++i) EXPECT_TRUE(layer.is_right(plans[random.bits() % plans.size()]));
}

// An upright gate_up quantizes its results for down, where any other leaves that to `prepare`.
TEST_P(Experts, UprightTilesGiveTheBitsOfWideOnes) {
  if (!backend::has_hopper()) GTEST_SKIP() << "this kernel needs Hopper";
  LayerCase c = draw_case(GetParam() + 3000);
  Random random(GetParam());
  Case &up = c.gate_up, &down = c.down;
  up.activation = HOTGEMM_CLAMPED_SWIGLU;
  down.k = 128 * random.between(1, 2);
  up.n = 2 * down.k;
  up.m = down.m = random.among({1, 9, 70});
  for (Case* product : {&up, &down}) {
    product->quantization = {HOTGEMM_FP8_BLOCK};
    product->portable = false;
  }
  c.ids.resize(up.m * c.top_k);
  for (int64_t& id : c.ids) id = random.one_in(2) ? 0 : random.between(-1, c.experts - 1);
  c.interleaved = false;

  Layer layer(c);
  const std::vector<std::string> plans = layer.plans();
  const std::string& any = plans[random.bits() % plans.size()];
  const std::string any_down = any.substr(any.find(';'));
  ASSERT_TRUE(layer.is_right("grouped_wide_fp8block_256x96 rows=256 stages=4" + any_down));
  const std::vector<float> wide = layer.result();
  ASSERT_TRUE(layer.is_right("grouped_upright_fp8block_256x128 rows=256 stages=3" + any_down));
  EXPECT_EQ(layer.result(), wide);
}

TEST_P(Experts, UnderBatchInvarianceATokenKeepsItsBits) {
  LayerCase c = draw_case(GetParam() + 1000);
  c.down.batch_invariant = true;
  Layer layer(c);
  ASSERT_TRUE(layer.runs());
  const std::vector<float> first(layer.result().begin(), layer.result().begin() + c.down.n);
  layer.keep_tokens(1);
  ASSERT_TRUE(layer.runs());
  EXPECT_EQ(first, std::vector(layer.result().begin(), layer.result().begin() + c.down.n));
}

INSTANTIATE_TEST_SUITE_P(Seeded, Experts, testing::Range(0, seed_count()));

class ExpertsAtTheLimits : public DeviceTest {};

LayerCase small_layer(int64_t tokens, int experts, int top_k) {
  const Case up{.m = tokens, .n = 16, .k = 16, .activation = HOTGEMM_CLAMPED_SWIGLU};
  return {up, {.m = tokens, .n = 16, .k = 8}, experts, top_k, std::vector<int64_t>(tokens * top_k)};
}

TEST_F(ExpertsAtTheLimits, TheMostExpertsAndSlots) {
  for (const int tokens : {1, 3}) {
    LayerCase c = small_layer(tokens, HOTGEMM_MAX_EXPERTS, HOTGEMM_MAX_TOP_K);
    std::ranges::generate(c.ids, [i = 0]() mutable { return 1023 - i++ % 12 * 93; });
    EXPECT_TRUE(Layer(c).is_right(""));
  }
}

TEST_F(ExpertsAtTheLimits, SlotsThatTakeSeveralBlocksToSort) {
  LayerCase c = small_layer(700, 3, 8);
  std::ranges::generate(c.ids, [i = 0]() mutable { return ++i % 7 == 0 ? i % 4 : 1; });
  EXPECT_TRUE(Layer(c).is_right(""));
}

TEST_F(ExpertsAtTheLimits, NoSlotHasAnExpert) {
  LayerCase c = small_layer(5, 2, 2);
  std::ranges::fill(c.ids, -1);
  EXPECT_TRUE(Layer(c).is_right(""));
}

}  // namespace
}  // namespace hotgemm::test
