// A wrong call names its cause, launches nothing, and leaves the device usable.
#include <gmock/gmock.h>

#include "product.h"

namespace hotgemm::test {
namespace {

using testing::HasSubstr;
using Problem = hotgemm_problem;
using Options = hotgemm_options;

struct Mistake {
  const char* name;
  const char* cause;  // in the message
  void (*make)(Problem&, Options&);
};

void PrintTo(const Mistake& mistake, std::ostream* out) { *out << mistake.name; }

void* moved(void* pointer, int bytes) { return static_cast<std::byte*>(pointer) + bytes; }

constexpr Mistake kMistakes[] = {
    {"ProblemSize", "size", [](Problem& p, Options&) { p.size = 8; }},
    {"OptionsSize", "size", [](Problem&, Options& o) { o.size = 0; }},
    {"NegativeSize", "-3", [](Problem& p, Options&) { p.m = -3; }},
    {"NegativeBatch", "batch", [](Problem& p, Options&) { p.batch = -1; }},
    {"HugeSize", "2147483648", [](Problem& p, Options&) { p.k = int64_t{1} << 31; }},
    {"NullX", "x", [](Problem& p, Options&) { p.x.data = nullptr; }},
    {"NullWeight", "weight", [](Problem& p, Options&) { p.weight.data = nullptr; }},
    {"NullOut", "out", [](Problem& p, Options&) { p.out.data = nullptr; }},
    {"PointerInsideAnElement", "align", [](Problem& p, Options&) { p.x.data = moved(p.x.data, 1); }},
    {"NegativeStride", "stride", [](Problem& p, Options&) { p.weight.row_stride = -64; }},
    {"StrideThatOverflows", "x", [](Problem& p, Options&) { p.x.row_stride = int64_t{1} << 62; }},
    {"UnknownDtype", "dtype", [](Problem& p, Options&) { p.x.dtype = p.weight.dtype = 77; }},
    {"WeightDtype", "weight", [](Problem& p, Options&) { p.weight.dtype = HOTGEMM_BF16; }},
    {"BiasDtype", "bias", [](Problem& p, Options&) { p.bias.dtype = HOTGEMM_BF16; }},
    {"GainDtype", "gain", [](Problem& p, Options&) { p.norm_gain.dtype = HOTGEMM_BF16; }},
    {"OutDtype", "out", [](Problem& p, Options&) { p.out.dtype = p.residual.dtype = HOTGEMM_BF16; }},
    {"ResidualDtype", "residual", [](Problem& p, Options&) { p.residual.dtype = HOTGEMM_BF16; }},
    {"ResidualWithBeta", "beta", [](Problem& p, Options&) { p.beta = 1; }},
    {"UnknownActivation", "activation", [](Problem& p, Options&) { p.activation = 99; }},
    {"GatedWithOddRows", "even",
     [](Problem& p, Options&) {
       p.activation = HOTGEMM_SWIGLU;
       p.n -= 1;
     }},
    {"NegativeEpsilon", "epsilon", [](Problem& p, Options&) { p.norm_epsilon = -1; }},
    {"OutOverlapsX", "overlap", [](Problem& p, Options&) { p.x.data = moved(p.out.data, 16); }},
    {"OutOverlapsWeight", "overlap", [](Problem& p, Options&) { p.weight.data = p.out.data; }},
    {"OutOverlapsBias", "overlap", [](Problem& p, Options&) { p.bias.data = p.out.data; }},
    {"OutOverlapsShiftedResidual", "overlap", [](Problem& p, Options&) { p.residual.data = moved(p.out.data, 16); }},
    {"OutOverlapsItself", "overlap", [](Problem& p, Options&) { p.out.row_stride = p.n - 1; }},
    {"UnknownFormat", "format", [](Problem& p, Options&) { p.quantization.format = 9; }},
    {"OddGroupSize", "group_size", [](Problem& p, Options&) { p.quantization = {HOTGEMM_INT4, 48, 0}; }},
    {"GroupsOutsideInt4", "group_size", [](Problem& p, Options&) { p.quantization = {HOTGEMM_INT8, 64, 0}; }},
    {"CodesWithoutScales", "needs x_scales", [](Problem& p, Options&) { p.x.dtype = HOTGEMM_I8; }},
    {"ScalesWithADenseWeight", "x_scales needs", [](Problem& p, Options&) { p.x_scales = p.bias; }},
    {"NegativeSmLimit", "sm_limit", [](Problem&, Options& o) { o.sm_limit = -1; }},
    {"UnknownPlan", "plan", [](Problem&, Options& o) { o.plan = "fastest"; }},
};

class Refusal : public DeviceTest, public testing::WithParamInterface<Mistake> {};

TEST_P(Refusal, NamesTheCauseAndTouchesNothing) {
  const Vector vector{HOTGEMM_F16};
  Product product({.m = 24, .n = 48, .k = 64, .bias = vector, .norm_gain = vector, .residual = Layout{}});
  product.upload();
  const Buffer scratch(1 << 16);
  Problem problem = product.problem;
  Options options = product.options;
  GetParam().make(problem, options);

  EXPECT_EQ(hotgemm_gemm(&problem, &options, scratch.device(), scratch.size(), nullptr), HOTGEMM_INVALID_ARGUMENT);
  EXPECT_THAT(hotgemm_last_error(), HasSubstr(GetParam().cause));
  EXPECT_TRUE(product.out().is_unchanged());
  EXPECT_TRUE(product.is_right());
}

INSTANTIATE_TEST_SUITE_P(Call, Refusal, testing::ValuesIn(kMistakes), testing::PrintToStringParamName());

using Api = DeviceTest;

TEST_F(Api, RefusesNullArguments) {
  const Product product({});
  EXPECT_EQ(hotgemm_gemm(nullptr, nullptr, nullptr, 0, nullptr), HOTGEMM_INVALID_ARGUMENT);
  EXPECT_EQ(hotgemm_scratch_bytes(&product.problem, nullptr, nullptr), HOTGEMM_INVALID_ARGUMENT);
  EXPECT_EQ(hotgemm_explain(&product.problem, nullptr, nullptr, nullptr), HOTGEMM_INVALID_ARGUMENT);
  EXPECT_EQ(hotgemm_list_plans(&product.problem, nullptr, nullptr, nullptr), HOTGEMM_INVALID_ARGUMENT);
}

TEST_F(Api, RefusesAReservedFieldThatIsSet) {
  hotgemm_grouped_problem grouped = HOTGEMM_GROUPED_PROBLEM_INIT;
  grouped.reserved = 1;
  EXPECT_EQ(hotgemm_grouped(&grouped, nullptr, nullptr, 0, nullptr), HOTGEMM_INVALID_ARGUMENT);
  EXPECT_THAT(hotgemm_last_error(), HasSubstr("reserved must be 0, but is 1"));
  hotgemm_route_problem route = HOTGEMM_ROUTE_PROBLEM_INIT;
  route.reserved = 2;
  EXPECT_EQ(hotgemm_route(&route, nullptr, nullptr), HOTGEMM_INVALID_ARGUMENT);
  EXPECT_THAT(hotgemm_last_error(), HasSubstr("reserved must be 0, but is 2"));
}

TEST_F(Api, RefusesScratchThatIsMissingShortOrMisaligned) {
  Product product({.m = 40, .n = 64, .k = 128, .x = {.step = 3}, .norm_gain = Vector{HOTGEMM_F16}});
  product.upload();
  size_t bytes = 0;
  ASSERT_EQ(hotgemm_scratch_bytes(&product.problem, nullptr, &bytes), HOTGEMM_OK);
  ASSERT_GT(bytes, 0) << "this test needs a problem that takes scratch";
  const Buffer scratch(bytes + 16);
  const std::pair<void*, size_t> offers[] = {
      {nullptr, bytes}, {scratch.device(), bytes - 1}, {scratch.device() + 8, bytes}};
  for (const auto& [memory, size] : offers) {
    EXPECT_EQ(hotgemm_gemm(&product.problem, nullptr, memory, size, nullptr), HOTGEMM_INVALID_ARGUMENT);
    EXPECT_THAT(hotgemm_last_error(), HasSubstr("scratch"));
  }
  EXPECT_TRUE(product.out().is_unchanged());
}

TEST_F(Api, RefusesThePlanOfAnotherDtype) {
  const std::string plan = plans_of({.m = 8, .n = 64, .k = 64, .dtype = HOTGEMM_BF16}).at(0).text;
  Product product({.m = 8, .n = 64, .k = 64, .dtype = HOTGEMM_F16});
  product.upload();
  product.options.plan = plan.c_str();
  EXPECT_EQ(hotgemm_gemm(&product.problem, &product.options, nullptr, 0, nullptr), HOTGEMM_INVALID_ARGUMENT);
  EXPECT_THAT(hotgemm_last_error(), HasSubstr("plan"));
}

}  // namespace
}  // namespace hotgemm::test
