#include "kernels/sm90/swapped.cuh"
#include "launch/instances/registry.h"

namespace hotgemm {

static const Instances<Family::kSwapped, Part::kGrouped> instances([](auto entry) {
  using E = decltype(entry);
  return &swapped<typename E::Format, E::kTokens>;
});

}  // namespace hotgemm
