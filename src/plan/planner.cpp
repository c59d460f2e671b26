#include "plan/planner.h"

#include <algorithm>
#include <map>
#include <utility>

#include "plan/cost.h"
#include "plan/error.h"
#include "plan/search.h"

namespace hotgemm {
namespace {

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

Plan remembered_plan(const Shape& shape, const Device& device) {
  constexpr size_t kMostRemembered = 1 << 14;
  using Key = std::pair<Shape, decltype(device.key())>;
  thread_local std::map<Key, Plan> plans;
  const Key key{shape, device.key()};
  if (const auto found = plans.find(key); found != plans.end()) return found->second;
  if (plans.size() == kMostRemembered) plans.clear();
  return plans.emplace(key, best_plan(shape, device)).first->second;
}

Plan named_plan(std::string_view text, const Shape& shape, const Device& device) {
  require_supported(device);
  Plan plan = complete(choice_from_text(text), shape, device);
  if (plan.flaw != nullptr) require(false, "plan \"", text, "\" cannot run this problem: ", plan.flaw);
  set_price(plan, shape, device);
  return plan;
}

}  // namespace hotgemm
