// The cost model.
#pragma once

#include "plan/plan.h"

namespace hotgemm {

struct Cost {
  double microseconds;
  const char* bound;  // what takes the longest
};

Cost cost_of(const Plan& plan, const Shape& shape, const Device& device);

}  // namespace hotgemm
