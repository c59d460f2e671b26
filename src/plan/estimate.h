// The physical half of the cost model: how long each resource would take on its own, in microseconds.
#pragma once

#include <array>

#include "plan/plan.h"

namespace hotgemm {

enum Limit : uint8_t { kTensorCores, kIntake, kL2, kDram, kLatency, kOneWarpgroup, kPower, kLimits };

struct Estimate {
  int sms = 0;           // that the plan's clusters can reach
  int resident = 0;      // blocks that fit on an SM
  double load = 0;       // tiles on the busiest SM
  double steps = 0;      // of one block in one tile
  double in_flight = 0;  // steps whose loads are under way
  double reread = 0;     // the share of the operands' bytes that several clusters read
  double distinct = 0;   // the share of a GPC's reads that it cannot merge
  double unmerged = 0;   // L2's time if the GPCs merge no reads, or 0 where that is unlikely
  std::array<double, kLimits> limits{};
  double tail = 0;     // reducing and storing
  double staging = 0;  // kernels that run before the product

  // The product's kernel alone.
  [[nodiscard]] double product() const;
  [[nodiscard]] const char* tightest_limit() const;
};

Estimate estimate(const Plan& plan, const Shape& shape, const Device& device);

}  // namespace hotgemm
