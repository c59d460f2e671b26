// The small network that corrects an estimate, and the forms that its inputs take. tools/tune/fit.py has the same one.
#pragma once

#include <algorithm>
#include <array>
#include <cmath>

namespace hotgemm {

// Outputs vary fastest, so that the compiler can vectorize without reordering a sum.
template <size_t kInputs, size_t kOutputs>
struct Layer {
  float weights[kInputs][kOutputs];
  std::array<float, kOutputs> biases;

  std::array<float, kOutputs> operator()(const std::array<float, kInputs>& inputs) const {
    std::array<float, kOutputs> outputs = biases;
    for (size_t i = 0; i < kInputs; ++i) {
      if (inputs[i] == 0) continue;  // most flags; it also keeps GCC from vectorizing this loop instead of the next
      for (size_t o = 0; o < kOutputs; ++o) outputs[o] += weights[i][o] * inputs[i];
    }
    return outputs;
  }
};

// A smooth step from -1 to 1.
template <size_t kSize>
std::array<float, kSize> squash(std::array<float, kSize> values) {
  for (float& value : values) value /= std::sqrt(1 + value * value);
  return values;
}

// Bounded, so that far from anything measured the estimate still rules out a bad plan.
template <class Features, class First, class Middle, class Last>
double correction(const Features& features, const First& first, const Middle& middle, const Last& last) {
  return std::exp(0.8 * squash(last(squash(middle(squash(first(features))))))[0]);
}

inline float flag(bool value) { return value ? 1.0F : 0.0F; }
inline float ratio(double value) { return std::log(std::clamp(static_cast<float>(value), 1 / 16.0F, 16.0F)); }

}  // namespace hotgemm
