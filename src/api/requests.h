// The four functions that the C API has for each kind of problem.
//
// A Request is made from the problem and the options, which it checks, and has
//   empty()                    whether the output is, in which case nothing else is called
//   plan(device)               the plan that the options name, or the planner's
//   plans(device)              all that the planner considers
//   scratch_bytes(plan)
//   describe(plan, device)     as JSON
//   run(plan, device, scratch, scratch_bytes, stream)
#pragma once

#include "api/describe.h"
#include "api/status.h"
#include "launch/driver.h"
#include "plan/planner.h"

namespace hotgemm {

// No text leaves the choice to the planner.
inline Plan plan_for(const char* text, const Shape& shape, const Device& device) {
  return text != nullptr ? named_plan(text, shape, device) : remembered_plan(shape, device);
}

inline thread_local std::string latest_answer;

template <class Request>
struct Functions {
  using Problem = typename Request::Problem;

  static hotgemm_status scratch_bytes(const Problem* problem, const hotgemm_options* options, size_t* bytes) {
    return status_of([&] {
      require(bytes != nullptr, "bytes is null");
      const Request request(problem, options);
      *bytes = request.empty() ? 0 : request.scratch_bytes(request.plan(driver::current_device()));
    });
  }

  static hotgemm_status run(const Problem* problem, const hotgemm_options* options, void* scratch, size_t scratch_bytes,
                            void* stream) {
    return status_of([&] {
      const Request request(problem, options);
      if (request.empty()) return;
      const Device& device = driver::current_device();
      request.run(request.plan(device), device, static_cast<uint8_t*>(scratch), scratch_bytes, stream);
    });
  }

  static hotgemm_status explain(const Problem* problem, const hotgemm_options* options, const char* card,
                                const char** json) {
    return answer(problem, options, card, json, [](const Request& request, const Device& device) {
      return request.empty() ? describe_empty(device) : request.describe(request.plan(device), device);
    });
  }

  static hotgemm_status list_plans(const Problem* problem, const hotgemm_options* options, const char* card,
                                   const char** json) {
    return answer(problem, options, card, json, [](const Request& request, const Device& device) {
      if (request.empty()) return '[' + describe_empty(device) + ']';
      return json_array(request.plans(device), [&](const auto& plan) { return request.describe(plan, device); });
    });
  }

 private:
  template <class Answer>
  static hotgemm_status answer(const Problem* problem, const hotgemm_options* options, const char* card,
                               const char** json, Answer make) {
    return status_of([&] {
      require(json != nullptr, "json is null");
      const Request request(problem, options);
      latest_answer = make(request, card != nullptr ? as_the_user_allows(card_named(card)) : driver::current_device());
      *json = latest_answer.c_str();
    });
  }
};

}  // namespace hotgemm
