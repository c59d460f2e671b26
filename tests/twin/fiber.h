// A Boost.Context fiber that runs one job after another, and tells AddressSanitizer when the stack changes.
#pragma once

#include <boost/context/fiber.hpp>
#include <cstddef>

namespace hotgemm::twin {

class Fiber {
 public:
  // Fibers are made on demand and kept for good, because mapping a stack costs more than running most threads.
  static Fiber& numbered(size_t number, void (*job)());

  void resume();   // from the scheduler
  void suspend();  // from the fiber

 private:
  Fiber(size_t number, void (*job)());

  boost::context::stack_context stack_;
  boost::context::fiber self_, scheduler_;
};

}  // namespace hotgemm::twin
