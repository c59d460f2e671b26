// A call of `linear` apart from its weight: the part that every weight format shares.
#pragma once

#include "operators.h"
#include "product.h"

namespace hotgemm::binding {

struct LinearCall {
  // Checks the arguments against a weight of N rows and K columns, and `out` if there is one. Gives the result's shape.
  std::vector<int64_t> check(const Matrices& weight, const Tensor* out) const;

  // Checks likewise, and gives `out` or a meta tensor in its place.
  [[nodiscard]] Tensor planned_result(const Matrices& weight, const OptionalTensor& out, Flags flags) const;

  // The fields of the problem that do not depend on how leading dimensions fold. A packed format adds its own.
  [[nodiscard]] hotgemm_problem epilogue(const Matrices& weight) const;

  [[nodiscard]] Operands operands(const Matrices& weight, const Tensor& out) const;

  const Tensor& x;
  const OptionalTensor& bias;
  const OptionalTensor& gain;
  double eps;
  int64_t activation;
  const OptionalTensor& residual;
};

}  // namespace hotgemm::binding
