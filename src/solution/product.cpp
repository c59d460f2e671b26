#include "solution/product.h"

#include <map>

#include "launch/call.h"
#include "plan/error.h"
#include "plan/planner.h"
#include "solution/shipped.h"

namespace hotgemm {
namespace {

struct Planning {
  Device device;
  std::map<Shape, Plan> plans;
};

// Code without Hopper's instructions cannot wait for the previous kernel either, so it must not overlap with it.
Device as_compiled(Device device) {
  if (!has_hopper_code()) device.usable = 0;
  return device;
}

Planning& planning_for(const Device& device) {
  thread_local std::map<const Device*, Planning> known;
  const auto found = known.find(&device);
  return found != known.end() ? found->second : known[&device] = {as_compiled(device), {}};
}

// The library's own plan, unless this card or this M asks for a kernel that the exporter did not foresee.
Plan best_shipped_plan(const Shape& shape, const Device& device) {
  const auto can_run = [](const Plan& plan) { return is_shipped(name_of(plan.info())); };
  if (const Plan best = best_plan(shape, device); can_run(best)) return best;
  for (const Plan& plan : ranked_plans(shape, device)) {
    if (can_run(plan)) return plan;
  }
  throw Error(HOTGEMM_UNSUPPORTED_DEVICE, "this solution has no kernel for " + device.name);
}

}  // namespace

SolutionProduct::SolutionProduct(const hotgemm_problem& problem) : problem_(problem), shape_(shape_of(problem, {})) {
  const Device& hardware = driver::current_device();
  auto& [device, plans] = planning_for(hardware);
  device_ = &device;
  misses_hopper_code_ = device.usable != hardware.usable;
  auto found = plans.find(shape_);
  if (found == plans.end()) found = plans.emplace(shape_, best_shipped_plan(shape_, device)).first;
  plan_ = &found->second;
}

void SolutionProduct::enqueue(void* scratch, void* stream) const {
  launch({problem_, shape_, *plan_, *device_, false, false, static_cast<uint8_t*>(scratch), stream});
}

}  // namespace hotgemm
