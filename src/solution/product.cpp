#include "solution/product.h"

#include <algorithm>
#include <map>
#include <optional>

#include "launch/call.h"
#include "plan/outlook.h"
#include "plan/planner.h"
#include "solution/shipped.h"

namespace hotgemm {
namespace {

struct Planning {
  Device device;
  bool misses_its_target;
  std::map<Shape, std::optional<Plan>> plans;
};

// Whoever exported unproven kernels has asked for them.
Planning as_compiled(Device device) {
  const auto is_unproven = [](const KernelInfo& kernel) {
    return kernel.family == Family::kTcgen05 && is_shipped(name_of(kernel));
  };
  if (std::any_of(kCatalog.begin(), kCatalog.end(), is_unproven)) {
    device.usable |= capabilities_of(device.capability) & kUnproven;
  }
  const unsigned missing = device.usable & ~compiled_capabilities();
  device.usable &= ~missing;
  if (!device.has(kClusters)) device.clusters = {0, device.sms};
  return {device, (missing & (kWgmma | kTcgen05)) != 0, {}};
}

Planning& planning_for(const Device& device) {
  thread_local std::map<const Device*, Planning> known;
  const auto found = known.find(&device);
  return found != known.end() ? found->second : known[&device] = as_compiled(device);
}

// The library's own plan, unless this card or this M asks for a kernel that the exporter did not foresee. There is none
// where cuBLAS is faster.
std::optional<Plan> best_shipped_plan(const Shape& shape, const Device& device) {
  const auto can_run = [&](const Plan& plan) {
    return is_shipped(name_of(plan.info())) && why_cublas_is_faster(plan, shape, device) == nullptr;
  };
  const Plan best = best_plan(shape, device);
  if (why_cublas_is_faster(best, shape, device) != nullptr) return std::nullopt;
  if (can_run(best)) return best;
  for (const Plan& plan : ranked_plans(shape, device)) {
    if (can_run(plan)) return plan;
  }
  return std::nullopt;
}

}  // namespace

SolutionProduct::SolutionProduct(const hotgemm_problem& problem) : problem_(problem), shape_(shape_of(problem, {})) {
  auto& [device, misses_its_target, plans] = planning_for(driver::current_device());
  device_ = &device;
  misses_its_target_ = misses_its_target;
  auto found = plans.find(shape_);
  if (found == plans.end()) found = plans.emplace(shape_, best_shipped_plan(shape_, device)).first;
  const std::optional<Plan>& plan = found->second;
  plan_ = plan ? &*plan : nullptr;
}

void SolutionProduct::enqueue(void* scratch, void* stream) const {
  launch({problem_, shape_, *plan_, *device_, false, static_cast<uint8_t*>(scratch), stream});
}

}  // namespace hotgemm
