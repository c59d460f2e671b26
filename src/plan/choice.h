// The decisions that make a plan. All else follows from them.
#pragma once

#include <string>
#include <string_view>

#include "kernels/sizes.h"
#include "plan/catalog.h"

namespace hotgemm {

struct Choice {
  int kernel = 0;               // in kCatalog
  int rows = 0;                 // of a tile
  int split = 1;                // blocks that divide a tile's K
  int k_partitions = 1;         // warps (direct) or warpgroups (swapped) that divide a block's K
  int share_x = 1;              // blocks on neighbouring rows that multicast x
  int share_weight = 1;         // blocks on neighbouring tokens that multicast the weight
  int epilogue_warpgroups = 1;  // swapped: the warpgroups that share the epilogue of 64 rows
  int reduction_buffer = 0;     // swapped: partial sums have room beside the ring, which spares a cluster barrier
  int fused_prologue = 0;       // narrow: each block norms or quantizes the one token of x for itself
  int stages = 0;
  int band = 1;       // see kernels/scheduler/params.h
  int read_once = 0;  // which operands leave L2 first: 1 for the weight, plus 2 for x
  // Start only when the previous kernel has ended. Neighbouring blocks then land in one GPC, which merges their reads.
  int in_order = 0;
  int gather = 0;         // portable: read an operand where it is, however it lies, rather than from a copy
  int blocks_per_sm = 0;  // grouped swapped: that go through the tiles; 0 for a cluster to each tile there may be
  int late_trigger = 0;   // grouped: the next kernel starts only once the last of the weight has been asked for
  int x_by_tma = 0;       // grouped wide and upright: the rows of x are in order, and whole tiles of them are loaded

  [[nodiscard]] const KernelInfo& info() const { return kCatalog[kernel]; }
  [[nodiscard]] bool narrow() const { return info().narrow(); }
  [[nodiscard]] Geometry step() const { return info().step(); }
  [[nodiscard]] int steps(int k) const { return ceil_div(k, step().step_k); }
  [[nodiscard]] int row_groups() const { return ceil_div(rows, kGroupRows); }
  [[nodiscard]] int unit_tokens() const { return info().tokens * share_weight; }
  [[nodiscard]] int share() const { return share_x * share_weight; }
  [[nodiscard]] bool splits_through_scratch() const { return split > 1 && info().family == Family::kPortable; }
  [[nodiscard]] int cluster() const { return splits_through_scratch() ? share() : split * share(); }
};

// Such as "swapped_f16_16 rows=64 split=2 stages=10". Fields at their defaults are left out.
std::string to_text(const Choice& choice);
Choice choice_from_text(std::string_view text);

}  // namespace hotgemm
