// What the planner needs to know about a GPU.
#pragma once

#include <array>
#include <string>
#include <string_view>
#include <vector>

namespace hotgemm {

constexpr int kMaxCluster = 8;

struct Device {
  std::string name;
  int capability = 0;  // 90 for sm_90
  int sms = 0;
  int shared_bytes = 0;  // the most that one block may have
  double dram_bytes_per_us = 0;
  // How many clusters of each size run at once, at one block an SM. A cluster stays inside one GPC, which strands SMs.
  std::array<int, kMaxCluster + 1> clusters{};

  [[nodiscard]] bool is_hopper() const { return capability == 90; }
};

// The cards that can be planned for by name, with no GPU at hand.
const std::vector<Device>& known_cards();

// Ignores case, spaces, the brand and what follows the model, as in "NVIDIA H100 80GB HBM3". Throws if there is no such
// card.
const Device& card_named(std::string_view name);

}  // namespace hotgemm
