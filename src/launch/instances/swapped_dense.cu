#include "kernels/sm90/swapped.cuh"
#include "launch/instances.h"

namespace hotgemm {

driver::Kernel swapped_dense_kernel(int index) {
  return look_up<SwappedParams>(index, [](auto entry) {
    using E = decltype(entry);
    if constexpr (E::kFamily == Family::kSwapped && !is_quantized(E::kFormat)) {
      return &swapped<E::kFormat, E::kTokens>;
    } else {
      return nullptr;
    }
  });
}

}  // namespace hotgemm
