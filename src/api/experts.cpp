// The C API's layers of experts, grouped products and routing.
#include <algorithm>

#include "api/check.h"
#include "api/requests.h"
#include "experts/layer.h"

namespace hotgemm {
namespace {

template <class Problem>
Problem read_checked(const Problem* given, const char* name) {
  const Problem problem = read_sized(given, sizeof(Problem), name);
  check_description(problem);
  return problem;
}

class LayerRequest {
 public:
  using Problem = hotgemm_experts_problem;

  LayerRequest(const Problem* layer, const hotgemm_options* options)
      : layer_(read_checked(layer, "experts_problem")),
        options_(read_options(options)),
        gate_up_(gate_up_of(layer_, options_)),
        down_(down_of(layer_, options_)) {}

  [[nodiscard]] bool empty() const { return layer_.tokens == 0 || layer_.hidden == 0; }

  [[nodiscard]] LayerPlan plan(const Device& device) const {
    if (options_.plan == nullptr) {
      return of(remembered_plan(gate_up_.shape, device), remembered_plan(down_.shape, device));
    }
    const std::string_view text = options_.plan;
    const size_t middle = text.find(';');
    require(middle != std::string_view::npos, "a layer's plan is two plans with ';' between them, but is \"", text,
            '"');
    return of(named_plan(text.substr(0, middle), gate_up_.shape, device),
              named_plan(text.substr(middle + 1), down_.shape, device));
  }

  // Each product's plans, beside the other's best.
  [[nodiscard]] std::vector<LayerPlan> plans(const Device& device) const {
    const std::vector<Plan> gate_up = ranked_plans(gate_up_.shape, device), down = ranked_plans(down_.shape, device);
    std::vector<LayerPlan> plans;
    plans.reserve(gate_up.size() + down.size() - 1);
    for (const Plan& each : gate_up) plans.push_back(of(each, down.front()));
    for (size_t i = 1; i < down.size(); ++i) plans.push_back(of(gate_up.front(), down[i]));
    const auto price = [](const LayerPlan& plan) { return plan.gate_up_plan.price() + plan.down_plan.price(); };
    std::stable_sort(plans.begin(), plans.end(),
                     [&](const LayerPlan& a, const LayerPlan& b) { return price(a) < price(b); });
    return plans;
  }

  [[nodiscard]] static int64_t scratch_bytes(const LayerPlan& plan) { return plan.scratch_bytes; }
  [[nodiscard]] static std::string describe(const LayerPlan& plan, const Device& device) {
    return hotgemm::describe(plan, device);
  }

  void run(const LayerPlan& plan, const Device& device, uint8_t* scratch, size_t scratch_bytes, void* stream) const {
    check_memory(layer_, scratch, scratch_bytes, plan.scratch_bytes);
    launch(layer_, plan, {device, options_, scratch, stream});
  }

 private:
  [[nodiscard]] LayerPlan of(const Plan& gate_up, const Plan& down) const {
    return {layer_, gate_up_, gate_up, down_, down};
  }

  Problem layer_;
  hotgemm_options options_;
  GroupedProduct gate_up_, down_;
};

class GroupedRequest {
 public:
  using Problem = hotgemm_grouped_problem;

  GroupedRequest(const Problem* problem, const hotgemm_options* options)
      : problem_(read_checked(problem, "grouped_problem")),
        options_(read_options(options)),
        product_(product_of(problem_, options_)) {}

  [[nodiscard]] bool empty() const { return product_.shape.empty(); }
  [[nodiscard]] Plan plan(const Device& device) const { return plan_for(options_.plan, product_.shape, device); }
  [[nodiscard]] std::vector<Plan> plans(const Device& device) const { return ranked_plans(product_.shape, device); }
  [[nodiscard]] int64_t scratch_bytes(const Plan& plan) const { return GroupedPlan(product_, plan).scratch_bytes; }

  [[nodiscard]] std::string describe(Plan plan, const Device& device) const {
    plan.scratch.bytes = scratch_bytes(plan);
    return hotgemm::describe(plan, product_.shape, device);
  }

  void run(const Plan& plan, const Device& device, uint8_t* scratch, size_t scratch_bytes, void* stream) const {
    const GroupedPlan whole(product_, plan);
    check_memory(problem_, scratch, scratch_bytes, whole.scratch_bytes);
    launch(problem_, whole, {device, options_, scratch, stream});
  }

 private:
  Problem problem_;
  hotgemm_options options_;
  GroupedProduct product_;
};

}  // namespace
}  // namespace hotgemm

using namespace hotgemm;  // NOLINT(google-build-using-namespace)

hotgemm_status hotgemm_experts_scratch_bytes(const hotgemm_experts_problem* problem, const hotgemm_options* options,
                                             size_t* bytes) {
  return Functions<LayerRequest>::scratch_bytes(problem, options, bytes);
}

hotgemm_status hotgemm_experts(const hotgemm_experts_problem* problem, const hotgemm_options* options, void* scratch,
                               size_t scratch_bytes, void* stream) {
  return Functions<LayerRequest>::run(problem, options, scratch, scratch_bytes, stream);
}

hotgemm_status hotgemm_experts_explain(const hotgemm_experts_problem* problem, const hotgemm_options* options,
                                       const char* card, const char** json) {
  return Functions<LayerRequest>::explain(problem, options, card, json);
}

hotgemm_status hotgemm_experts_list_plans(const hotgemm_experts_problem* problem, const hotgemm_options* options,
                                          const char* card, const char** json) {
  return Functions<LayerRequest>::list_plans(problem, options, card, json);
}

hotgemm_status hotgemm_grouped_scratch_bytes(const hotgemm_grouped_problem* problem, const hotgemm_options* options,
                                             size_t* bytes) {
  return Functions<GroupedRequest>::scratch_bytes(problem, options, bytes);
}

hotgemm_status hotgemm_grouped(const hotgemm_grouped_problem* problem, const hotgemm_options* options, void* scratch,
                               size_t scratch_bytes, void* stream) {
  return Functions<GroupedRequest>::run(problem, options, scratch, scratch_bytes, stream);
}

hotgemm_status hotgemm_grouped_explain(const hotgemm_grouped_problem* problem, const hotgemm_options* options,
                                       const char* card, const char** json) {
  return Functions<GroupedRequest>::explain(problem, options, card, json);
}

hotgemm_status hotgemm_grouped_list_plans(const hotgemm_grouped_problem* problem, const hotgemm_options* options,
                                          const char* card, const char** json) {
  return Functions<GroupedRequest>::list_plans(problem, options, card, json);
}

hotgemm_status hotgemm_route(const hotgemm_route_problem* problem, const hotgemm_options* options, void* stream) {
  return status_of([&] {
    const hotgemm_route_problem checked = read_checked(problem, "route_problem");
    const hotgemm_options all_options = read_options(options);
    if (checked.tokens == 0) return;
    check_memory(checked);
    const Device& device = driver::current_device();
    require_supported(device);
    launch(checked, {device, all_options, nullptr, stream});
  });
}
