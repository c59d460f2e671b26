// The host code of an exported solution on the twin, with two kernels shipped.
#include <gtest/gtest.h>

#include "host_matrix.h"
#include "kernels/sm80/portable.cuh"
#include "kernels/sm90/wide.cuh"
#include "plan/planner.h"
#include "solution/product.h"
#include "solution/shipped.h"

#include <thread>

namespace hotgemm {
namespace {

bool built_for_hopper = true;

hotgemm_matrix matrix_of(const tile::Tensor<f16>& tensor) {
  return {tensor.data, HOTGEMM_F16, 0, tensor.row_stride, 1};
}

struct Outcome {
  std::string kernel, librarys_kernel;
  bool misses_hopper_code;
};

// In a thread of its own, since a thread remembers what it has learnt about the device.
Outcome multiply(const test::Card& card, bool hopper_code) {
  constexpr int kM = 3, kN = 136, kK = 200;
  using Matrix = test::HostMatrix<f16>;
  test::backend::begin(card, 1);
  built_for_hopper = hopper_code;
  const Shipped wide_entry("wide_f16_128x256", &wide<F16, 128, 256>);
  const Shipped portable_entry("portable_f16_128x128", &portable<F16, 128, 128>);
  const Matrix x(kM, kK, test::Lines::kPaddedRows, test::Access::kInput);
  const Matrix weight(kN, kK, test::Lines::kPaddedRows, test::Access::kInput);
  Matrix out(kM, kN, test::Lines::kPaddedRows, test::Access::kOutput);
  const hotgemm_problem problem{
      sizeof(problem),        1, kM, kN, kK, 1, 0, matrix_of(x.tensor()), matrix_of(weight.tensor()), {},
      matrix_of(out.tensor())};
  Outcome outcome{};
  std::thread([&] {
    const SolutionProduct product(problem);
    product.enqueue(nullptr, nullptr);
    outcome = {name_of(product.plan().info()),
               name_of(best_plan(shape_of(problem, {}), driver::current_device()).info()),
               product.misses_hopper_code()};
  }).join();
  out.expect([&](int i, int j) {
    float sum = 0;
    for (int k = 0; k < kK; ++k) sum += x(i, k) * weight(j, k);
    return sum;
  });
  return outcome;
}

TEST(Solution, MakesDoWithTheKernelsThatItHas) {
  const Outcome outcome = multiply({}, true);
  EXPECT_FALSE(is_shipped(outcome.librarys_kernel));
  EXPECT_TRUE(is_shipped(outcome.kernel));
  EXPECT_FALSE(outcome.misses_hopper_code);
}

TEST(Solution, RunsPortableKernelsOnHopperWithoutItsCodeAndSaysSo) {
  const Outcome outcome = multiply({}, false);
  EXPECT_EQ(outcome.kernel, "portable_f16_128x128");
  EXPECT_TRUE(outcome.misses_hopper_code);
}

TEST(Solution, MissesNothingOnAnotherGpu) {
  const Outcome outcome = multiply({.capability = 100}, false);
  EXPECT_EQ(outcome.kernel, "portable_f16_128x128");
  EXPECT_FALSE(outcome.misses_hopper_code);
}

}  // namespace

bool has_hopper_code() { return built_for_hopper; }

}  // namespace hotgemm
