// Products that feed each other with nothing in between, so that on a GPU each starts before the last has ended.
#include <algorithm>
#include <set>

#include "product.h"

namespace hotgemm::test {
namespace {

class Chain : public DeviceTest, public testing::WithParamInterface<std::tuple<int, int>> {};

// Each link moves every column one place left, between two buffers. An early read or write breaks the rotation.
TEST_P(Chain, EachProductSeesTheLastOnesOutput) {
  constexpr int kLinks = 5;
  constexpr int kWidth = 384;
  const Case c{.m = std::get<0>(GetParam()),
               .n = kWidth,
               .k = kWidth,
               .constant_weight = true,
               .card = {.capability = std::get<1>(GetParam())}};
  const std::vector<float> start = draw_values(c).x;
  std::vector<float> rotation(size_t{kWidth} * kWidth);
  for (int row = 0; row < kWidth; ++row) rotation[row * kWidth + (row + 1) % kWidth] = 1;
  std::vector<float> expected = start;
  for (auto row = expected.begin(); row != expected.end(); row += kWidth) std::rotate(row, row + kLinks, row + kWidth);

  std::set<std::pair<std::string, bool>> tried;
  for (const Plan& plan : plans_of(c)) {
    if (!tried.emplace(plan.family, plan.split > 1).second) continue;
    SCOPED_TRACE(testing::Message() << "problem: " << c << "\nplan: " << plan.text);
    backend::begin(c.card, c.seed);
    const Matrix weight({1, kWidth, kWidth}, c.dtype, {}, rotation);
    const Matrix first({1, c.m, kWidth}, c.dtype, {}, start);
    const Matrix second({1, c.m, kWidth}, c.dtype, {}, start);
    weight.upload(Access::kConstant);
    first.upload(Access::kOutput);
    second.upload(Access::kOutput);

    hotgemm_problem problem{sizeof(problem), 1, c.m, c.n, c.k, 1, 0, first.view(), weight.view(), {}, second.view()};
    const hotgemm_options options{.size = sizeof(options), .constant_weight = 1, .plan = plan.text.c_str()};
    size_t bytes = 0;
    ASSERT_EQ(hotgemm_scratch_bytes(&problem, &options, &bytes), HOTGEMM_OK) << hotgemm_last_error();
    const Buffer scratch(bytes);
    scratch.upload(Access::kOutput);
    for (int link = 0; link < kLinks; ++link, std::swap(problem.x, problem.out)) {
      ASSERT_EQ(hotgemm_gemm(&problem, &options, scratch.device(), bytes, nullptr), HOTGEMM_OK) << hotgemm_last_error();
    }
    ASSERT_EQ(backend::finish(), std::nullopt);
    EXPECT_TRUE(second.download() == expected);
  }
}

INSTANTIATE_TEST_SUITE_P(Rows, Chain, testing::Combine(testing::Values(3, 40, 140), testing::Values(90, 100)));

}  // namespace
}  // namespace hotgemm::test
