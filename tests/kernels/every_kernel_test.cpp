// Every kernel in hotgemm_build_info, in each of the ways that the planner launches it.
#include <map>
#include <nlohmann/json.hpp>
#include <set>

#include "product.h"

namespace hotgemm::test {
namespace {

std::vector<std::string> compiled_kernels() { return nlohmann::json::parse(hotgemm_build_info()).at("kernels"); }

// Long enough in K to go round a ring of stages, and wide enough for several tiles.
Case survey_case(uint64_t seed) {
  Random random(seed);
  Case c{.m = random.size(random.among({16, 280, 600})), .n = random.between(130, 600), .seed = seed};
  c.k = random.between(300, c.m <= 64 ? 2200 : 900);
  if (!random.one_in(4)) c.k = c.k / 8 * 8;
  if (c.m * c.n < 20000 && random.one_in(6)) c.batch = 2;
  draw_dtypes(random, c);
  if (random.one_in(2)) draw_aligned_layouts(random, c);
  random.one_in(4) ? draw_fused_epilogue(random, c) : draw_linear_epilogue(random, c);
  draw_weight_format(random, c);
  c.sm_limit = random.among({0, 0, 0, 4, 8});
  c.constant_weight = random.one_in(2);
  c.portable = random.one_in(10);
  return c;
}

struct Sample {
  Case problem;
  Plan plan;
};

// Split or not, with x shared or not, with the weight shared or not.
using Manner = std::array<bool, 3>;
using Survey = std::map<std::string, std::map<Manner, Sample>>;

// Asks the planner about random problems until every kernel has come up, and keeps one sample of each manner.
Survey take_survey() {
  constexpr int kFewestProblems = 300;
  constexpr int kMostProblems = 5000;
  const size_t kernels = backend::has_hopper() ? compiled_kernels().size() : 0;
  Survey survey;
  std::map<std::pair<std::string, Manner>, int> seen;
  Random random(0);
  for (int seed = 0; seed < kFewestProblems || (survey.size() < kernels && seed < kMostProblems); ++seed) {
    const Case c = survey_case(seed);
    for (const Plan& plan : plans_of(c)) {
      const Manner manner{plan.split > 1, plan.share[0] > 1, plan.share[1] > 1};
      if (random.one_in(++seen[{plan.kernel, manner}])) survey[plan.kernel].insert_or_assign(manner, Sample{c, plan});
    }
  }
  return survey;
}

const Survey& survey() {
  static const Survey taken = take_survey();
  return taken;
}

class Kernel : public DeviceTest, public testing::WithParamInterface<std::string> {};

TEST_P(Kernel, IsRight) {
  const auto found = survey().find(GetParam());
  if (found == survey().end()) {
    if (!backend::has_hopper()) GTEST_SKIP() << "this kernel needs Hopper";
    FAIL() << "the planner offers this kernel for no problem that survey_case draws";
  }
  for (const auto& [manner, sample] : found->second) EXPECT_TRUE(Product(sample.problem).is_right(sample.plan.text));
}

INSTANTIATE_TEST_SUITE_P(Every, Kernel, testing::ValuesIn(compiled_kernels()),
                         [](const auto& kernel) { return kernel.param; });

// Few enough launches for compute-sanitizer.
using Smoke = DeviceTest;

TEST_F(Smoke, EveryFamilyInEveryManner) {
  std::set<std::pair<std::string, Manner>> done;
  for (const auto& [kernel, samples] : survey()) {
    for (const auto& [manner, sample] : samples) {
      if (done.emplace(sample.plan.family, manner).second) {
        EXPECT_TRUE(Product(sample.problem).is_right(sample.plan.text));
      }
    }
  }
  EXPECT_FALSE(done.empty());
}

}  // namespace
}  // namespace hotgemm::test
