#include "kernels/sm100/tcgen05.cuh"
#include "launch/instances/registry.h"

namespace hotgemm {

// One instance serves every width.
static const Instances<Family::kTcgen05> instances([](auto entry) {
  return &tcgen05<typename decltype(entry)::Format>;
});

}  // namespace hotgemm
