// The C API's products, and its questions about them.
#include <cstddef>
#include <map>
#include <utility>

#include "api/check.h"
#include "api/describe.h"
#include "api/status.h"
#include "launch/call.h"
#include "plan/planner.h"

namespace hotgemm {
namespace {

// Kernels write along the weight's rows, so a column-major output is better made as the transposed product.
void transpose_if_better(hotgemm_problem& p) {
  const bool symmetric = p.bias.data == nullptr && p.norm_gain.data == nullptr && !is_gated(p.activation) &&
                         p.quantization.format == HOTGEMM_DENSE;
  if (!symmetric || p.m == 1 || p.n == 1 || p.out.row_stride >= p.out.column_stride) return;
  std::swap(p.m, p.n);
  std::swap(p.x, p.weight);
  std::swap(p.out.row_stride, p.out.column_stride);
  std::swap(p.residual.row_stride, p.residual.column_stride);
}

// The arguments that every function takes, checked.
struct Request {
  Request(const hotgemm_problem* given_problem, const hotgemm_options* given_options)
      : given(read_sized(given_problem, offsetof(hotgemm_problem, residual), "problem")),
        problem(given),
        options(given_options != nullptr ? read_sized(given_options, sizeof(size_t), "options") : hotgemm_options{}) {
    check_description(given, options);
    if (options.batch_invariant == 0) transpose_if_better(problem);
    shape = shape_of(problem, options);
  }

  hotgemm_problem given, problem;
  hotgemm_options options;
  Shape shape;
};

// The planner is pure, so remembering its answers changes nothing but the host's time.
Plan remembered_plan(const Shape& shape, const Device& device) {
  constexpr size_t kMostRemembered = 1 << 14;
  using Key = std::pair<Shape, decltype(device.key())>;
  thread_local std::map<Key, Plan> plans;
  const Key key{shape, device.key()};
  if (const auto found = plans.find(key); found != plans.end()) return found->second;
  if (plans.size() == kMostRemembered) plans.clear();
  return plans.emplace(key, best_plan(shape, device)).first->second;
}

Plan plan_for(const Request& request, const Device& device) {
  const char* text = request.options.plan;
  return text != nullptr ? named_plan(text, request.shape, device) : remembered_plan(request.shape, device);
}

void gemm(const Request& request, void* scratch, size_t scratch_bytes, void* stream) {
  if (request.shape.empty()) return;
  const Device& device = driver::current_device();
  const Plan plan = plan_for(request, device);
  const auto needed = static_cast<size_t>(plan.scratch.bytes);
  if (needed > 0) {
    require(scratch != nullptr && scratch_bytes >= needed, "scratch must have ", needed, " bytes, but has ",
            scratch != nullptr ? scratch_bytes : 0);
    require(reinterpret_cast<uintptr_t>(scratch) % 16 == 0, "scratch must be aligned to 16 bytes");
  }
  check_memory(request.given, scratch, plan.scratch.bytes);
  const bool callers_weight = !plan.scratch.relaid_weight && request.problem.weight.data == request.given.weight.data;
  const bool constant_weight = request.options.constant_weight != 0;
  launch({request.problem, request.shape, plan, device, constant_weight && callers_weight,
          constant_weight && request.options.safe_launch_order == 0, static_cast<uint8_t*>(scratch), stream});
}

template <class Answer>
hotgemm_status answer(const hotgemm_problem* problem, const hotgemm_options* options, const char* card,
                      const char** json, Answer make) {
  return status_of([&] {
    require(json != nullptr, "json is null");
    const Request request(problem, options);
    thread_local std::string text;
    text = make(request, card != nullptr ? card_named(card) : driver::current_device());
    *json = text.c_str();
  });
}

}  // namespace
}  // namespace hotgemm

using namespace hotgemm;  // NOLINT(google-build-using-namespace)

hotgemm_status hotgemm_scratch_bytes(const hotgemm_problem* problem, const hotgemm_options* options, size_t* bytes) {
  return status_of([&] {
    require(bytes != nullptr, "bytes is null");
    const Request request(problem, options);
    *bytes = request.shape.empty() ? 0 : plan_for(request, driver::current_device()).scratch.bytes;
  });
}

hotgemm_status hotgemm_gemm(const hotgemm_problem* problem, const hotgemm_options* options, void* scratch,
                            size_t scratch_bytes, void* stream) {
  return status_of([&] { gemm(Request(problem, options), scratch, scratch_bytes, stream); });
}

hotgemm_status hotgemm_explain(const hotgemm_problem* problem, const hotgemm_options* options, const char* card,
                               const char** json) {
  return answer(problem, options, card, json, [](const Request& request, const Device& device) {
    return request.shape.empty() ? describe_empty(device) : describe(plan_for(request, device), request.shape, device);
  });
}

hotgemm_status hotgemm_list_plans(const hotgemm_problem* problem, const hotgemm_options* options, const char* card,
                                  const char** json) {
  return answer(problem, options, card, json, [](const Request& request, const Device& device) {
    if (request.shape.empty()) return '[' + describe_empty(device) + ']';
    return json_array(ranked_plans(request.shape, device),
                      [&](const Plan& plan) { return describe(plan, request.shape, device); });
  });
}

const char* hotgemm_last_error(void) { return last_error.c_str(); }

const char* hotgemm_build_info(void) {
  static const std::string info = describe_build();
  return info.c_str();
}
