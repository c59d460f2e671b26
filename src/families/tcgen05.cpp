// The host's side of kernels/sm100/tcgen05.cuh.
#include "kernels/sm100/tcgen05.h"

#include <algorithm>

#include "families/ring.h"

namespace hotgemm {
namespace {

constexpr int kMostTokens = 256;
constexpr int kReservedBytes = 1024;  // of shared memory, that each block takes beyond its own

int reduction_bytes(const Choice& choice) {
  return round_up(choice.info().tokens / 8, choice.split) * choice.row_groups() * kPatchBytes;
}

// A multiplication reads 128 rows even of a tile that has fewer. What it finds there goes into sums that are dropped.
int overhang_bytes(const Choice& choice) {
  return std::max(kTcgen05Rows - choice.rows - choice.info().tokens, 0) * 128;
}

// The rows of a tile that give each SM one block, or 0 if those are whole groups or no tile can have them.
int evenly_dealt_rows(const Search& search, const Choice& choice) {
  const int clusters = std::min(search.device.clusters.at(choice.split), search.sms / choice.split);
  const int row_tiles = clusters / search.token_tiles(choice) / search.shape.batch;
  if (row_tiles == 0 || search.shape.n / row_tiles > kTcgen05Rows) return 0;
  const int rows = round_up(ceil_div(search.shape.n, row_tiles), 8);
  return rows < 16 || rows % kGroupRows == 0 ? 0 : rows;
}

// A ring that takes half of an SM leaves room for another block, or for the next kernel's.
void add_rings(Search& search, Choice choice) {
  const int step_bytes = step_layout(choice, search.shape).bytes, tokens = choice.info().tokens;
  const int needed = std::clamp(ceil_div(search.shape.steps(), choice.split), 2, kMaxStages);
  choice.reduction_buffer = reduction_bytes(choice) <= 16 * 1024 ? 1 : 0;
  const int extras = kHeaderBytes + overhang_bytes(choice) + choice.reduction_buffer * reduction_bytes(choice);
  const int whole = search.device.shared_bytes;
  for (const int budget : {(whole - kReservedBytes) / 2, whole}) {
    const int stages = std::min((budget - extras) / step_bytes, needed);
    if (stages == choice.stages || stages < std::min(3, needed)) continue;
    choice.stages = stages;
    const int most = budget == whole ? kTcgen05MaxWarpgroups / choice.row_groups() : 1;
    while (choice.epilogue_warpgroups < most && 32 * choice.epilogue_warpgroups * choice.split < tokens) {
      choice.epilogue_warpgroups *= 2;
    }
    search.add(choice);
  }
}

class Tcgen05 : public FamilyHost {
 public:
  [[nodiscard]] std::string_view name() const override { return "tcgen05"; }

  // Its sums need not round as the portable family's do, which takes any M under batch invariance.
  [[nodiscard]] bool takes(const Shape& shape, const Device& device) const override {
    return device.has(kTcgen05) && suits_tma_families(shape, device) && shape.m <= kMostTokens &&
           !shape.batch_invariant;
  }

  void add_candidates(Search& search, Choice choice) const override {
    const int token_tiles = search.token_tiles(choice);
    if (search.narrower_kernel_suffices(choice) || token_tiles > 4) return;
    choice.band = token_tiles;
    choice.read_once = token_tiles == 1 ? 1 : 0;
    for (const int split : {1, 2, 3, 4, 6, 8}) {
      choice.split = split;
      for (const int rows : {kGroupRows, kTcgen05Rows, evenly_dealt_rows(search, choice)}) {
        if (rows == 0 || rows > round_up(search.shape.n, kGroupRows)) continue;
        choice.rows = rows;
        const bool needless = search.tiles(choice) * split > 2 * search.sms || 2 * split > search.shape.steps();
        if (split == 1 || !needless) add_rings(search, choice);
      }
    }
  }

  const char* complete(Plan& plan, const Shape& shape, const Device& device) const override {
    if (const char* flaw = complete_ring(plan, shape)) return flaw;
    const int warpgroups = plan.row_groups() * plan.epilogue_warpgroups;
    if (plan.rows % 8 != 0 || plan.rows > kTcgen05Rows) return "a tcgen05 tile has up to 128 rows, in eights";
    if (plan.share() > 1 || plan.k_partitions > 1) return "a tcgen05 block multicasts nothing, and has one issuer";
    if (warpgroups > kTcgen05MaxWarpgroups || plan.epilogue_warpgroups == 3) {
      return "epilogue_warpgroups must be 1, 2 or 4, and at most 4 in all";
    }
    plan.threads = warpgroups * kWarpgroupThreads + kTcgen05OtherWarps * kWarpThreads;
    const int ring = plan.stages * plan.step_bytes + overhang_bytes(plan);
    plan.reduction_offset = plan.reduction_buffer != 0 ? ring : 0;
    // A block takes at least its share of tensor memory in shared memory too, so those on one SM never wait for each
    // other's columns. Two clusters that did could wait for ever.
    const int blocks_with_columns = kTensorMemoryColumns / tensor_memory_columns(plan.info().tokens);
    const int least_bytes = (device.shared_bytes + kReservedBytes) / blocks_with_columns - kReservedBytes;
    plan.shared_bytes =
        std::max(kHeaderBytes + std::max(ring, plan.reduction_offset + reduction_bytes(plan)), least_bytes);
    return nullptr;
  }

  // From the specifications: a step takes two clocks a token, and 128 to read its rows from shared memory.
  [[nodiscard]] Pace pace(const Plan& plan, const Shape& /*shape*/) const override {
    const double clocks = std::max(2.0 * plan.info().tokens, 128.0);
    Pace pace{1.0 * plan.row_groups(), clocks / plan.row_groups(), steps_in_a_ring(plan)};
    pace.fitted = false;
    return pace;
  }

  void launch(const Call& call, const Operands& operands) const override {
    const Plan& plan = call.plan;
    Tcgen05Params params{make_scheduler(call),
                         Divisor(plan.row_groups()),
                         plan.epilogue_warpgroups,
                         plan.reduction_offset,
                         tensor_memory_columns(plan.info().tokens),
                         {},
                         make_epilogue(call, operands),
                         {}};
    params.mainloop = make_mainloop(call, operands, params.maps);
    launch_product(call, &params);
  }
};

}  // namespace

const FamilyHost& tcgen05_host() {
  static const Tcgen05 host;
  return host;
}

}  // namespace hotgemm
