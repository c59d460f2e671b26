// Turns entries of the catalog into template instances.
#pragma once

#include <array>
#include <utility>

#include "launch/kernels.h"
#include "plan/catalog.h"

namespace hotgemm {

// kCatalog[kIndex] as a type.
template <size_t kIndex>
struct Entry {
  static constexpr Family kFamily = kCatalog[kIndex].family;
  static constexpr Format kFormat = kCatalog[kIndex].format;
  static constexpr int kRows = kCatalog[kIndex].rows;
  static constexpr int kTokens = kCatalog[kIndex].tokens;
  static constexpr int kDepth = kCatalog[kIndex].depth;
};

template <class Params, class Instance, size_t... kIndices>
driver::Kernel look_up(int index, Instance instance, std::index_sequence<kIndices...> /*all*/) {
  static const std::array<void (*)(Params), sizeof...(kIndices)> table{instance(Entry<kIndices>{})...};
  return table.at(index);
}

// instance(entry) gives an entry's kernel, or nullptr where another file compiles it.
template <class Params, class Instance>
driver::Kernel look_up(int index, Instance instance) {
  return look_up<Params>(index, instance, std::make_index_sequence<kCatalog.size()>{});
}

}  // namespace hotgemm
