#include "kernels/sm90/gemv.cuh"
#include "launch/instances/registry.h"

namespace hotgemm {

static const Instances<Family::kGemv, Part::kAll> instances([](auto entry) {
  using E = decltype(entry);
  return &gemv<typename E::Format, E::kTokens>;
});

}  // namespace hotgemm
