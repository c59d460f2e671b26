// The cost model: a physical estimate, times a correction that is fitted to measurements by tools/tune/fit.py.
#pragma once

#include "plan/estimate.h"

namespace hotgemm {

constexpr size_t kFeatures = 53;

// What the correction sees. Every entry is a flag, a share or the logarithm of a ratio, and none is a size of the
// problem, so that it has to learn how plans behave and cannot learn shapes by heart.
std::array<float, kFeatures> features_of(const Plan& plan, const Shape& shape, const Estimate& estimate);

// Fills in the plan's prediction and premium. It predicts the geometric mean of a lone call on a cold L2 and a call in
// a chain. For FP4, the chain counts for more.
void set_price(Plan& plan, const Shape& shape, const Device& device);

// A grouped product has a correction of its own, which is fitted to whole layers in a chain.
constexpr size_t kGroupedFeatures = 42;
std::array<float, kGroupedFeatures> grouped_features_of(const Plan& plan, const Shape& shape, const Estimate& estimate);
void set_grouped_price(Plan& plan, const Shape& shape, const Device& device);

}  // namespace hotgemm
