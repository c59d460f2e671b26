#include "plan/candidates.h"

#include <algorithm>
#include <utility>

#include "kernels/sizes.h"

namespace hotgemm {
namespace {

class Search {
 public:
  Search(const Shape& shape, const Device& device) : shape_(shape), device_(device), sms_(usable_sms(shape, device)) {}

  std::vector<Plan> run() && {
    const bool hopper = suits_hopper_kernels(shape_, device_);
    for (int index = 0; index < static_cast<int>(kCatalog.size()); ++index) {
      const Choice choice{index, kCatalog[index].rows};
      if (choice.info().format != shape_.format) continue;
      if (choice.info().family == Family::kPortable) {
        if (!hopper || !shape_.batch_invariant) add_portable(choice);
      } else if (hopper && !narrower_kernel_suffices(index)) {
        if (choice.info().family == Family::kDirect) add_direct(choice);
        if (choice.info().family == Family::kSwapped) add_swapped(choice);
        if (choice.info().family == Family::kWide) add_wide(choice);
      }
    }
    return std::move(plans_);
  }

 private:
  void add(const Choice& choice) {
    if (Plan plan = complete(choice, shape_, device_); plan.flaw == nullptr) plans_.push_back(plan);
  }

  // Widths that read an MN-major x in place are always kept.
  [[nodiscard]] bool narrower_kernel_suffices(int index) const {
    const KernelInfo& kernel = kCatalog[index];
    if (index == 0 || (shape_.x_layout == Layout::kMnMajor && kernel.tokens % 64 == 0)) return false;
    const KernelInfo& before = kCatalog[index - 1];
    return kernel.family != Family::kDirect && before.family == kernel.family && before.format == kernel.format &&
           before.rows == kernel.rows && ceil_div(shape_.m, before.tokens) == ceil_div(shape_.m, kernel.tokens);
  }

  [[nodiscard]] int token_tiles(const Choice& choice) const { return ceil_div(shape_.m, choice.info().tokens); }
  [[nodiscard]] int row_tiles(const Choice& choice) const { return ceil_div(shape_.n, choice.rows); }
  [[nodiscard]] double tiles(const Choice& choice) const {
    return 1.0 * shape_.batch * row_tiles(choice) * token_tiles(choice);
  }

  // The split under batch invariance: enough to spread a small weight over the chip, and none for a large one.
  [[nodiscard]] int invariant_split() const {
    if (sms_ < device_.sms) return 1;
    int split = 8;
    while (split > 1 && (split * ceil_div(shape_.n, kGroupRows) > 48 || split * 4 > shape_.steps() ||
                         device_.clusters.at(split) == 0)) {
      split /= 2;
    }
    return split;
  }

  // Calls f with no multicast, and with each kind that has enough tiles to share among.
  template <class F>
  void for_each_sharing(Choice choice, F f) const {
    for (const auto& [x, weight] : {std::pair{1, 1}, {2, 1}, {1, 2}}) {
      const auto fits = [](int tiles, int share) { return tiles % share == 0 || tiles > 8; };
      if (!fits(row_tiles(choice), x) || !fits(token_tiles(choice), weight)) continue;
      choice.share_x = x;
      choice.share_weight = weight;
      choice.band = std::clamp(2048 / (choice.info().tokens * weight), 1, 64);
      choice.read_once = token_tiles(choice) <= 4 ? 1 : 0;
      f(choice);
    }
  }

  void add_direct(Choice choice) {
    if (shape_.batch_invariant || choice.info().tokens != round_up(shape_.m, 8)) return;
    for (const int split : {1, 2, 4, 8}) {
      for (const int ways : {4, 8, 16}) {
        const bool idle_warps = split * ways > std::max(shape_.steps(), 4);
        if (idle_warps || (split > 1 && tiles(choice) * split > 2 * sms_)) continue;
        choice.split = split;
        choice.ways = ways;
        add(choice);
      }
    }
  }

  void add_swapped(Choice choice) {
    for (choice.rows = kGroupRows; choice.rows <= std::min(256, round_up(shape_.n, kGroupRows));
         choice.rows += kGroupRows) {
      for (const int split : {1, 2, 3, 4, 6, 8}) {
        choice.split = split;
        if (!is_sensible_swapped(choice)) continue;
        for_each_sharing(choice, [&](Choice shared) {
          if (shared.share() > 1 && (shared.cluster() > 4 || shared.info().tokens < 32)) return;
          const bool may_take_turns = is_quantized(shape_.format) && !shape_.batch_invariant;
          for (shared.ways = 1; shared.ways <= (may_take_turns ? 4 : 1); shared.ways *= 2) add_rings(shared);
        });
      }
    }
  }

  [[nodiscard]] bool is_sensible_swapped(const Choice& choice) const {
    const double blocks = tiles(choice) * choice.split;
    const bool one_pass = token_tiles(choice) == 1 && choice.split == 1;
    if (shape_.batch_invariant) {
      return choice.split == invariant_split() && (one_pass || blocks <= 4 * sms_ || choice.info().tokens >= 64);
    }
    return one_pass ||
           (blocks <= (token_tiles(choice) == 1 ? 4 : 2) * sms_ && 2 * choice.split <= std::max(shape_.steps(), 2));
  }

  // A ring that takes a half or a third of an SM leaves room for other blocks, or for the next kernel's.
  void add_rings(Choice choice) {
    const int step_bytes = ring_step_bytes(shape_, choice.rows, choice.info().tokens);
    const int steps = ceil_div(shape_.steps(), choice.split);
    const int own_inbox = inbox_bytes(choice) <= kSmallInboxBytes ? inbox_bytes(choice) : 0;
    int previous_stages = 0;
    choice.depth = std::max(choice.ways, step_bytes <= 6 * 1024 ? 4 : (step_bytes <= 12 * 1024 ? 2 : 1));
    choice.prefetch = 8;
    for (const int budget : {74 * 1024, 112 * 1024, device_.shared_bytes}) {
      const int needed = std::clamp(ceil_div(steps, choice.depth), 2, kMaxStages);
      choice.stages = std::min((budget - kHeaderBytes - own_inbox) / (choice.depth * step_bytes), needed);
      if (choice.stages == previous_stages || (choice.stages < std::min(3, needed) && budget < device_.shared_bytes)) {
        continue;
      }
      add(choice);
      previous_stages = choice.stages;
    }
  }

  void add_wide(Choice choice) {
    if (shape_.batch_invariant && invariant_split() > 1) return;
    const int room = device_.shared_bytes - kHeaderBytes - kWideGroups * kStagingBytes;
    choice.stages = room / ring_step_bytes(shape_, choice.rows, choice.info().tokens);
    for_each_sharing(choice, [&](const Choice& shared) { add(shared); });
  }

  void add_portable(Choice choice) {
    if (choice.rows < kGroupRows && shape_.batch_invariant) return;
    choice.band = 8;
    add(choice);
    const bool regular = shape_.weight_layout == Layout::kKMajor && shape_.x_layout == Layout::kKMajor;
    if (regular || !(is_16_bit(shape_.format) || shape_.format == Format::kTf32)) return;
    choice.gather = 1;
    add(choice);
  }

  const Shape& shape_;
  const Device& device_;
  const int sms_;
  std::vector<Plan> plans_;
};

}  // namespace

std::vector<Plan> candidates(const Shape& shape, const Device& device) { return Search(shape, device).run(); }

}  // namespace hotgemm
