// Grouped products: every grouped kernel, and offsets of every kind.
#include <algorithm>
#include <map>
#include <nlohmann/json.hpp>
#include <set>

#include "operands.h"

namespace hotgemm::test {
namespace {

struct GroupedCase {
  Case product;  // its m counts the rows of all groups
  std::vector<int64_t> offsets;
  hotgemm_dtype offsets_dtype = HOTGEMM_I32;
};

// Some groups are empty, some fill several tiles, and some rows may be left over.
GroupedCase draw_case(uint64_t seed) {
  Random random(seed);
  Case c{.m = 0, .n = random.between(60, 400), .k = random.between(40, 700), .seed = seed};
  std::vector<int64_t> offsets(random.between(1, 5));
  for (int64_t& offset : offsets) offset = c.m += random.one_in(4) ? 0 : random.size(random.among({20, 150}));
  if (c.m == 0 || random.one_in(3)) c.m += random.between(1, 9);
  if (!random.one_in(4)) c.n = round_up(c.n, 32), c.k = round_up(c.k, 8);
  c.dtype = random.among({HOTGEMM_F16, HOTGEMM_BF16});
  c.out_dtype = random.one_in(6) ? HOTGEMM_F32 : c.dtype;
  c.weight.transposed = random.one_in(3);
  c.x.offset = random.one_in(8) ? 1 : 0;
  c.out.transposed = random.one_in(10);
  if (random.one_in(2)) c.bias = Vector{random.among({c.dtype, HOTGEMM_F32})};
  c.activation = random.among({HOTGEMM_IDENTITY, HOTGEMM_IDENTITY, HOTGEMM_CLAMPED_SWIGLU, HOTGEMM_RELU});
  if (c.is_gated()) c.n = round_up(c.n, seed % 4 == 0 ? 256 : 2);  // an upright tile needs whole blocks
  draw_weight_format(random, c);
  draw_options(random, c);
  c.portable = random.one_in(10);
  if (seed % 8 == 7) draw_other_card(random, c);
  return {c, offsets, random.among({HOTGEMM_I32, HOTGEMM_I64})};
}

// All but the operands' data.
hotgemm_grouped_problem outline_of(const GroupedCase& g) {
  const Case& c = g.product;
  hotgemm_grouped_problem problem = HOTGEMM_GROUPED_PROBLEM_INIT;
  problem.groups = std::ssize(g.offsets);
  problem.m = c.m;
  problem.n = c.n;
  problem.k = c.k;
  problem.x = outline({1, c.m, c.k}, c.dtype, c.x);
  problem.weight = outline({problem.groups, c.n, c.k}, c.dtype, c.weight);
  problem.offsets = {nullptr, g.offsets_dtype, 0, 0, 1};
  problem.out = outline({1, c.m, c.out_columns()}, c.out_dtype, c.out);
  problem.quantization = c.quantization;
  problem.activation = c.activation;
  problem.clamp = c.clamp;
  return problem;
}

std::vector<Plan> plans_of(const GroupedCase& g) {
  backend::begin(g.product.card, g.product.seed);
  const hotgemm_grouped_problem problem = outline_of(g);
  const hotgemm_options options = options_of(g.product);
  const char* json = nullptr;
  if (hotgemm_grouped_list_plans(&problem, &options, nullptr, &json) != HOTGEMM_OK) {
    throw std::runtime_error((testing::Message() << hotgemm_last_error() << "\nproblem: " << g.product).GetString());
  }
  return parse_plans(json);
}

testing::AssertionResult is_right(const GroupedCase& g, const std::string& plan = "") {
  const Case& c = g.product;
  std::vector<Values> groups;
  std::vector<Expected> expected;
  int64_t end = 0;
  for (const int64_t offset : g.offsets) {
    Case group = c;
    group.m = std::clamp(offset, end, c.m) - end;
    group.seed += groups.size();
    end += group.m;
    std::ranges::copy(reference(group, groups.emplace_back(draw_values(group))), std::back_inserter(expected));
  }
  expected.resize(c.m * c.out_columns(), {0, 0});
  std::vector<float> x = joined(groups, &Values::x);
  x.resize(c.m * c.k, 1);

  Operands operands(c);
  hotgemm_grouped_problem problem = outline_of(g);
  problem.x = operands.input({1, c.m, c.k}, c.dtype, c.x, x);
  problem.weight = operands.weights(c, groups);
  problem.bias = operands.biases(c, groups);
  problem.offsets = operands.integers(problem.groups, g.offsets_dtype, g.offsets);
  problem.out = operands.output({1, c.m, c.out_columns()}, c.out_dtype, c.out);
  const testing::AssertionResult ran = operands.runs(problem, plan, hotgemm_grouped_scratch_bytes, hotgemm_grouped);
  return (ran ? operands.gave(expected, plan) : testing::AssertionResult(ran))
         << "offsets: " << testing::PrintToString(g.offsets);
}

// What sends a launch down one of a kernel's paths or another.
std::vector<std::string> traits_of(const Case& c, const Plan& plan) {
  std::vector<std::string> traits{c.is_gated() ? "gated" : "plain"};
  if (plan.text.find("k_partitions") != std::string::npos) traits.emplace_back("partitions of K");
  if (plan.text.find("late_trigger") != std::string::npos) traits.emplace_back("late trigger");
  if (plan.blocks <= 4) traits.emplace_back("several tiles a block");
  if (c.n % 32 == 0 && c.out_dtype == c.dtype && !c.out.transposed) traits.push_back(traits[0] + ", for TMA");
  if (plan.share[1] > 1) traits.emplace_back("weight multicast");
  if (c.is_quantized()) traits.push_back("groups of " + std::to_string(c.quantization.group_size));
  if (!c.is_quantized() && c.weight.transposed) traits.push_back(traits[0] + ", transposed");
  return traits;
}

using Samples = std::map<std::string, std::pair<GroupedCase, Plan>>;  // by trait

// A random sample of each trait, by kernel.
const std::map<std::string, Samples>& survey() {
  static const auto taken = [] {
    std::map<std::string, Samples> survey;
    std::map<std::string, int> seen;
    Random random(0);
    for (int seed = 0; seed < 500; ++seed) {
      const GroupedCase g = draw_case(seed);
      for (const Plan& plan : plans_of(g)) {
        for (const std::string& trait : traits_of(g.product, plan)) {
          if (random.one_in(++seen[plan.kernel + trait])) survey[plan.kernel][trait] = {g, plan};
        }
      }
    }
    return survey;
  }();
  return taken;
}

class GroupedKernel : public DeviceTest, public testing::WithParamInterface<std::string> {};

TEST_P(GroupedKernel, IsRight) {
  const auto found = survey().find(GetParam());
  if (found == survey().end()) {
    if (!backend::has_hopper()) GTEST_SKIP() << "this kernel needs Hopper";
    FAIL() << "the planner offers this kernel for no problem that draw_case draws";
  }
  std::set<std::string> covered;
  for (const auto& [trait, sample] : found->second) {
    if (covered.contains(trait)) continue;
    const auto& [g, plan] = sample;
    EXPECT_TRUE(is_right(g, plan.text));
    for (const std::string& also : traits_of(g.product, plan)) covered.insert(also);
  }
}

INSTANTIATE_TEST_SUITE_P(Every, GroupedKernel, testing::ValuesIn(compiled_kernels(true)),
                         [](const auto& kernel) { return kernel.param; });

class Grouped : public DeviceTest {};

TEST_F(Grouped, AnOffsetCountsAsNoLessThanTheOneBeforeAndNoMoreThanM) {
  constexpr int64_t kHuge = int64_t{1} << 40;
  const Case c{.m = 70, .n = 64, .k = 64};
  EXPECT_TRUE(is_right({c, {-5, 30, 10, 50}}));
  EXPECT_TRUE(is_right({c, {20, INT32_MAX, 3, INT32_MIN}}));
  EXPECT_TRUE(is_right({c, {0, 0, 0}}));
  EXPECT_TRUE(is_right({c, {-kHuge + 9, 4, kHuge + 5}, HOTGEMM_I64}));
}

TEST_F(Grouped, TakesTheMostGroups) {
  std::vector<int64_t> offsets(HOTGEMM_MAX_EXPERTS);
  std::ranges::generate(offsets, [i = 0]() mutable { return ++i / 128 * 3; });
  EXPECT_TRUE(is_right({{.m = 24, .n = 8, .k = 16}, offsets}));
}

TEST_F(Grouped, OneGroupMayFillSeveralBands) {
  const GroupedCase g{{.m = 310, .n = 136, .k = 64}, {3, 303, 310}};
  EXPECT_TRUE(is_right(g, std::ranges::min(plans_of(g), {}, [](const Plan& plan) { return plan.tile[1]; }).text));
}

}  // namespace
}  // namespace hotgemm::test
