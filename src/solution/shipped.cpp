#include "solution/shipped.h"

#include <array>
#include <map>

#include "launch/kernels.h"
#include "plan/catalog.h"
#include "plan/error.h"

namespace hotgemm {
namespace {

std::map<std::string, driver::Kernel>& kernels() {
  static std::map<std::string, driver::Kernel> by_name;
  return by_name;
}

const driver::Kernel& kernel_named(const std::string& name) {
  require(is_shipped(name), "this solution was exported without the kernel ", name);
  return kernels().at(name);
}

}  // namespace

Shipped::Shipped(const char* name, const driver::Kernel& kernel) noexcept { kernels().emplace(name, kernel); }

bool is_shipped(const std::string& name) { return kernels().count(name) != 0; }

// Spelling out a name allocates, so a thread does it only once for each kernel.
driver::Kernel product_kernel(int index) {
  thread_local std::array<const driver::Kernel*, kCatalog.size()> by_index{};
  const driver::Kernel*& kernel = by_index.at(index);
  if (kernel == nullptr) kernel = &kernel_named(name_of(kCatalog.at(index)));
  return *kernel;
}

driver::Kernel relayout_kernel(const Format& /*format*/) { return kernel_named("relayout"); }
driver::Kernel sum_slices_kernel() { return kernel_named("sum_slices"); }
driver::Kernel copy_quantized_kernel() { return kernel_named("copy_quantized"); }
driver::Kernel prepare_kernel(XQuantization /*to*/, int /*dtype*/) { return kernel_named("prepare"); }

}  // namespace hotgemm
