#include "kernels/sm90/direct.cuh"
#include "launch/instances.h"

namespace hotgemm {

driver::Kernel direct_kernel(int index) {
  return look_up<DirectParams>(index, [](auto entry) {
    using E = decltype(entry);
    if constexpr (E::kFamily == Family::kDirect) {
      return &direct<E::kFormat, E::kRows, E::kTokens, E::kDepth>;
    } else {
      return nullptr;
    }
  });
}

}  // namespace hotgemm
