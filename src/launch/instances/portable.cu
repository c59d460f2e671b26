#include "kernels/sm80/portable.cuh"
#include "kernels/sm80/sum_slices.cuh"
#include "launch/instances/registry.h"

namespace hotgemm {

static const Instances<Family::kPortable> instances([](auto entry) {
  using E = decltype(entry);
  return &portable<typename E::Format, E::kRows, E::kTokens>;
});

driver::Kernel sum_slices_kernel() { return &sum_slices<kSumSlicesThreads>; }

}  // namespace hotgemm
