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
    if (hopper && is_a_long_gated_stream()) add_small_direct_blocks();
    if (!plans_.empty()) return std::move(plans_);
    for (int index = 0; index < static_cast<int>(kCatalog.size()); ++index) {
      const Choice choice{index, kCatalog[index].rows};
      if (choice.info().format != shape_.format) continue;
      if (choice.info().family == Family::kPortable) {
        if (!hopper || !shape_.batch_invariant) add_portable(choice);
      } else if (hopper && !narrower_kernel_suffices(index)) {
        if (choice.info().family == Family::kDirect) add_direct(choice);
        if (choice.info().family == Family::kSwapped) add_swapped(choice);
        if (choice.info().family == Family::kWide) add_wide(choice);
        if (choice.info().family == Family::kUpright) add_upright(choice);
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
  [[nodiscard]] bool is_one_wave(const Choice& choice) const { return tiles(choice) * choice.split <= sms_; }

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
    constexpr std::array<std::pair<int, int>, 8> kSharings{
        {{1, 1}, {2, 1}, {1, 2}, {2, 2}, {4, 1}, {1, 4}, {8, 1}, {4, 2}}};
    for (const auto& [x, weight] : kSharings) {
      const auto fits = [](int tiles, int share) { return tiles % share == 0 || tiles > 3 * share; };
      if (!fits(row_tiles(choice), x) || !fits(token_tiles(choice), weight)) continue;
      choice.share_x = x;
      choice.share_weight = weight;
      if (choice.share() <= 2 || suits_large_clusters(choice)) for_each_order(choice, f);
    }
  }

  // Large clusters strand SMs, which only costs nothing where the blocks would not have covered them anyway.
  [[nodiscard]] bool suits_large_clusters(const Choice& choice) const {
    if (choice.cluster() > kMaxCluster) return false;
    const double units = 1.0 * shape_.batch * ceil_div(row_tiles(choice), choice.share_x) *
                         ceil_div(token_tiles(choice), choice.share_weight);
    return shape_.m > 32 && units <= device_.clusters.at(choice.cluster()) && 2 * units * choice.cluster() > sms_;
  }

  // Calls f with each way of going through L2 that may be the best.
  template <class F>
  void for_each_order(Choice choice, F f) const {
    const bool one_wave = is_one_wave(choice);
    const bool merges_reads = one_wave && choice.cluster() == 1 && token_tiles(choice) > 2 && row_tiles(choice) > 2;
    choice.band = std::clamp(2048 / (choice.info().tokens * choice.share_weight), 1, 64);
    // A GPC's sixteen SMs read least where they cover a square of tiles.
    if (merges_reads && token_tiles(choice) > 5) choice.band = 4;
    // An operand that few tiles read should leave L2 first. Whether x is still there from its maker, nobody can know.
    choice.read_once = one_wave || token_tiles(choice) <= 4 ? 1 : 0;
    for (choice.in_order = 0; choice.in_order <= (merges_reads ? 1 : 0); ++choice.in_order) f(choice);
    choice.in_order = 0;
    if (choice.read_once == 1 && !one_wave && token_tiles(choice) > choice.share_weight && shape_.m > 128) {
      choice.read_once = 0;  // a second reader may lag
      f(choice);
    }
    // Of three readers, one may lag and have to fetch x again.
    if (row_tiles(choice) > std::min(2 * choice.share_x, 4) || shape_.m < 512) return;
    choice.read_once = 3;
    f(choice);
  }

  // A rule, since the fit sees chains of one product and this shows only in a whole layer: such a weight takes several
  // waves of swapped tiles, and thousands of small blocks share it out more evenly. With an H200's faster DRAM they
  // gain nothing.
  [[nodiscard]] bool is_a_long_gated_stream() const {
    return shape_.gated && shape_.m <= 8 && shape_.k >= 2048 && 1.0 * shape_.n * shape_.k >= 1e8 &&
           shape_.weight_layout == Layout::kKMajor && !shape_.batch_invariant && device_.dram_bytes_per_us < 3.6e6;
  }

  void add_small_direct_blocks() {
    const auto* kernel = std::find_if(kCatalog.begin(), kCatalog.end(), [&](const KernelInfo& info) {
      return info.family == Family::kDirect && info.format == shape_.format && info.rows == 32 && info.depth == 2;
    });
    if (kernel == kCatalog.end()) return;
    Choice choice{static_cast<int>(kernel - kCatalog.begin()), kernel->rows};
    choice.split = 2;
    choice.k_partitions = 8;
    add(choice);
  }

  void add_direct(Choice choice) {
    if (shape_.batch_invariant || choice.info().tokens != round_up(shape_.m, 8)) return;
    // Direct needs a large L1, so it cannot overlap with other families.
    // In a fused layer that costs more than it gains, on all but the longest streams.
    if ((shape_.prepared || shape_.output == Output::kAdded || shape_.gated) && 1.0 * shape_.n * shape_.k > 4e6) return;
    for (const int split : {1, 2, 4, 8}) {
      for (const int k_partitions : {4, 8, 16}) {
        const bool idle_warps = split * k_partitions > std::max(shape_.steps(), 4);
        if (idle_warps || (split > 1 && tiles(choice) * split > 2 * sms_)) continue;
        choice.split = split;
        choice.k_partitions = k_partitions;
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
        for_each_sharing(choice, [&](const Choice& shared) { add_k_partitions(shared); });
      }
    }
  }

  void add_k_partitions(Choice choice) {
    if (choice.share() > 1 && choice.info().tokens < 32) return;
    if (choice.share() > 1 && choice.cluster() > 4 && !suits_large_clusters(choice)) return;
    const bool may_take_turns = is_quantized(shape_.format) && !shape_.batch_invariant;
    // The order of a norm's sum would follow from the plan, and so from M.
    const bool offers_fused_prologue = may_fuse_prologue(choice, shape_) && !shape_.batch_invariant;
    for (choice.k_partitions = 1; choice.k_partitions <= (may_take_turns ? 4 : 1); choice.k_partitions *= 2) {
      for (choice.fused_prologue = 0; choice.fused_prologue <= (offers_fused_prologue ? 1 : 0); ++choice.fused_prologue)
        add_rings(choice);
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
    if (shape_.batch_invariant) {
      const bool as_wide_as_needed = token_tiles(choice) == 1 || choice.info().tokens >= 64;
      return choice.split == invariant_split() && (as_wide_as_needed || blocks <= 4 * sms_);
    }
    const bool one_pass = token_tiles(choice) == 1 && choice.split == 1;
    if (choice.info().tokens < 40 && token_tiles(choice) > 20) return false;
    return one_pass || (blocks <= (token_tiles(choice) == 1 ? 4 : 2) * sms_ &&
                        2 * choice.split <= std::max(choice.steps(shape_.k), 2));
  }

  // A ring that takes a half or a third of an SM leaves room for other blocks, or for the next kernel's.
  void add_rings(Choice choice) {
    if (fused_x_bytes(choice, shape_) > 32 * 1024) return;
    const int step_bytes = step_layout(choice, shape_).bytes;
    const int needed = std::clamp(round_up(ceil_div(choice.steps(shape_.k), choice.split), choice.k_partitions),
                                  2 * choice.k_partitions, kMaxStages);
    choice.reduction_buffer = reduction_bytes(choice) <= 16 * 1024 ? 1 : 0;
    int previous_stages = 0;
    const auto extras =
        static_cast<int>(fused_x_bytes(choice, shape_)) + choice.reduction_buffer * reduction_bytes(choice);
    const int whole = device_.shared_bytes - (shape_.prepared ? 2048 : 0);  // with room for the next product's x
    for (const int budget : {55 * 1024, 74 * 1024, 112 * 1024, whole}) {
      const bool alone = budget == whole;
      const int room = budget - kHeaderBytes - extras;
      choice.stages = std::min(room / step_bytes / choice.k_partitions * choice.k_partitions, needed);
      if (choice.stages == previous_stages || (choice.stages < std::min(budget < 74 * 1024 ? 5 : 3, needed) && !alone))
        continue;
      choice.epilogue_warpgroups = alone ? epilogue_warpgroups_for(choice) : choice.k_partitions;
      choice.fused_prologue != 0 ? add_fused_prologues(choice) : add(choice);
      previous_stages = choice.stages;
    }
  }

  // More hands ready x sooner. And in a layer, two small blocks may land on one SM while others idle, where int4's
  // decoding then takes twice as long. So one wave of those gets a crew that leaves no room for a second block.
  void add_fused_prologues(Choice choice) {
    if (is_int4(shape_.format) && is_one_wave(choice)) {
      choice.epilogue_warpgroups = std::max(choice.epilogue_warpgroups, 4 / choice.row_groups());
      return add(choice);
    }
    add(choice);
    choice.epilogue_warpgroups *= 2;
    if (choice.epilogue_warpgroups <= 4) add(choice);
  }

  // Enough warpgroups to finish a block's share of the tile in one batch each, as far as registers allow.
  [[nodiscard]] int epilogue_warpgroups_for(const Choice& choice) const {
    const int most = swapped_max_groups(shape_.format, choice.info().tokens) / choice.row_groups();
    int epilogue_warpgroups = choice.k_partitions;
    while (2 * epilogue_warpgroups <= most && 32 * epilogue_warpgroups * choice.split < choice.info().tokens)
      epilogue_warpgroups *= 2;
    return epilogue_warpgroups;
  }

  void add_wide(Choice choice) {
    if (shape_.batch_invariant && invariant_split() > 1) return;
    const int room = device_.shared_bytes - kHeaderBytes -
                     kPersistentGroups * staging_bytes(shape_.format, choice.rows, choice.info().tokens);
    choice.stages = room / step_layout(choice, shape_).bytes;
    for_each_sharing(choice, [&](const Choice& shared) { add(shared); });
  }

  // With one tile a block, the ring may take all. Otherwise results need some room, and may be better off with more.
  void add_upright(Choice choice) {
    if (shape_.m <= kGroupRows || (shape_.batch_invariant && invariant_split() > 1)) return;
    const int most = (device_.shared_bytes - kHeaderBytes) / step_layout(choice, shape_).bytes;
    for (choice.stages = most; choice.stages >= most - (is_one_wave(choice) ? 0 : 1); --choice.stages) {
      for_each_sharing(choice, [&](const Choice& shared) { add(shared); });
    }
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
