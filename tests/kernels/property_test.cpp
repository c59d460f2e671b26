// Seeded random products. Each runs under the planner's choice and under one other plan of every family.
#include <algorithm>
#include <cmath>

#include <functional>
#include <map>

#include "product.h"
#include "quantized.h"

namespace hotgemm::test {
namespace {

std::string with_field(std::string plan, const std::string& field, int value) {
  const std::string key = " " + field + "=";
  if (const size_t at = plan.find(key); at != std::string::npos) plan.erase(at, plan.find(' ', at + 1) - at);
  return plan + key + std::to_string(value);
}

class Property : public DeviceTest, public testing::WithParamInterface<int> {
 protected:
  Property() : random(seed()) {
    c.seed = random.bits();
    draw_dtypes(random, c);
    draw_options(random, c);
  }

  void draw_sizes(int m, int n, int k) {
    c.m = random.size(m);
    c.n = random.size(n);
    c.k = random.size(k);
  }

  std::vector<std::string> some_plans() {
    std::map<std::string, std::vector<std::string>> families;
    for (const Plan& plan : plans_of(c)) families[plan.family].push_back(plan.text);
    std::vector<std::string> chosen{""};
    for (const auto& [family, plans] : families) chosen.push_back(plans[random.bits() % plans.size()]);
    return chosen;
  }

  void check(const Values& values) {
    Product product(c, values);
    for (const std::string& plan : some_plans()) EXPECT_TRUE(product.is_right(plan));
  }
  void check() {
    draw_weight_format(random, c);
    check(draw_values(c));
  }

  void check_among(bool (*wanted)(const Plan&)) {
    if (!backend::has_hopper()) GTEST_SKIP() << "these plans need Hopper";
    std::vector<Plan> plans = plans_of(c);
    std::erase_if(plans, std::not_fn(wanted));
    ASSERT_FALSE(plans.empty()) << c;
    Product product(c);
    for (int i = 0; i < 3; ++i) EXPECT_TRUE(product.is_right(plans[random.bits() % plans.size()].text));
  }

  // Values whose sums depend on the order in which they are added.
  Values rough_values() {
    Values values = draw_values(c);
    for (auto* operand : {&values.x, &values.weight}) {
      for (float& value : *operand) value = std::ldexp(static_cast<float>(random.between(-999, 999)), -10) / 3;
    }
    return values;
  }

  void check_batch_invariance() {
    c.batch_invariant = true;
    if (random.one_in(2)) c.norm_gain = Vector{c.dtype};
    draw_weight_format(random, c);
    Values values = rough_values();
    Product all(c, values);
    ASSERT_TRUE(all.runs());
    const std::string all_rows = (testing::Message() << c.m << " rows under " << plans_of(c).at(0).text).GetString();

    const int64_t dropped = c.m - random.size(static_cast<int>(c.m) - 1);
    c.m -= dropped;
    values.x.erase(values.x.begin(), values.x.begin() + dropped * c.k);
    Product last(c, values);
    for (const std::string& plan : some_plans()) {
      ASSERT_TRUE(last.runs(plan));
      EXPECT_TRUE(std::equal(last.result.begin(), last.result.end(), all.result.begin() + dropped * c.n))
          << c << "\nplan: " << (plan.empty() ? plans_of(c).at(0).text : plan) << "\ndiffers from " << all_rows;
    }
  }

  Random random;
  Case c;

 private:
  // Differs from test to test, so that they draw different sizes.
  static uint64_t seed() {
    uint64_t hash = 0;
    for (const char letter : std::string(testing::UnitTest::GetInstance()->current_test_info()->name())) {
      hash = hash * 131 + letter;
    }
    return hash;
  }
};

TEST_P(Property, FewRows) {
  draw_sizes(20, 700, 3000);
  draw_linear_epilogue(random, c);
  check();
}

TEST_P(Property, ManyRows) {
  draw_sizes(300, 500, 400);
  c.m += random.between(17, 300);
  draw_aligned_layouts(random, c);
  draw_linear_epilogue(random, c);
  check();
}

TEST_P(Property, AnyStridesAndAlignment) {
  draw_sizes(200, 200, 400);
  c.batch = random.among({1, 1, 2});
  draw_any_layouts(random, c);
  draw_linear_epilogue(random, c);
  check();
}

TEST_P(Property, Batches) {
  draw_sizes(140, 140, 300);
  c.batch = random.between(2, 7);
  draw_aligned_layouts(random, c);
  c.x.one_matrix = random.one_in(4);
  draw_linear_epilogue(random, c);
  check();
}

TEST_P(Property, NormAndActivation) {
  draw_sizes(random.among({16, 300}), 400, 1000);
  c.batch = random.among({1, 1, 1, 2});
  if (random.one_in(3)) draw_any_layouts(random, c);
  draw_fused_epilogue(random, c);
  check();
}

TEST_P(Property, Splits) {
  draw_sizes(130, 150, 3000);
  c.k = (c.k + 1024) / 8 * 8;
  c.batch_invariant = false;
  c.card = {};
  c.sm_limit = 0;
  random.one_in(3) ? draw_fused_epilogue(random, c) : draw_linear_epilogue(random, c);
  draw_weight_format(random, c);
  std::map<int, std::vector<std::string>> splits;
  for (const Plan& plan : plans_of(c)) splits[plan.split].push_back(plan.text);
  Product product(c);
  for (const auto& [split, plans] : splits) EXPECT_TRUE(product.is_right(plans[random.bits() % plans.size()]));
}

TEST_P(Property, FusedPrologue) {
  draw_sizes(1, 300, 6000);
  c = {.m = c.m, .n = c.n, .k = (c.k + 7) / 8 * 8, .dtype = random.among({HOTGEMM_F16, HOTGEMM_BF16}), .seed = c.seed};
  draw_fused_epilogue(random, c);
  c.quantization.format =
      random.among({HOTGEMM_INT4, HOTGEMM_TERNARY, HOTGEMM_MXFP4, HOTGEMM_NVFP4, HOTGEMM_INT8_WEIGHT_ONLY});
  if (c.is_gated()) c.n = (c.n + 15) / 16 * 16;
  c.norm_gain.reset();
  if (!c.quantizes_x() || random.one_in(2)) c.norm_gain = Vector{c.dtype};
  if (c.has_zero_points()) c.quantization.group_size = random.among({0, 32, 128});
  check_among([](const Plan& plan) { return plan.text.find("fused_prologue") != std::string::npos; });
}

TEST_P(Property, Gemv) {
  draw_sizes(1, 600, 6000);
  c = {.n = c.n, .k = round_up(c.k, 32), .dtype = random.among({HOTGEMM_F16, HOTGEMM_BF16}), .seed = c.seed};
  if (random.one_in(4)) c.out_dtype = HOTGEMM_F32;
  random.one_in(3) ? draw_linear_epilogue(random, c) : draw_fused_epilogue(random, c);
  c.quantization = {HOTGEMM_INT4, random.among({0, 32, 64, 128})};
  c.constant_weight = random.one_in(2);
  if (c.is_gated()) c.n = round_up(c.n, 16);
  if (c.norm_gain) c.norm_gain = Vector{c.dtype};
  c.card.sms = random.among({132, 16, 2});  // few SMs call for tall tiles
  check_among([](const Plan& plan) { return plan.family == "gemv"; });
}

TEST_P(Property, QuantizedX) {
  draw_sizes(300, 300, 700);
  c.dtype = random.among({HOTGEMM_F16, HOTGEMM_BF16});
  c.out_dtype = c.dtype;
  c.quantization.format = random.between(HOTGEMM_TERNARY, HOTGEMM_FP8_BLOCK);
  draw_fused_epilogue(random, c);
  c.norm_gain.reset();
  c.x = random.among<Layout>({{.pitch_unit = 16}, {.pitch_unit = 16}, {.offset = 1}, {.transposed = true}});
  c.x_scales = random.among<Layout>({{.pitch_unit = 1}, {.transposed = true}, {.offset = 1, .step = 2}});
  check(draw_values(c));
}

TEST_P(Property, Upright) {
  draw_sizes(600, 500, 700);
  c = {.m = c.m, .n = (c.n + 7) / 8 * 8, .k = c.k, .dtype = random.among({HOTGEMM_F16, HOTGEMM_BF16}), .seed = c.seed};
  c.m += 64;
  if (random.one_in(2)) c.quantization.format = HOTGEMM_FP8_BLOCK;
  c.sm_limit = random.among({0, 2, 4});
  if (random.one_in(3)) {
    draw_fused_epilogue(random, c);
    c.activation = random.among({HOTGEMM_SWIGLU, HOTGEMM_GEGLU, HOTGEMM_RELU2_GLU, HOTGEMM_CLAMPED_SWIGLU});
    c.n = c.is_quantized() ? (c.n + 127) / 128 * 128 : (c.n + 31) / 32 * 32;
    c.beta = 0;
    c.residual.reset();
    c.residual_is_out = false;
  } else {
    draw_linear_epilogue(random, c);
    if (c.residual) c.residual = Layout{};
  }
  check_among([](const Plan& plan) { return plan.family == "upright"; });
}

// Tuning tries plans that the planner never lists.
TEST_P(Property, AnEditedPlanIsRightOrRefused) {
  draw_sizes(random.among({16, 200}), 400, 1500);
  c.batch_invariant = false;
  random.one_in(3) ? draw_fused_epilogue(random, c) : draw_linear_epilogue(random, c);
  draw_weight_format(random, c);
  Product product(c);
  for (std::string plan : some_plans()) {
    for (const char* field :
         {"split", "k_partitions", "share_x", "share_weight", "stages", "epilogue_warpgroups", "band"}) {
      const std::string edited = with_field(plan, field, random.among({1, 2, 2, 3, 4, 4, 5, 7}));
      if (random.one_in(2) && product.accepts(edited)) plan = edited;
    }
    EXPECT_TRUE(product.is_right(plan));
  }
}

TEST_P(Property, Portable) {
  draw_sizes(200, 300, 600);
  c.batch = random.among({1, 1, 3});
  if (random.one_in(2)) {
    c.portable = true;
  } else {
    c.card = {.capability = 86, .sms = random.among({84, 10}), .shared_bytes = 99 << 10};
  }
  if (random.one_in(2)) draw_any_layouts(random, c);
  random.one_in(3) ? draw_fused_epilogue(random, c) : draw_linear_epilogue(random, c);
  check();
}

TEST_P(Property, OtherCards) {
  draw_sizes(random.among({16, 200}), 300, 1500);
  draw_other_card(random, c);
  if (random.one_in(3)) draw_aligned_layouts(random, c);
  random.one_in(3) ? draw_fused_epilogue(random, c) : draw_linear_epilogue(random, c);
  check();
}

// Truncation, which is what the tensor cores do by themselves, would bias every sum towards zero.
TEST_P(Property, Tf32RoundsToNearest) {
  draw_sizes(200, 200, 100);
  c.dtype = c.out_dtype = HOTGEMM_F32;
  c.allow_tf32 = true;
  draw_any_layouts(random, c);
  Values values = draw_values(c);
  Product exact(c, values);
  ASSERT_TRUE(exact.is_right());
  for (auto* operand : {&values.x, &values.weight}) {
    for (float& value : *operand) value *= 1 - 0x1p-14F;
  }
  Product nudged(c, values);
  for (const std::string& plan : some_plans()) {
    ASSERT_TRUE(nudged.runs(plan));
    EXPECT_TRUE(nudged.result == exact.result) << c << "\nplan: " << plan;
  }
}

TEST_P(Property, EmptyDimension) {
  draw_sizes(70, 70, 70);
  draw_linear_epilogue(random, c);
  *random.among({&c.batch, &c.m, &c.n, &c.k, &c.k}) = 0;
  EXPECT_TRUE(Product(c).is_right());
}

TEST_P(Property, NanStaysInItsRowAndColumn) {
  draw_sizes(150, 200, 500);
  draw_aligned_layouts(random, c);
  random.one_in(2) ? draw_fused_epilogue(random, c) : draw_linear_epilogue(random, c);
  draw_weight_format(random, c);
  Values values = draw_values(c);
  values.x[random.bits() % values.x.size()] = NAN;
  if (!c.is_quantized()) values.weight[random.bits() % values.weight.size()] = NAN;
  check(values);
}

TEST_P(Property, BitsDependNeitherOnTimingNorOnConstantWeight) {
  draw_sizes(100, 200, 2000);
  draw_fused_epilogue(random, c);
  c.out_dtype = HOTGEMM_F32;
  draw_weight_format(random, c);
  const Values values = rough_values();
  Product first(c, values);
  c.seed += 1;
  c.constant_weight = !c.constant_weight;
  Product second(c, values);
  ASSERT_TRUE(first.runs());
  ASSERT_TRUE(second.runs());
  EXPECT_TRUE(first.result == second.result) << c << "\nplan: " << plans_of(c).at(0).text;
}

TEST_P(Property, BatchInvariantRowsKeepTheirBits) {
  draw_sizes(1, 200, 1500);
  c.m = random.between(20, 400);
  c.out_dtype = HOTGEMM_F32;
  if (GetParam() % 4 == 3) draw_other_card(random, c);
  check_batch_invariance();
}

// Rounding hides much, but the short ways out take nothing else.
TEST_P(Property, BatchInvariantRowsKeepTheirBitsInPlainOutputs) {
  draw_sizes(1, 200, 1500);
  c.m = random.between(20, 400);
  c.n = (c.n + 7) / 8 * 8;
  c.out_dtype = c.dtype;
  c.sm_limit = 100;  // under which K is never split
  check_batch_invariance();
}

TEST_P(Property, UnpackingGivesBackWhatWasPacked) {
  draw_sizes(1, 300, 600);
  c.dtype = HOTGEMM_F16;
  while (!c.is_quantized()) draw_weight_format(random, c);
  const PlainWeight plain = draw_values(c).plain_weight;
  EXPECT_TRUE(unpack(c, pack(c, plain), plain) == plain) << c;
}

INSTANTIATE_TEST_SUITE_P(Seeded, Property, testing::Range(0, seed_count()));

}  // namespace
}  // namespace hotgemm::test
