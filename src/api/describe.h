// Plans and the build, as JSON.
#pragma once

#include <string>

#include "experts/layer.h"

namespace hotgemm {

std::string describe(const Plan& plan, const Shape& shape, const Device& device);
std::string describe(const LayerPlan& layer, const Device& device);
std::string describe_empty(const Device& device);
std::string describe_build();

// "[a, b]" from items that `to_json` turns into JSON.
template <class Items, class ToJson>
std::string json_array(const Items& items, ToJson to_json) {
  std::string text;
  for (const auto& item : items) text += (text.empty() ? "" : ", ") + to_json(item);
  return '[' + text + ']';
}

}  // namespace hotgemm
