#include "kernels/sm90/upright.cuh"
#include "launch/instances/registry.h"

namespace hotgemm {

static const Instances<Family::kUpright, Part::kAll> instances([](auto entry) {
  using E = decltype(entry);
  return &upright<typename E::Format, E::kRows, E::kTokens>;
});

}  // namespace hotgemm
