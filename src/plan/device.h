// What the planner needs to know about a GPU.
#pragma once

#include <array>
#include <cstdint>
#include <string>
#include <string_view>
#include <tuple>
#include <vector>

namespace hotgemm {

constexpr int kMaxCluster = 8;

// What a kernel may use. It must be in the hardware, and in the code that was compiled for it.
enum Capability : uint8_t { kTma = 1, kClusters = 2, kDependentLaunch = 4, kWgmma = 8, kTcgen05 = 16 };

// Those whose kernels no GPU has run. A device has them only where the user has asked for that.
constexpr unsigned kUnproven = kTcgen05;

// Those of a compute capability such as 90. src/CMakeLists.txt builds code for each that uses them all.
constexpr unsigned capabilities_of(int sm) {
  return (sm >= 90 ? kTma | kClusters | kDependentLaunch : 0) | (sm == 90 ? kWgmma : 0) |
         (sm / 10 == 10 ? kTcgen05 : 0);
}

// What sets a model of card apart, and CUDA does not report. It is known by the card's name.
struct Tuning {
  double tensor_rate = 1;  // of one SM, over an H100's with the same instruction
  // Whether whole layers were measured to gain from small direct blocks on a long gated stream. An H200's lose by them.
  bool favours_direct_streams = false;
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
  unsigned usable = capabilities_of(capability) & ~kUnproven;

  [[nodiscard]] bool has(unsigned capabilities) const { return (usable & capabilities) == capabilities; }

  // All that a plan may depend on.
  [[nodiscard]] auto key() const {
    return std::tuple(capability, usable, sms, shared_bytes, dram_bytes_per_us, clusters, tuning.tensor_rate,
                      tuning.favours_direct_streams);
  }
};

// `device` with no capability and no shared memory that `card` lacks. It keeps its SMs and its DRAM.
Device posing_as(Device device, const Device& card);

// `device`, with its unproven capabilities too if HOTGEMM_UNPROVEN_KERNELS is on.
Device as_the_user_allows(Device device);

// Throws for a card that has no kernels.
void require_supported(const Device& device);

// The cards that can be planned for by name, with no GPU at hand.
const std::vector<Device>& known_cards();

// The known card that a name such as "NVIDIA H100 80GB HBM3" or "rtx4090" stands for, or null.
const Device* find_card(std::string_view name);

// The same, but throws if there is no such card.
const Device& card_named(std::string_view name);

}  // namespace hotgemm
