// Every ordinary kernel in hotgemm_build_info, in each of the ways that the planner launches it.
#include <algorithm>
#include <map>
#include <set>

#include "product.h"

namespace hotgemm::test {
namespace {

// Long enough in K to go round a ring of stages, and wide enough for several tiles.
Case survey_case(uint64_t seed) {
  Random random(seed);
  Case c{.m = random.size(random.among({16, 280, 400})), .n = random.between(130, 520), .seed = seed};
  c.k = random.between(300, c.m <= 32 ? 2200 : 800);
  if (random.one_in(2)) c.n = c.n / 8 * 8;
  if (!random.one_in(4)) c.k = c.k / 8 * 8;
  if (c.m * c.n < 20000 && random.one_in(6)) c.batch = 2;
  draw_dtypes(random, c);
  if (random.one_in(2)) draw_aligned_layouts(random, c);
  random.one_in(4) ? draw_fused_epilogue(random, c) : draw_linear_epilogue(random, c);
  draw_weight_format(random, c);
  if (c.m == 1) c.k = round_up(c.k, 32);
  c.sm_limit = random.among({0, 0, 0, 2, 2, 8});
  c.constant_weight = random.one_in(2);
  c.portable = random.one_in(10);
  if (seed % 8 == 7) c.card.capability = 100;
  return c;
}

// The twin can be any card. Of GPUs, only Hopper is known to take all that it is offered.
bool must_come_up(const std::string& kernel_or_family) {
  return kernel_or_family.starts_with("tcgen05") ? backend::is_twin() : backend::has_hopper();
}

struct Sample {
  Case problem;
  Plan plan;
};

// What sends a launch down one of a kernel's paths or another.
std::vector<std::string> traits_of(const Case& c, const Plan& plan) {
  const bool plain_output = c.out_dtype != HOTGEMM_F32 && c.n % 8 == 0 && !c.out.transposed && c.beta == 0 &&
                            c.activation == HOTGEMM_IDENTITY && !c.residual && !c.residual_is_out;
  const bool rounds = (plan.family == "wide" || plan.family == "upright") &&
                      int64_t{plan.blocks} * plan.tile[0] * plan.tile[1] < c.m * c.n;
  std::vector<std::string> traits{plan.split > 1 ? "split" : "whole"};
  if (plan.share[0] > 1) traits.emplace_back("x multicast");
  if (plan.share[1] > 1) traits.emplace_back("weight multicast");
  if (plan.share[0] > 1 && plan.share[1] > 1) traits.emplace_back("both multicast");
  if (plan.text.find("fused_prologue") != std::string::npos) {
    traits.emplace_back(c.norm_gain ? "fused prologue, normed" : "fused prologue");
  }
  if (c.beta != 0 || c.residual || c.residual_is_out) traits.emplace_back("an addend");
  if (plan.split > 1 && plan.family == "portable" && c.is_gated()) traits.emplace_back("split and gated");
  if (plan.split > 1 && plan.share[0] * plan.share[1] > 1) traits.emplace_back("split with multicast");
  if (rounds) traits.emplace_back(plain_output ? "several tiles a block, plain output" : "several tiles a block");
  if ((plan.family == "swapped" || plan.family == "tcgen05" || plan.family == "gemv") && plan.tile[0] % 64 != 0)
    traits.emplace_back("a short group of rows");
  if (c.m > plan.tile[1] && c.m % plan.tile[1] != 0) traits.emplace_back("a ragged last tile of tokens");
  if (c.n > plan.tile[0] && c.n % plan.tile[0] != 0) traits.emplace_back("a ragged last tile of rows");
  if (plan.family == "upright" && c.is_gated() && c.n > plan.tile[0]) traits.emplace_back("several gated tiles");
  if (c.is_gated()) traits.emplace_back(c.batch > 1 ? "gated, in a batch" : "gated");
  if (c.is_quantized()) traits.push_back("groups of " + std::to_string(c.quantization.group_size));
  if (!c.is_quantized() && !plan.packs && c.x.transposed) traits.emplace_back("x transposed");
  if (!c.is_quantized() && !plan.packs && c.weight.transposed) traits.emplace_back("weight transposed");
  return traits;
}

using Samples = std::map<std::string, Sample>;  // by trait
using Survey = std::map<std::string, Samples>;  // by kernel

// Asks the planner about random problems until every kernel has come up, and keeps a random sample of each trait.
Survey take_survey() {
  constexpr int kFewestProblems = 1000;
  constexpr int kMostProblems = 10000;
  const size_t kernels = std::ranges::count_if(compiled_kernels(false), must_come_up);
  Survey survey;
  std::map<std::string, int> seen;
  Random random(0);
  for (int seed = 0; seed < kFewestProblems || (survey.size() < kernels && seed < kMostProblems); ++seed) {
    const Case c = survey_case(seed);
    for (const Plan& plan : plans_of(c)) {
      for (const std::string& trait : traits_of(c, plan)) {
        if (random.one_in(++seen[plan.kernel + trait])) survey[plan.kernel].insert_or_assign(trait, Sample{c, plan});
      }
    }
  }
  return survey;
}

// Runs enough of the samples to have covered all of their traits.
void cover(const Samples& samples, std::set<std::string>& covered) {
  for (const auto& [trait, sample] : samples) {
    if (covered.contains(trait)) continue;
    EXPECT_TRUE(Product(sample.problem).is_right(sample.plan.text));
    for (const std::string& also : traits_of(sample.problem, sample.plan)) covered.insert(also);
  }
}

const Survey& survey() {
  static const Survey taken = take_survey();
  return taken;
}

class Kernel : public DeviceTest, public testing::WithParamInterface<std::string> {};

TEST_P(Kernel, IsRight) {
  const auto found = survey().find(GetParam());
  if (found == survey().end()) {
    if (!must_come_up(GetParam())) GTEST_SKIP() << "this kernel needs another card";
    FAIL() << "the planner offers this kernel for no problem that survey_case draws";
  }
  std::set<std::string> covered;
  cover(found->second, covered);
}

INSTANTIATE_TEST_SUITE_P(Every, Kernel, testing::ValuesIn(compiled_kernels(false)),
                         [](const auto& kernel) { return kernel.param; });

// Few enough launches for compute-sanitizer.
class Smoke : public DeviceTest, public testing::WithParamInterface<std::string> {};

TEST_P(Smoke, EveryTraitAndFormat) {
  std::set<std::string> covered;
  for (const auto& [kernel, samples] : survey()) {
    const Sample& any = samples.begin()->second;
    if (any.plan.family != GetParam()) continue;
    cover(samples, covered);
    if (covered.insert(kernel.substr(0, kernel.rfind('_'))).second) {
      EXPECT_TRUE(Product(any.problem).is_right(any.plan.text));
    }
  }
  if (covered.empty() && !must_come_up(GetParam())) GTEST_SKIP() << "this family needs another card";
  EXPECT_FALSE(covered.empty());
}

INSTANTIATE_TEST_SUITE_P(Family, Smoke,
                         testing::Values("direct", "swapped", "wide", "upright", "portable", "tcgen05", "gemv"),
                         [](const auto& family) { return family.param; });

}  // namespace
}  // namespace hotgemm::test
