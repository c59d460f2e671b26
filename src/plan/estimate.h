// The physical half of the cost model: how long each resource would take on its own, in microseconds.
#pragma once

#include <array>

#include "plan/plan.h"

namespace hotgemm {

constexpr double kClocksPerUs = 1750;
constexpr double kIntakeBytesPerClock = 62;  // of one SM
constexpr double kL2BytesPerUs = 6.4e6;
constexpr double kDramEfficiency = 0.91;
constexpr double kLoadLatencyUs = 0.9;

enum Limit : uint8_t { kTensorCores, kIntake, kL2, kDram, kLatency, kOneWarpgroup, kPower, kLimits };

// How a family goes through its steps.
struct Pace {
  double groups;                // of 64 rows, in a tile
  double clocks_per_group;      // that an SM needs for one step of one group
  double steps_in_flight;       // whose loads are under way
  double warpgroup_clocks = 0;  // that one warpgroup needs for a step, however idle the SM
  double epilogue_padding = 1;  // the generic epilogue's time, over what its results alone would take
  double tail_us = 0;
  bool fitted = true;  // whether the correction has seen this family
};

// The clocks that an SM's tensor cores, and the dequantizing that feeds them, need for a format's step of 64 rows.
double wgmma_clocks(const KernelInfo& kernel);
double mma_sync_clocks(const KernelInfo& kernel);

// The clocks that pass for one warpgroup between a step's last multiplication and the next step's first.
double pause_between_steps(const KernelInfo& kernel);

// A kernel that runs ahead of a product, and writes so many bytes for it.
inline double staging_us(int64_t bytes, double dram_bytes_per_us) {
  return 1.8 + 2.5 * static_cast<double>(bytes) / dram_bytes_per_us;
}

inline double steps_in_a_ring(const Plan& plan) { return plan.stages - 0.75 * plan.k_partitions; }

struct Estimate {
  bool fitted = true;
  int sms = 0;                   // that the plan's clusters can reach
  int resident = 0;              // blocks that fit on an SM
  double load = 0;               // tiles on the busiest SM
  double steps = 0;              // of one block in one tile
  double in_flight = 0;          // steps whose loads are under way
  double reread = 0;             // the share of the operands' bytes that several clusters read
  double distinct = 0;           // the share of a GPC's reads that it cannot merge
  double unmerged = 0;           // L2's time if the GPCs merge no reads, or 0 where that is unlikely
  double tiles = 0, active = 0;  // that a grouped product is expected to have, and the experts with a token
  std::array<double, kLimits> limits{};
  double tail = 0;     // reducing and storing
  double staging = 0;  // kernels that run before the product

  // The product's kernel alone.
  [[nodiscard]] double product() const;
  [[nodiscard]] const char* tightest_limit() const;
};

Estimate estimate(const Plan& plan, const Shape& shape, const Device& device);

// What `estimate` gives for a grouped product: see grouped_estimate.cpp.
Estimate grouped_estimate(const Plan& plan, const Shape& shape, const Device& device);

// How many of the plan's blocks fit on an SM.
int resident_blocks(const Plan& plan, const Device& device);

}  // namespace hotgemm
