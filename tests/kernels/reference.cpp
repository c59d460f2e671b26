#include "reference.h"

#include <algorithm>
#include <cmath>
#include <numbers>
#include <sstream>

#include "quantized.h"

namespace hotgemm::test {
namespace {

double unit_roundoff(hotgemm_dtype dtype) {
  return dtype == HOTGEMM_F16 ? 0x1p-11 : dtype == HOTGEMM_BF16 ? 0x1p-8 : 0x1p-24;
}

double gelu_tanh(double v) {
  return v / 2 * (1 + std::tanh(std::sqrt(2 / std::numbers::pi) * (v + 0.044715 * v * v * v)));
}

double activate(const Case& c, double v) {
  switch (c.activation) {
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
    case HOTGEMM_RELU2:
    case HOTGEMM_RELU2_GLU:
      return v < 0 ? 0 : v * v;
    case HOTGEMM_CLAMPED_SWIGLU:
      v = std::min<double>(v, c.clamp.limit);
      return v / (1 + std::exp(-c.clamp.alpha * v));
  }
  return NAN;
}

// The operands are chosen so that a float holds every partial sum exactly.
template <class Term>
float sum_over(int64_t count, Term term) {
  float sum = 0;
#pragma omp simd reduction(+ : sum)
  for (int64_t i = 0; i < count; ++i) sum += term(i);
  return sum;
}

// A row of x times the norm's gain, and the factor that is left to apply.
struct Token {
  std::vector<float> x;
  double factor;
};

Token token_of(const Case& c, const Values& values, int64_t row) {
  Token token{{values.x.begin() + row * c.k, values.x.begin() + (row + 1) * c.k}, c.alpha};
  if (!c.norm_gain) return token;
  double squares = 0;
  for (int64_t i = 0; i < c.k; ++i) {
    squares += double{token.x[i]} * token.x[i];
    token.x[i] *= values.norm_gain[i];
  }
  token.factor /= std::sqrt(squares / static_cast<double>(c.k) + kNormEpsilon);
  return token;
}

// The activation's argument.
Expected linear(const Case& c, const Token& token, const float* weight, double bias) {
  const auto product = [x = token.x.data(), weight](int64_t i) { return x[i] * weight[i]; };
  const double value = token.factor * sum_over(c.k, product) + bias;
  if (!c.norm_gain) return {value, 0};
  // A normalized x may be rounded to the tensor cores' type. The errors have random signs, so they add in squares.
  const double squares = sum_over(c.k, [=](int64_t i) { return product(i) * product(i); });
  const double term_error = c.dtype != HOTGEMM_F32 ? unit_roundoff(c.dtype) : c.allow_tf32 ? 0x1p-11 : 0x1p-19;
  return {value, 6 * term_error * std::abs(token.factor) * std::sqrt(squares) + 0x1p-22 * std::abs(value)};
}

Expected activated(const Case& c, Expected gate, Expected up) {
  const hotgemm_activation activation = c.activation;
  if (activation == HOTGEMM_CLAMPED_SWIGLU) {
    up.value = std::clamp<double>(up.value, -c.clamp.limit, c.clamp.limit) + c.clamp.offset;
  }
  Expected result{activate(c, gate.value) * up.value, 0};
  if (gate.tolerance > 0 || up.tolerance > 0) {
    // No activation is steeper than this near `gate`.
    const double slope = activation == HOTGEMM_RELU2_GLU || activation == HOTGEMM_RELU2
                             ? 2 * (std::abs(gate.value) + gate.tolerance)
                             : 1.13;
    result.tolerance =
        slope * gate.tolerance * (std::abs(up.value) + up.tolerance) + std::abs(activate(c, gate.value)) * up.tolerance;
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

std::string differences(const std::vector<float>& results, const std::vector<Expected>& expected, int64_t columns) {
  constexpr int kShown = 6;
  std::ostringstream examples;
  int wrong = 0;
  for (int64_t i = 0; i < std::ssize(results); ++i) {
    if (expected[i].admits(results[i]) || ++wrong > kShown) continue;
    examples << "\n  out[" << i / columns << "][" << i % columns << "] is " << results[i] << ", not "
             << expected[i].value << " +- " << expected[i].tolerance;
  }
  return wrong == 0 ? ""
                    : std::to_string(wrong) + " of " + std::to_string(results.size()) + " are wrong" + examples.str();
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
    const Token token = token_of(c, values, row);
    const auto column = [&](int64_t j) {
      return linear(c, token, values.weight.data() + (row / c.m * c.n + j) * c.k, c.bias ? values.bias[j] : 0);
    };
    for (int64_t j = 0; j < c.out_columns(); ++j) {
      Expected sum = activated(c, column(j), c.is_gated() ? column(c.n / 2 + j) : Expected{1, 0});
      if (c.residual) sum.value += values.residual[expected.size()];
      if (c.residual_is_out) sum.value += values.out[expected.size()];
      if (c.beta != 0) sum.value += c.beta * values.out[expected.size()];
      expected.push_back(stored(sum, c.out_dtype));
    }
  }
  return expected;
}

}  // namespace hotgemm::test
