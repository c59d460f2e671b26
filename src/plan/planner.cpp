#include "plan/planner.h"

#include <algorithm>

#include "plan/cost.h"
#include "plan/error.h"
#include "plan/search.h"

namespace hotgemm {
namespace {

void require_supported(const Device& device) {
  if (device.capability >= 80) return;
  throw Error(HOTGEMM_UNSUPPORTED_DEVICE,
              concat("hotgemm needs an Ampere GPU (sm_80) or later, but ", device.name, " is sm_", device.capability));
}

std::vector<Plan> priced_candidates(const Shape& shape, const Device& device) {
  require_supported(device);
  std::vector<Plan> plans = candidates(shape, device);
  require(!plans.empty(), "a batch of ", shape.batch, " products of ", shape.m, " by ", shape.n,
          " has more tiles than one launch can take");
  for (Plan& plan : plans) set_price(plan, shape, device);
  return plans;
}

bool cheaper(const Plan& a, const Plan& b) { return a.price() < b.price(); }

}  // namespace

std::vector<Plan> ranked_plans(const Shape& shape, const Device& device) {
  std::vector<Plan> plans = priced_candidates(shape, device);
  std::stable_sort(plans.begin(), plans.end(), cheaper);
  return plans;
}

Plan best_plan(const Shape& shape, const Device& device) {
  const std::vector<Plan> plans = priced_candidates(shape, device);
  return *std::min_element(plans.begin(), plans.end(), cheaper);
}

Plan named_plan(std::string_view text, const Shape& shape, const Device& device) {
  require_supported(device);
  Plan plan = complete(choice_from_text(text), shape, device);
  if (plan.flaw != nullptr) require(false, "plan \"", text, "\" cannot run this problem: ", plan.flaw);
  set_price(plan, shape, device);
  return plan;
}

}  // namespace hotgemm
