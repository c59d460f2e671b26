#include "plan/device.h"

#include <cctype>

#include "kernels/sizes.h"
#include "plan/error.h"

namespace hotgemm {
namespace {

std::string simplified(std::string_view name) {
  std::string letters;
  for (const unsigned char c : name) {
    if (std::isalnum(c) != 0) letters += static_cast<char>(std::toupper(c));
  }
  for (const std::string_view brand : {"NVIDIA", "GEFORCE"}) {
    if (letters.rfind(brand, 0) == 0) letters.erase(0, brand.size());
  }
  return letters;
}

}  // namespace

const std::vector<Device>& known_cards() {
  constexpr std::array<int, kMaxCluster + 1> kHopperClusters{0, 132, 66, 39, 30, 22, 17, 15, 15};
  static const std::vector<Device> cards{
      {"H100", 90, 132, kHopperSharedBytes, 3.35e6, kHopperClusters},
      {"H200", 90, 132, kHopperSharedBytes, 4.8e6, kHopperClusters},
      {"A100", 80, 108, 163 * 1024, 2.0e6, {0, 108}},
      {"RTX 4090", 89, 128, 99 * 1024, 1.0e6, {0, 128}},
      {"B200", 100, 148, 227 * 1024, 8.0e6, {0, 148}},
      {"RTX 5090", 120, 170, 99 * 1024, 1.8e6, {0, 170}},
  };
  return cards;
}

const Device& card_named(std::string_view name) {
  std::string names;
  for (const Device& card : known_cards()) {
    if (simplified(name).rfind(simplified(card.name), 0) == 0) return card;
    names += (names.empty() ? "" : ", ") + card.name;
  }
  throw Error(HOTGEMM_INVALID_ARGUMENT, concat("card must be one of ", names, ", but is \"", name, '"'));
}

}  // namespace hotgemm
