#include "plan/device.h"

#include <algorithm>
#include <cctype>
#include <cstdlib>

#include "kernels/sizes.h"
#include "plan/error.h"

namespace hotgemm {
namespace {

using Words = std::vector<std::string>;

// The runs of letters and of digits, in capitals and without the brand.
Words words_of(std::string_view name) {
  Words words;
  unsigned char previous = ' ';
  for (const unsigned char c : name) {
    const bool continues = std::isalnum(previous) != 0 && (std::isdigit(previous) != 0) == (std::isdigit(c) != 0);
    previous = c;
    if (std::isalnum(c) == 0) continue;
    if (!continues) words.emplace_back();
    words.back() += static_cast<char>(std::toupper(c));
    if (words.back() == "NVIDIA" || words.back() == "GEFORCE") {
      words.pop_back();
      previous = ' ';
    }
  }
  return words;
}

// A card's first two words are its model, as in H 100. Any others, such as PCIE, may stand anywhere after them.
bool is_called(const Words& card, const Words& name) {
  const auto has = [&](const std::string& word) { return std::find(name.begin(), name.end(), word) != name.end(); };
  return name.size() >= 2 && name[0] == card[0] && name[1] == card[1] && !has("LAPTOP") &&
         std::all_of(card.begin(), card.end(), has);
}

}  // namespace

const std::vector<Device>& known_cards() {
  using Clusters = decltype(Device::clusters);
  constexpr Clusters kOf132{0, 132, 66, 39, 30, 22, 17, 15, 15};
  // Estimates from the sizes of the GPCs. A card that is at hand is asked instead.
  constexpr Clusters kOf114{0, 114, 57, 36, 28, 21, 15, 14, 14}, kOf78{0, 78, 39, 25, 18, 14, 11, 7, 7};
  constexpr Clusters kOf148{0, 148, 74, 47, 35, 27, 23, 16, 16}, kOf170{0, 170, 85, 52, 41, 30, 22, 22, 8};
  // A variant comes after its model.
  static const std::vector<Device> cards{
      {"H100", 90, 132, kHopperSharedBytes, 3.35e6, kOf132, {1, true}},
      {"H100 PCIe", 90, 114, kHopperSharedBytes, 2.0e6, kOf114},
      {"H100 NVL", 90, 132, kHopperSharedBytes, 3.9e6, kOf132},
      {"H200", 90, 132, kHopperSharedBytes, 4.8e6, kOf132},
      {"H800", 90, 132, kHopperSharedBytes, 3.35e6, kOf132, {1, true}},
      {"H800 PCIe", 90, 114, kHopperSharedBytes, 2.0e6, kOf114},
      {"H800 NVL", 90, 132, kHopperSharedBytes, 3.9e6, kOf132},
      {"H20", 90, 78, kHopperSharedBytes, 4.0e6, kOf78, {0.25}},
      {"H20 3e", 90, 78, kHopperSharedBytes, 4.8e6, kOf78, {0.25}},
      {"GH200", 90, 132, kHopperSharedBytes, 4.0e6, kOf132},
      {"GH200 HBM3e", 90, 132, kHopperSharedBytes, 4.9e6, kOf132},
      {"A100", 80, 108, 163 * 1024, 2.0e6, {0, 108}, {0.7}},
      {"RTX 4090", 89, 128, 99 * 1024, 1.0e6, {0, 128}, {0.33}},
      {"B200", 100, 148, 227 * 1024, 8.0e6, kOf148},
      {"RTX 5090", 120, 170, 99 * 1024, 1.8e6, kOf170, {0.33}},
  };
  return cards;
}

const Device* find_card(std::string_view name) {
  const Words words = words_of(name);
  const std::vector<Device>& cards = known_cards();
  const auto found = std::find_if(cards.rbegin(), cards.rend(),
                                  [&](const Device& card) { return is_called(words_of(card.name), words); });
  return found != cards.rend() ? &*found : nullptr;
}

Device posing_as(Device device, const Device& card) {
  device.name += " posing as " + card.name;
  device.usable &= card.usable;
  device.shared_bytes = std::min(device.shared_bytes, card.shared_bytes);
  if (!device.has(kClusters)) device.clusters = {0, device.sms};
  device.tuning.favours_direct_streams &= card.tuning.favours_direct_streams;
  return device;
}

Device as_the_user_allows(Device device) {
  const char* value = std::getenv("HOTGEMM_UNPROVEN_KERNELS");  // NOLINT(concurrency-mt-unsafe)
  const Words words = words_of(value != nullptr ? value : "");
  const auto is_one_of = [&](const Words& spellings) {
    return words.size() == 1 && std::find(spellings.begin(), spellings.end(), words[0]) != spellings.end();
  };
  if (words.empty() || is_one_of({"0", "FALSE", "NO", "OFF"})) return device;
  require(is_one_of({"1", "TRUE", "YES", "ON"}),
          "HOTGEMM_UNPROVEN_KERNELS must be 1 or 0 (or true, yes, on, false, no, off), but is \"", value, '"');
  device.usable |= capabilities_of(device.capability) & kUnproven;
  return device;
}

void require_supported(const Device& device) {
  if (device.capability >= 80) return;
  throw Error(HOTGEMM_UNSUPPORTED_DEVICE,
              concat("hotgemm needs an Ampere GPU (sm_80) or later, but ", device.name, " is sm_", device.capability));
}

const Device& card_named(std::string_view name) {
  if (const Device* card = find_card(name)) return *card;
  std::string names;
  for (const Device& card : known_cards()) names += (names.empty() ? "" : ", ") + card.name;
  throw Error(HOTGEMM_INVALID_ARGUMENT, concat("card must be one of ", names, ", but is \"", name, '"'));
}

}  // namespace hotgemm
