// One product of an exported solution on the current device: the library's planner and launch code, without its C API.
#pragma once

#include "plan/plan.h"

namespace hotgemm {

class SolutionProduct {
 public:
  // The problem is valid and not empty.
  explicit SolutionProduct(const hotgemm_problem& problem);

  // If so, there is no plan, and nothing to enqueue.
  [[nodiscard]] bool is_left_to_cublas() const { return plan_ == nullptr; }
  [[nodiscard]] const Plan& plan() const { return *plan_; }

  // Whether the solution has kernels for this GPU's tensor cores, but was compiled without their instructions.
  [[nodiscard]] bool misses_its_target() const { return misses_its_target_; }

  void enqueue(void* scratch, void* stream) const;

 private:
  hotgemm_problem problem_;
  Shape shape_;
  const Device* device_;
  const Plan* plan_;
  bool misses_its_target_;
};

}  // namespace hotgemm
