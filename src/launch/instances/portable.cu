#include "kernels/sm80/portable.cuh"
#include "launch/instances.h"

namespace hotgemm {

driver::Kernel portable_kernel(int index) {
  return look_up<PortableParams>(index, [](auto entry) {
    using E = decltype(entry);
    if constexpr (E::kFamily == Family::kPortable) {
      return &portable<E::kFormat, E::kRows, E::kTokens>;
    } else {
      return nullptr;
    }
  });
}

}  // namespace hotgemm
