#include "reference.h"

#include <algorithm>
#include <cmath>
#include <numbers>
#include <numeric>

#include "quantized.h"

namespace hotgemm::test {
namespace {

double unit_roundoff(hotgemm_dtype dtype) {
  return dtype == HOTGEMM_F16 ? 0x1p-11 : dtype == HOTGEMM_BF16 ? 0x1p-8 : 0x1p-24;
}

double gelu_tanh(double v) {
  return v / 2 * (1 + std::tanh(std::sqrt(2 / std::numbers::pi) * (v + 0.044715 * v * v * v)));
}

double activate(hotgemm_activation activation, double v) {
  switch (activation) {
    case HOTGEMM_IDENTITY:
      return v;
    case HOTGEMM_RELU:
      return v < 0 ? 0 : v;
    case HOTGEMM_GELU:
      return v / 2 * std::erfc(-v / std::numbers::sqrt2);
    case HOTGEMM_GELU_TANH:
    case HOTGEMM_GEGLU:
      return gelu_tanh(v);
    case HOTGEMM_SILU:
    case HOTGEMM_SWIGLU:
      return v / (1 + std::exp(-v));
    case HOTGEMM_RELU2_GLU:
      return v < 0 ? 0 : v * v;
  }
  return NAN;
}

std::vector<double> normalized_row(const Case& c, const Values& values, int64_t row) {
  std::vector<double> x(values.x.begin() + row * c.k, values.x.begin() + (row + 1) * c.k);
  if (!c.norm_gain) return x;
  const double mean_square = std::inner_product(x.begin(), x.end(), x.begin(), 0.0) / static_cast<double>(c.k);
  for (size_t i = 0; i < x.size(); ++i) x[i] *= values.norm_gain[i] / std::sqrt(mean_square + kNormEpsilon);
  return x;
}

// The activation's argument.
Expected linear(const Case& c, const std::vector<double>& x, const float* weight, double bias) {
  const double value = c.alpha * std::transform_reduce(x.begin(), x.end(), weight, 0.0) + bias;
  if (!c.norm_gain) return {value, 0};
  // A normalized x may be rounded to the tensor cores' type. The errors have random signs, so they add in squares.
  const double squares = std::transform_reduce(x.begin(), x.end(), weight, 0.0, std::plus(),
                                               [](double a, double b) { return a * a * b * b; });
  const double term_error = c.dtype != HOTGEMM_F32 ? unit_roundoff(c.dtype) : c.allow_tf32 ? 0x1p-11 : 0x1p-19;
  return {value, 6 * term_error * std::abs(c.alpha) * std::sqrt(squares) + 0x1p-22 * std::abs(value)};
}

Expected activated(hotgemm_activation activation, Expected gate, Expected up) {
  Expected result{activate(activation, gate.value) * up.value, 0};
  if (gate.tolerance > 0 || up.tolerance > 0) {
    // No activation is steeper than this near `gate`.
    const double slope = activation == HOTGEMM_RELU2_GLU ? 2 * (std::abs(gate.value) + gate.tolerance) : 1.13;
    result.tolerance = slope * gate.tolerance * (std::abs(up.value) + up.tolerance) +
                       std::abs(activate(activation, gate.value)) * up.tolerance;
  }
  if (activation > HOTGEMM_RELU) result.tolerance += 2e-6 * (std::abs(gate.value * up.value) + std::abs(result.value));
  return result;
}

Expected stored(Expected sum, hotgemm_dtype dtype) {
  if (sum.tolerance == 0) return {rounded(sum.value, dtype), 0};
  constexpr double kSmallestF16 = 0x1p-24;
  constexpr double kLargestF16 = 65504;
  if (dtype == HOTGEMM_F16 && std::abs(sum.value) + sum.tolerance > kLargestF16) return {sum.value, INFINITY};
  const double rounding = (unit_roundoff(dtype) + 0x1p-23) * (std::abs(sum.value) + sum.tolerance) + kSmallestF16;
  return {sum.value, sum.tolerance + rounding};
}

}  // namespace

bool Expected::admits(double actual) const {
  return std::isnan(value) ? std::isnan(actual) : actual == value || std::abs(actual - value) <= tolerance;
}

Values draw_values(const Case& c) {
  Random random(c.seed);
  const auto integers = [&](int64_t count, int most) {
    std::vector<float> values(count);
    for (float& value : values) value = static_cast<float>(random.between(-most, most));
    return values;
  };
  const int64_t outputs = c.batch * c.m * c.out_columns();
  Values values{.x = integers(c.batch * c.m * c.k, 3),
                .weight = integers(c.batch * c.n * c.k, 3),
                .bias = integers(c.bias ? c.n : 0, 4),
                .norm_gain = integers(c.norm_gain ? c.k : 0, 2),
                .residual = integers(c.residual ? outputs : 0, 9),
                .out = c.beta != 0 || c.residual_is_out ? integers(outputs, 9) : std::vector<float>(outputs, NAN)};
  // Values with more bits than TF32 has, to show that it is not used unasked.
  if (c.dtype == HOTGEMM_F32 && !c.allow_tf32 && c.activation == HOTGEMM_IDENTITY) {
    for (float& value : values.x) value += random.one_in(32) ? 4096 : 0;
  }
  if (c.is_quantized()) draw_quantized(c, random, values);
  return values;
}

std::vector<Expected> reference(const Case& c, const Values& values) {
  std::vector<Expected> expected;
  for (int64_t row = 0; row < c.batch * c.m; ++row) {
    const std::vector<double> x = normalized_row(c, values, row);
    const auto column = [&](int64_t j) {
      return linear(c, x, values.weight.data() + (row / c.m * c.n + j) * c.k, c.bias ? values.bias[j] : 0);
    };
    for (int64_t j = 0; j < c.out_columns(); ++j) {
      Expected sum = activated(c.activation, column(j), c.is_gated() ? column(c.n / 2 + j) : Expected{1, 0});
      if (c.residual) sum.value += values.residual[expected.size()];
      if (c.residual_is_out) sum.value += values.out[expected.size()];
      if (c.beta != 0) sum.value += c.beta * values.out[expected.size()];
      expected.push_back(stored(sum, c.out_dtype));
    }
  }
  return expected;
}

}  // namespace hotgemm::test
