// The search for the plans that are worth pricing, and the questions that every family asks during it.
#pragma once

#include <vector>

#include "plan/plan.h"

namespace hotgemm {

// Plans that can run. Under batch invariance, all add up K in the same order, whatever M is.
std::vector<Plan> candidates(const Shape& shape, const Device& device);

struct Search {
  const Shape& shape;
  const Device& device;
  const int sms = usable_sms(shape, device);
  std::vector<Plan> plans{};

  // Keeps the choice if it can run.
  void add(const Choice& choice);
  void add_with_either_trigger(Choice choice);

  [[nodiscard]] int token_tiles(const Choice& choice) const { return ceil_div(shape.m, choice.info().tokens); }
  [[nodiscard]] int row_tiles(const Choice& choice) const { return ceil_div(shape.n, choice.rows); }
  [[nodiscard]] double tiles(const Choice& choice) const {
    return 1.0 * shape.batch * row_tiles(choice) * token_tiles(choice);
  }
  [[nodiscard]] bool is_one_wave(const Choice& choice) const { return tiles(choice) * choice.split <= sms; }

  // Whether the kernel before this one in the catalog covers M with as few tiles.
  [[nodiscard]] bool narrower_kernel_suffices(const Choice& choice) const;

  // The split under batch invariance: enough to spread a small weight over the chip, and none for a large one.
  [[nodiscard]] int invariant_split() const;

  // The choice with no multicast and with each kind that has enough tiles, each with the bands and eviction policies
  // that may be best.
  [[nodiscard]] std::vector<Choice> traversals(Choice choice) const;

  [[nodiscard]] bool suits_large_clusters(const Choice& choice) const;
};

// mma.sync need not round as wgmma does. Integer sums are exact in both.
inline bool keeps_invariance(const KernelInfo& kernel) {
  return kernel.family != Family::kNarrow || kernel.format->x == XType::kInt8;
}

}  // namespace hotgemm
