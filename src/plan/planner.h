// The planner: pure functions from a shape and a device to plans. The shape must not be empty.
#pragma once

#include <string_view>
#include <vector>

#include "plan/plan.h"

namespace hotgemm {

// Every candidate, priced, the cheapest first.
std::vector<Plan> ranked_plans(const Shape& shape, const Device& device);

Plan best_plan(const Shape& shape, const Device& device);

// The same, remembered by each thread. The planner is pure, so that changes nothing but the host's time.
Plan remembered_plan(const Shape& shape, const Device& device);

// The plan that `text` describes. Throws if it cannot run.
Plan named_plan(std::string_view text, const Shape& shape, const Device& device);

}  // namespace hotgemm
