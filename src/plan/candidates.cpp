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
    if (const Plan plan = complete(choice, shape_, device_); plan.flaw == nullptr) plans_.push_back(plan);
  }

  // mma.sync need not round as wgmma does.
  [[nodiscard]] bool keeps_invariance(const KernelInfo& kernel) const {
    return !shape_.batch_invariant || !is_int4(kernel.format) || !is_narrow(kernel.format, kernel.tokens);
  }

  // Widths that read an MN-major x in place are always kept.
  [[nodiscard]] bool narrower_kernel_suffices(int index) const {
    const KernelInfo& kernel = kCatalog[index];
    if (index == 0 || (shape_.x_layout == Layout::kMnMajor && kernel.tokens % 64 == 0)) return false;
    const KernelInfo& before = kCatalog[index - 1];
    if (!keeps_invariance(before)) return false;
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
      // An operand that few tiles read should leave L2 first. Whether x is still there from its maker, nobody can know.
      choice.read_once = token_tiles(choice) <= 4 ? 1 : 0;
      f(choice);
      if (choice.read_once == 1 && token_tiles(choice) > weight && shape_.m > 128) {  // a second reader may lag
        choice.read_once = 0;
        f(choice);
      }
      if (row_tiles(choice) > 2 || shape_.m < 2048) continue;
      choice.read_once = 3;
      f(choice);
    }
  }

  void add_direct(Choice choice) {
    if (shape_.batch_invariant || choice.info().tokens != round_up(shape_.m, 8)) return;
    // Direct needs a large L1, so it cannot overlap with other families.
    // In a fused layer that costs more than it gains.
    if ((shape_.prepared || shape_.output == Output::kAdded || shape_.gated) && 1.0 * shape_.n * shape_.k > 4e6) return;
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
    if (!keeps_invariance(choice.info())) return;
    for (const int split : {1, 2, 3, 4, 6, 8}) {
      choice.split = split;
      for (const int rows : {64, 128, 192, 256, evenly_dealt_rows(choice)}) {
        if (rows == 0 || rows > round_up(shape_.n, kGroupRows)) continue;
        choice.rows = rows;
        if (!is_sensible_swapped(choice)) continue;
        for_each_sharing(choice, [&](Choice shared) {
          if (shared.share() > 1 && (shared.cluster() > 4 || shared.info().tokens < 32)) return;
          const bool may_take_turns = is_quantized(shape_.format) && !shape_.batch_invariant;
          for (shared.ways = 1; shared.ways <= (may_take_turns ? 4 : 1); shared.ways *= 2) add_rings(shared);
        });
      }
    }
  }

  // The rows of a tile that give each SM one block, or 0 if those are whole groups or no tile can have them.
  [[nodiscard]] int evenly_dealt_rows(const Choice& choice) const {
    const int clusters = std::min(device_.clusters.at(choice.split), sms_ / choice.split);
    const int row_tiles = clusters / token_tiles(choice) / shape_.batch;
    if (row_tiles == 0 || shape_.n / row_tiles > 256) return 0;
    const int rows = round_up(ceil_div(shape_.n, row_tiles), row_granule(shape_));
    return rows < 16 || rows > 256 || rows % kGroupRows == 0 ? 0 : rows;
  }

  [[nodiscard]] bool is_sensible_swapped(const Choice& choice) const {
    const double blocks = tiles(choice) * choice.split;
    const bool one_pass = token_tiles(choice) == 1 && choice.split == 1;
    if (shape_.batch_invariant) {
      return choice.split == invariant_split() && (one_pass || blocks <= 4 * sms_ || choice.info().tokens >= 64);
    }
    return one_pass || (blocks <= (token_tiles(choice) == 1 ? 4 : 2) * sms_ &&
                        2 * choice.split <= std::max(choice.steps(shape_.k), 2));
  }

  // A ring that takes a half or a third of an SM leaves room for other blocks, or for the next kernel's.
  void add_rings(Choice choice) {
    const int step_bytes = step_layout(choice, shape_).bytes;
    const int needed =
        std::clamp(round_up(ceil_div(choice.steps(shape_.k), choice.split), choice.ways), 2 * choice.ways, kMaxStages);
    choice.own_inbox = inbox_bytes(choice) <= 16 * 1024 ? 1 : 0;
    int previous_stages = 0;
    const int whole = device_.shared_bytes - (shape_.prepared ? 2048 : 0);  // with room for the next product's x
    for (const int budget : {55 * 1024, 74 * 1024, 112 * 1024, whole}) {
      const bool alone = budget == whole;
      const int room = budget - kHeaderBytes - choice.own_inbox * inbox_bytes(choice);
      choice.stages = std::min(room / step_bytes / choice.ways * choice.ways, needed);
      if (choice.stages == previous_stages || (choice.stages < std::min(budget < 74 * 1024 ? 5 : 3, needed) && !alone))
        continue;
      choice.crew = alone ? crew_for(choice) : choice.ways;
      add(choice);
      previous_stages = choice.stages;
    }
  }

  // Enough warpgroups to finish a block's share of the tile in one batch each, as far as registers allow.
  [[nodiscard]] int crew_for(const Choice& choice) const {
    const int most = swapped_max_groups(shape_.format, choice.info().tokens) / choice.row_groups();
    int crew = choice.ways;
    while (2 * crew <= most && 32 * crew * choice.split < choice.info().tokens) crew *= 2;
    return crew;
  }

  void add_wide(Choice choice) {
    if (shape_.batch_invariant && invariant_split() > 1) return;
    const int room = device_.shared_bytes - kHeaderBytes - kWideGroups * staging_bytes(shape_.format);
    choice.stages = room / step_layout(choice, shape_).bytes;
    for_each_sharing(choice, [&](const Choice& shared) { add(shared); });
  }

  void add_portable(Choice choice) {
    if (choice.rows < kGroupRows && shape_.batch_invariant) return;
    choice.band = 8;
    add(choice);
    const bool regular = shape_.weight_layout == Layout::kKMajor && shape_.x_layout == Layout::kKMajor;
    if (regular || is_quantized(shape_.format) || shape_.format == Format::kF32) return;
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
