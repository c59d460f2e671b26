#include "plan/catalog.h"

namespace hotgemm {

std::string_view name_of(Family family) {
  constexpr std::array<std::string_view, 5> kNames{"direct", "swapped", "wide", "upright", "portable"};
  return kNames.at(static_cast<size_t>(family));
}

std::string_view name_of(Format format) {
  constexpr std::array<std::string_view, 10> kNames{"f16",      "bf16",    "tf32", "f32", "int4f16",
                                                    "int4bf16", "ternary", "int8", "fp8", "fp8block"};
  return kNames.at(static_cast<size_t>(format));
}

std::string name_of(const KernelInfo& kernel) {
  std::string name = std::string(name_of(kernel.family)) + '_' + std::string(name_of(kernel.format)) + '_';
  if (kernel.rows != 0) name += std::to_string(kernel.rows) + 'x';
  name += std::to_string(kernel.tokens);
  if (kernel.depth != 0) name += 'x' + std::to_string(kernel.depth);
  return name;
}

}  // namespace hotgemm
