// What the planner needs to know about a GPU.
#pragma once

#include <array>
#include <string>
#include <string_view>
#include <vector>

namespace hotgemm {

constexpr int kMaxCluster = 8;

// What sets a model of card apart, and CUDA does not report. It is known by the card's name.
struct Tuning {
  double tensor_rate = 1;  // of one SM in one clock, over an H100's
};

struct Device {
  std::string name;
  int capability = 0;  // 90 for sm_90
  int sms = 0;
  int shared_bytes = 0;  // the most that one block may have
  double dram_bytes_per_us = 0;
  // How many clusters of each size run at once, at one block an SM. A cluster stays inside one GPC, which strands SMs.
  std::array<int, kMaxCluster + 1> clusters{};
  Tuning tuning{};

  [[nodiscard]] bool is_hopper() const { return capability == 90; }
};

// The cards that can be planned for by name, with no GPU at hand.
const std::vector<Device>& known_cards();

// The known card that a name such as "NVIDIA H100 80GB HBM3" or "rtx4090" stands for, or null.
const Device* find_card(std::string_view name);

// The same, but throws if there is no such card.
const Device& card_named(std::string_view name);

}  // namespace hotgemm
