#include "plan/catalog.h"

#include "families/family.h"

namespace hotgemm {

std::string name_of(const KernelInfo& kernel) {
  std::string name = kernel.grouped ? "grouped_" : "";
  name += std::string(kernel.host().name()) + '_' + kernel.format->name + '_';
  if (kernel.rows != 0) name += std::to_string(kernel.rows) + 'x';
  name += std::to_string(kernel.tokens);
  if (kernel.depth != 0) name += 'x' + std::to_string(kernel.depth);
  return name;
}

}  // namespace hotgemm
