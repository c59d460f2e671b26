#include "launch/instances/registry.h"

#include <optional>

#include "plan/error.h"

namespace hotgemm {
namespace {

auto& kernels() {
  static std::array<std::optional<driver::Kernel>, kCatalog.size()> by_index;
  return by_index;
}

}  // namespace

void register_kernel(size_t index, const driver::Kernel& kernel) noexcept { kernels()[index] = kernel; }

driver::Kernel product_kernel(int index) {
  if (const auto& kernel = kernels().at(index)) return *kernel;
  throw Error(HOTGEMM_RUNTIME_ERROR, "no file in instances/ compiles " + name_of(kCatalog.at(index)));
}

}  // namespace hotgemm
