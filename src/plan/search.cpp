#include "plan/search.h"

#include <algorithm>
#include <utility>

#include "families/family.h"

namespace hotgemm {
namespace {

void add_orders(const Search& search, Choice choice, std::vector<Choice>& found) {
  const int token_tiles = search.token_tiles(choice), row_tiles = search.row_tiles(choice);
  const bool one_wave = search.is_one_wave(choice);
  const bool merges_reads = one_wave && choice.cluster() == 1 && token_tiles > 2 && row_tiles > 2;
  choice.band = std::clamp(2048 / (choice.info().tokens * choice.share_weight), 1, 64);
  // A GPC's sixteen SMs read least where they cover a square of tiles.
  if (merges_reads && token_tiles > 5) choice.band = 4;
  // An operand that few tiles read should leave L2 first. x is left alone here, since it may still be in L2 from the
  // kernel that wrote it.
  choice.read_once = one_wave || token_tiles <= 4 ? 1 : 0;
  for (choice.in_order = 0; choice.in_order <= (merges_reads ? 1 : 0); ++choice.in_order) found.push_back(choice);
  choice.in_order = 0;
  if (choice.read_once == 1 && !one_wave && token_tiles > choice.share_weight && search.shape.m > 128) {
    choice.read_once = 0;  // a later tile may need the weight again after it has been evicted
    found.push_back(choice);
  }
  // x is evict-first only if few clusters read it: a third may lag, and have to fetch it from DRAM again.
  if (row_tiles > std::min(2 * choice.share_x, 4) || search.shape.m < 512) return;
  choice.read_once = 3;
  found.push_back(choice);
}

}  // namespace

std::vector<Plan> candidates(const Shape& shape, const Device& device) {
  Search search{shape, device};
  for (int index = 0; index < static_cast<int>(kCatalog.size()); ++index) {
    const KernelInfo& kernel = kCatalog[index];
    if (kernel.format != shape.format || !kernel.host().takes(shape, device)) continue;
    if (kernel.grouped != static_cast<bool>(shape.grouping)) continue;
    const Choice choice{index, kernel.rows};
    kernel.grouped ? kernel.host().add_grouped_candidates(search, choice)
                   : kernel.host().add_candidates(search, choice);
  }
  return std::move(search.plans);
}

void Search::add(const Choice& choice) {
  if (const Plan plan = complete(choice, shape, device); plan.flaw == nullptr) plans.push_back(plan);
}

void Search::add_with_either_trigger(Choice choice) {
  for (choice.late_trigger = 0; choice.late_trigger <= 1; ++choice.late_trigger) add(choice);
}

// Widths that read an MN-major x in place are always kept.
bool Search::narrower_kernel_suffices(const Choice& choice) const {
  const KernelInfo& kernel = choice.info();
  if (choice.kernel == 0 || (shape.x_layout == Layout::kMnMajor && kernel.tokens % 64 == 0)) return false;
  const KernelInfo& before = kCatalog[choice.kernel - 1];
  if (shape.batch_invariant && !keeps_invariance(before)) return false;
  return before.format == kernel.format && before.rows == kernel.rows && before.host().name() == kernel.host().name() &&
         ceil_div(shape.m, before.tokens) == token_tiles(choice);
}

int Search::invariant_split() const {
  if (sms < device.sms) return 1;
  int split = 8;
  while (split > 1 &&
         (split * ceil_div(shape.n, kGroupRows) > 48 || split * 4 > shape.steps() || device.clusters.at(split) == 0)) {
    split /= 2;
  }
  return split;
}

std::vector<Choice> Search::traversals(Choice choice) const {
  constexpr std::array<std::pair<int, int>, 8> kMulticasts{
      {{1, 1}, {2, 1}, {1, 2}, {2, 2}, {4, 1}, {1, 4}, {8, 1}, {4, 2}}};
  std::vector<Choice> found;
  for (const auto& [x, weight] : kMulticasts) {
    const auto fits = [](int tiles, int share) { return tiles % share == 0 || tiles > 3 * share; };
    if (!fits(row_tiles(choice), x) || !fits(token_tiles(choice), weight)) continue;
    choice.share_x = x;
    choice.share_weight = weight;
    if (choice.share() <= 2 || suits_large_clusters(choice)) add_orders(*this, choice, found);
  }
  return found;
}

// Large clusters strand SMs, which only costs nothing where the blocks would not have covered them anyway.
bool Search::suits_large_clusters(const Choice& choice) const {
  if (choice.cluster() > kMaxCluster) return false;
  const double units = 1.0 * shape.batch * ceil_div(row_tiles(choice), choice.share_x) *
                       ceil_div(token_tiles(choice), choice.share_weight);
  return shape.m > 32 && units <= device.clusters.at(choice.cluster()) && 2 * units * choice.cluster() > sms;
}

}  // namespace hotgemm
