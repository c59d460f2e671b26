// A case with its operands on the device, run through the C API under any of its plans.
#pragma once

#include <gtest/gtest.h>

#include <array>

#include "reference.h"

namespace hotgemm::test {

// Skips its tests where the backend cannot run.
class DeviceTest : public testing::Test {
 protected:
  void SetUp() override {
    if (const auto reason = backend::unavailable()) GTEST_SKIP() << *reason;
  }
};

struct Plan {
  std::string text, kernel, family;
  int split, blocks;
  std::array<int, 2> tile, share;
  bool packs;
};

// The names of the ordinary kernels, or of the grouped ones.
std::vector<std::string> compiled_kernels(bool grouped);

// How many random cases a property gets.
int seed_count();

hotgemm_options options_of(const Case& c);
std::vector<Plan> parse_plans(const char* json);

// Every plan that the planner considers, its choice first. It needs no operands, so it is cheap.
std::vector<Plan> plans_of(const Case& c);

class Product {
 public:
  explicit Product(const Case& c) : Product(c, draw_values(c)) {}
  Product(const Case& c, Values values);

  // Runs on fresh operands, and checks every output and every guard. No plan means the planner's choice.
  testing::AssertionResult is_right(const std::string& plan = "");
  // The same, but leaves judging `result` to the caller.
  testing::AssertionResult runs(const std::string& plan = "");
  [[nodiscard]] bool accepts(const std::string& plan) const;
  // Puts fresh operands on the device, for a caller that makes its own calls.
  void upload();

  [[nodiscard]] const Matrix& out() const { return *out_; }

  hotgemm_problem problem;
  hotgemm_options options;
  std::vector<float> result;

 private:
  [[nodiscard]] testing::AssertionResult failure(const std::string& what) const;

  Case case_;
  Values values_;
  std::string plan_;  // of the latest run
  std::vector<std::pair<Matrix, Access>> inputs_;
  std::optional<Buffer> packed_weight_;
  std::unique_ptr<Matrix> out_;
  std::vector<Expected> expected_;
};

}  // namespace hotgemm::test
