// A product has three operators: one allocates its result, one writes `out`, and one gives the plan.
//
// A Call reads the arguments that they share from the Stack, and has
//   static schema()        those arguments
//   check(out)             refuses what is wrong, with `out` if that is not null, and describes the result
//   run(out)
//   explain(out, card)
#pragma once

#include <string>
#include <vector>

#include "stack.h"
#include "tensors.h"

namespace hotgemm::binding {

using Library = torch::stable::detail::StableLibrary;

struct Result {
  std::vector<int64_t> shape;
  Dtype dtype;
  Device device;
};

struct Forms {
  using Boxed = void (*)(StableIValue*, uint64_t, uint64_t);

  void define(Library& library) const {
    library.def((name + "(" + arguments + ") -> Tensor").c_str());
    library.def((name + "_out(Tensor(a!) out, " + arguments + ") -> ()").c_str());
    library.def(("explain_" + name + "(str card, Tensor? out, " + arguments + ") -> str").c_str());
  }

  void implement(Library& backend) const {
    backend.impl(name.c_str(), returning);
    backend.impl((name + "_out").c_str(), writing);
  }

  void implement_explain(Library& any_backend) const { any_backend.impl(("explain_" + name).c_str(), explaining); }

  std::string name, arguments;
  Boxed returning, writing, explaining;
};

template <class Call>
Tensor allocate_and_run(Stack& stack) {
  const Call call{stack};
  const Result result = call.check(nullptr);
  Tensor out = allocate(result.shape, result.dtype, result.device);
  call.run(out);
  return out;
}

template <class Call>
void run_into_out(Stack& stack) {
  const auto out = stack.next<Tensor>();
  const Call call{stack};
  call.check(&out);
  call.run(out);
}

template <class Call>
std::string explain_call(Stack& stack) {
  const auto card = stack.next<std::string>();
  const auto out = stack.next<OptionalTensor>();
  const Call call{stack};
  const Result result = call.check(out ? &*out : nullptr);
  const Device meta(torch::headeronly::DeviceType::Meta);
  return call.explain(out ? *out : allocate(result.shape, result.dtype, meta), card);
}

template <class Call>
Forms forms_of(const char* name) {
  return {name, Call::schema(), boxed<allocate_and_run<Call>>, boxed<run_into_out<Call>>, boxed<explain_call<Call>>};
}

}  // namespace hotgemm::binding
