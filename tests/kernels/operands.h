// The operands of a call that involves experts, on the device and between guards.
#pragma once

#include <functional>

#include "product.h"

namespace hotgemm::test {

class Operands {
 public:
  explicit Operands(const Case& c) : case_(c) { backend::begin(c.card, c.seed); }

  hotgemm_matrix input(Shape shape, hotgemm_dtype dtype, const Layout& layout, const std::vector<float>& values);
  hotgemm_matrix integers(int64_t columns, hotgemm_dtype dtype, const std::vector<int64_t>& values);
  // One weight for each expert, and their biases, as the product `c` has them.
  hotgemm_matrix weights(const Case& c, const std::vector<Values>& experts);
  hotgemm_matrix biases(const Case& c, const std::vector<Values>& experts);
  // It starts as `values`, or else as NaN.
  hotgemm_matrix output(Shape shape, hotgemm_dtype dtype, const Layout& layout, std::vector<float> values = {});

  // Runs `problem` on fresh operands through a pair of the C API's functions, and checks every guard.
  template <class Problem, class ScratchBytes, class Run>
  testing::AssertionResult runs(const Problem& problem, const std::string& plan, ScratchBytes scratch_bytes, Run run) {
    hotgemm_options options = options_of(case_);
    if (!plan.empty()) options.plan = plan.c_str();
    size_t bytes = 0;
    if (scratch_bytes(&problem, &options, &bytes) != HOTGEMM_OK) return failure(hotgemm_last_error(), plan);
    return runs(bytes, plan, [&](void* scratch) { return run(&problem, &options, scratch, bytes, nullptr); });
  }

  [[nodiscard]] testing::AssertionResult gave(const std::vector<Expected>& expected, const std::string& plan) const;

  std::vector<float> result;

 private:
  testing::AssertionResult runs(size_t scratch_bytes, const std::string& plan,
                                const std::function<hotgemm_status(void*)>& run);
  [[nodiscard]] testing::AssertionResult failure(const std::string& what, const std::string& plan) const;
  [[nodiscard]] Access weight_access() const { return case_.constant_weight ? Access::kConstant : Access::kInput; }

  Case case_;
  std::vector<std::pair<Matrix, Access>> matrices_;
  std::vector<std::pair<Buffer, Access>> buffers_;
  std::optional<Matrix> out_;
};

// One operand of several products, end to end.
template <class Whole, class T>
std::vector<T> joined(const std::vector<Whole>& wholes, std::vector<T> Whole::* part) {
  std::vector<T> all;
  for (const Whole& whole : wholes) all.insert(all.end(), (whole.*part).begin(), (whole.*part).end());
  return all;
}

}  // namespace hotgemm::test
