#include "kernels/sm90/narrow.cuh"
#include "launch/instances/registry.h"

namespace hotgemm {

static const Instances<Family::kNarrow, Part::kGrouped> instances([](auto entry) {
  using E = decltype(entry);
  return &narrow<typename E::Format, E::kTokens>;
});

}  // namespace hotgemm
