// The host code of an exported solution on the twin, with three kernels shipped.
#include <gtest/gtest.h>

#include "host_matrix.h"
#include "kernels/sm100/tcgen05.cuh"
#include "kernels/sm80/direct.cuh"
#include "kernels/sm90/wide.cuh"
#include "plan/planner.h"
#include "solution/product.h"
#include "solution/shipped.h"

#include <thread>

namespace hotgemm {
namespace {

constexpr unsigned kFromSm90 = kTma | kClusters | kDependentLaunch;
unsigned compiled = 0;

hotgemm_matrix matrix_of(const tile::Tensor<f16>& tensor) {
  return {tensor.data, HOTGEMM_F16, 0, tensor.row_stride, 1};
}

struct Outcome {
  std::string kernel, librarys_kernel;  // the first is empty for cuBLAS
  bool misses_its_target;
};

// In a thread of its own, since a thread remembers what it has learnt about the device.
Outcome multiply(const test::Card& card, unsigned capabilities, int m) {
  constexpr int kN = 136, kK = 200;
  using Matrix = test::HostMatrix<f16>;
  test::backend::begin(card, 1);
  compiled = capabilities;
  const Shipped wide_entry("wide_f16_128x256", &wide<F16, 128, 256>);
  const Shipped direct_entry("direct_f16_16x8x1", &direct<F16, 16, 8, 1>);
  const Shipped tcgen05_entry("tcgen05_f16_48", &tcgen05<F16>);
  const Matrix x(m, kK, test::Lines::kPaddedRows, test::Access::kInput);
  const Matrix weight(kN, kK, test::Lines::kPaddedRows, test::Access::kInput);
  Matrix out(m, kN, test::Lines::kPaddedRows, test::Access::kOutput);
  const hotgemm_problem problem{
      sizeof(problem),        1, m, kN, kK, 1, 0, matrix_of(x.tensor()), matrix_of(weight.tensor()), {},
      matrix_of(out.tensor())};
  Outcome outcome{};
  std::thread([&] {
    const SolutionProduct product(problem);
    if (!product.is_left_to_cublas()) product.enqueue(nullptr, nullptr);
    outcome = {product.is_left_to_cublas() ? "" : name_of(product.plan().info()),
               name_of(best_plan(shape_of(problem, {}), driver::current_device()).info()), product.misses_its_target()};
  }).join();
  if (outcome.kernel.empty()) return outcome;
  out.expect([&](int i, int j) {
    float sum = 0;
    for (int k = 0; k < kK; ++k) sum += x(i, k) * weight(j, k);
    return sum;
  });
  return outcome;
}

TEST(Solution, MakesDoWithTheKernelsThatItHas) {
  const Outcome outcome = multiply({}, kFromSm90 | kWgmma, 250);
  EXPECT_FALSE(is_shipped(outcome.librarys_kernel));
  EXPECT_EQ(outcome.kernel, "wide_f16_128x256");
  EXPECT_FALSE(outcome.misses_its_target);
}

TEST(Solution, LeavesAPrefillToCublasOnHopperWithoutItsCodeAndSaysSo) {
  const Outcome outcome = multiply({}, kFromSm90, 40);
  EXPECT_EQ(outcome.kernel, "");
  EXPECT_TRUE(outcome.misses_its_target);
}

TEST(Solution, TakesOnlyFewTokensOnAnotherGpu) {
  for (const unsigned capabilities : {kFromSm90, 0U}) {
    const Outcome outcome = multiply({.capability = 120}, capabilities, 3);
    EXPECT_EQ(outcome.kernel, "direct_f16_16x8x1");
    EXPECT_FALSE(outcome.misses_its_target);
    EXPECT_EQ(multiply({.capability = 120}, capabilities, 40).kernel, "");
  }
}

TEST(Solution, RunsTheTcgen05KernelsThatItShipsOnlyIfCompiledForThem) {
  EXPECT_EQ(multiply({.capability = 100}, kFromSm90 | kTcgen05, 40).kernel, "tcgen05_f16_48");
  const Outcome outcome = multiply({.capability = 100}, kFromSm90, 40);
  EXPECT_EQ(outcome.kernel, "");
  EXPECT_TRUE(outcome.misses_its_target);
}

}  // namespace

unsigned compiled_capabilities() { return compiled; }

}  // namespace hotgemm
