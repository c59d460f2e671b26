// Turns entries of the catalog into template instances. They are spread over several files, which compile in parallel.
#pragma once

#include <utility>

#include "launch/kernels.h"
#include "plan/catalog.h"

namespace hotgemm {

// kCatalog[kIndex] as a type.
template <size_t kIndex>
struct Entry {
  using Plain = std::tuple_element_t<kCatalog[kIndex].format - kFormats.data(), Formats>;
  using Format = std::conditional_t<kCatalog[kIndex].grouped, Stacked<Plain>, Plain>;
  static constexpr int kRows = kCatalog[kIndex].rows;
  static constexpr int kTokens = kCatalog[kIndex].tokens;
  static constexpr int kDepth = kCatalog[kIndex].depth;
};

void register_kernel(size_t index, const driver::Kernel& kernel) noexcept;

// Which of a family's kernels a file compiles.
enum Part : uint8_t {
  kDense = 1,
  kQuantized = 2,
  kGrouped = 4,
  kUngrouped = kDense | kQuantized,
  kAll = kUngrouped | kGrouped
};

constexpr Part part_of(const KernelInfo& kernel) {
  if (kernel.grouped) return kGrouped;
  return kernel.format->is_quantized() ? kQuantized : kDense;
}

// A static one of these registers instance(entry) for each entry in its part of its family.
template <Family kFamily, Part kPart = kUngrouped>
class Instances {
 public:
  template <class Instance>
  explicit Instances(Instance instance) noexcept {
    add(instance, std::make_index_sequence<kCatalog.size()>{});
  }

 private:
  template <class Instance, size_t... kIndices>
  static void add(Instance instance, std::index_sequence<kIndices...> /*all*/) {
    static_cast<void>(std::array{add_if_ours<kIndices>(instance)...});
  }

  template <size_t kIndex, class Instance>
  static bool add_if_ours(Instance instance) {
    constexpr KernelInfo kKernel = kCatalog[kIndex];
    constexpr bool kOurs = kKernel.family == kFamily && (part_of(kKernel) & kPart) != 0;
    if constexpr (kOurs) register_kernel(kIndex, instance(Entry<kIndex>{}));
    return kOurs;
  }
};

}  // namespace hotgemm
