#include "kernels/sm90/wide.cuh"
#include "launch/instances/registry.h"

namespace hotgemm {

static const Instances<Family::kWide, Part::kGrouped> instances([](auto entry) {
  using E = decltype(entry);
  return &wide<typename E::Format, E::kRows, E::kTokens>;
});

}  // namespace hotgemm
