#include "kernels/sm90/upright.cuh"
#include "kernels/sm90/wide.cuh"
#include "launch/instances.h"

namespace hotgemm {

driver::Kernel wide_quantized_kernel(int index) {
  return look_up<PersistentParams>(index, [](auto entry) {
    using E = decltype(entry);
    if constexpr (E::kFamily == Family::kWide && is_quantized(E::kFormat)) {
      return &wide<E::kFormat, E::kRows, E::kTokens>;
    } else if constexpr (E::kFamily == Family::kUpright && is_quantized(E::kFormat)) {
      return &upright<E::kFormat, E::kRows, E::kTokens>;
    } else {
      return nullptr;
    }
  });
}

}  // namespace hotgemm
