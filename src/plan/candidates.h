// The plans that are worth pricing.
#pragma once

#include <vector>

#include "plan/plan.h"

namespace hotgemm {

// All of them can run. Under batch invariance, all add up K in the same order, whatever M is.
std::vector<Plan> candidates(const Shape& shape, const Device& device);

}  // namespace hotgemm
