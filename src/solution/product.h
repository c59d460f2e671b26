// One product of an exported solution on the current device: the library's planner and launch code, without its C API.
#pragma once

#include "plan/plan.h"

namespace hotgemm {

class SolutionProduct {
 public:
  // The problem is valid and not empty.
  explicit SolutionProduct(const hotgemm_problem& problem);

  [[nodiscard]] const Plan& plan() const { return *plan_; }

  // Whether this is a Hopper GPU that has to make do with the portable kernels.
  [[nodiscard]] bool misses_hopper_code() const { return misses_hopper_code_; }

  void enqueue(void* scratch, void* stream) const;

 private:
  hotgemm_problem problem_;
  Shape shape_;
  const Device* device_;
  const Plan* plan_;
  bool misses_hopper_code_;
};

}  // namespace hotgemm
