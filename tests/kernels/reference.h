// What a product should give.
#pragma once

#include "case.h"

namespace hotgemm::test {

constexpr float kNormEpsilon = 0.25F;  // large, so that leaving it out shows

// The arrays of a hotgemm_plain_weight.
struct PlainWeight {
  std::vector<uint8_t> codes;
  std::vector<float> scales;
  std::vector<uint8_t> zero_points;
  std::vector<int32_t> order;
  std::vector<uint8_t> block_scales;

  bool operator==(const PlainWeight&) const = default;
};

// The operands' values in row-major order, however they are stored. An absent one is empty.
struct Values {
  std::vector<float> x, weight, bias, norm_gain, residual, out;
  PlainWeight plain_weight{};
  std::vector<float> x_codes{}, x_scales{};  // whose product is x, where the weight's format quantizes x
};

struct Expected {
  double value;
  double tolerance;  // 0 wherever the arithmetic is exact

  [[nodiscard]] bool admits(double actual) const;
};

// Describes the first few results that are wrong. Empty if none is.
std::string differences(const std::vector<float>& results, const std::vector<Expected>& expected, int64_t columns);

// Small integers, whose sums are exact in any order. The old output is NaN unless the case reads it.
Values draw_values(const Case& c);

std::vector<Expected> reference(const Case& c, const Values& values);

}  // namespace hotgemm::test
