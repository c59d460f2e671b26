// What a product should give, worked out in fp64.
#pragma once

#include "case.h"

namespace hotgemm::test {

constexpr float kNormEpsilon = 0.25F;  // large, so that leaving it out shows

// The operands' values in row-major order, however they are stored. An absent one is empty.
struct Values {
  std::vector<float> x, weight, bias, norm_gain, residual, out;
  std::vector<std::byte> packed_weight{};
};

struct Expected {
  double value;
  double tolerance;  // 0 wherever the arithmetic is exact

  [[nodiscard]] bool admits(double actual) const;
};

// Small integers, whose sums are exact in any order. The old output is NaN unless the case reads it.
Values draw_values(const Case& c);

std::vector<Expected> reference(const Case& c, const Values& values);

}  // namespace hotgemm::test
