#include "fiber.h"

#include <boost/context/protected_fixedsize_stack.hpp>
#include <vector>

#ifdef HOTGEMM_TWIN_SANITIZED
#include <sanitizer/common_interface_defs.h>
#endif

namespace hotgemm::twin {
namespace {

constexpr size_t kStackBytes = size_t{256} << 10;

struct Stack {
  const void* bottom = nullptr;
  size_t bytes = 0;
};
Stack scheduler_stack;

#ifdef HOTGEMM_TWIN_SANITIZED
void leave_for(Stack next, void** saved) { __sanitizer_start_switch_fiber(saved, next.bottom, next.bytes); }
void arrive_from(Stack& last, void* saved) { __sanitizer_finish_switch_fiber(saved, &last.bottom, &last.bytes); }
#else
void leave_for(Stack /*next*/, void** /*saved*/) {}
void arrive_from(Stack& /*last*/, void* /*saved*/) {}
#endif

}  // namespace

Fiber& Fiber::numbered(size_t number, void (*job)()) {
  static auto& fibers = *new std::vector<Fiber*>;
  while (fibers.size() <= number) fibers.push_back(new Fiber(fibers.size(), job));
  return *fibers[number];
}

Fiber::Fiber(size_t number, void (*job)()) {
  boost::context::protected_fixedsize_stack allocator(kStackBytes);
  stack_ = allocator.allocate();
  // Stacks that all began at a page boundary would share a few cache sets.
  const size_t stagger = number % 61 * 256;
  const boost::context::preallocated top(static_cast<char*>(stack_.sp) - stagger, stack_.size - stagger, stack_);
  self_ = {std::allocator_arg, top, allocator, [this, job](boost::context::fiber&& scheduler) -> boost::context::fiber {
             arrive_from(scheduler_stack, nullptr);
             scheduler_ = std::move(scheduler);
             for (;;) {
               job();
               suspend();
             }
           }};
}

void Fiber::resume() {
  void* saved = nullptr;
  Stack own{static_cast<char*>(stack_.sp) - stack_.size, stack_.size};
  leave_for(own, &saved);
  self_ = std::move(self_).resume();
  arrive_from(own, saved);
}

void Fiber::suspend() {
  void* saved = nullptr;
  leave_for(scheduler_stack, &saved);
  scheduler_ = std::move(scheduler_).resume();
  arrive_from(scheduler_stack, saved);
}

}  // namespace hotgemm::twin
