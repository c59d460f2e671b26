// An operator's arguments, read one at a time, so that operators which share a run of them can share its reader.
#pragma once

#include <torch/csrc/stable/library.h>

#include <stdexcept>

namespace hotgemm::binding {

class Stack {
 public:
  Stack(StableIValue* values, uint64_t count) : next_(values), end_(values + count) {}

  // Takes over the argument's memory. An operator that threw before it had read them all would leak the others.
  template <class T>
  T next() {
    if (next_ == end_) throw std::logic_error("hotgemm: an operator reads more arguments than its schema has");
    return torch::stable::detail::to<T>(*next_++);
  }

 private:
  StableIValue* next_;
  StableIValue* end_;
};

// What TORCH_BOX is for a function of its arguments, this is for a function of a Stack.
template <auto kOperator>
void boxed(StableIValue* values, uint64_t arguments, uint64_t /*results*/) {
  Stack stack(values, arguments);
  if constexpr (std::is_void_v<decltype(kOperator(stack))>) {
    kOperator(stack);
  } else {
    values[0] = torch::stable::detail::from(kOperator(stack));
  }
}

}  // namespace hotgemm::binding
