#include "kernels/sm80/portable.cuh"
#include "launch/instances/registry.h"

namespace hotgemm {

static const Instances<Family::kPortable, Part::kGrouped> instances([](auto entry) {
  using E = decltype(entry);
  return &portable<typename E::Format, E::kRows, E::kTokens>;
});

}  // namespace hotgemm
