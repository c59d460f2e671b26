#include "kernels/sm80/direct.cuh"
#include "launch/instances/registry.h"

namespace hotgemm {

static const Instances<Family::kDirect> instances([](auto entry) {
  using E = decltype(entry);
  return &direct<typename E::Format, E::kRows, E::kTokens, E::kDepth>;
});

}  // namespace hotgemm
