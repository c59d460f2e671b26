// A warpgroup's place in a tile, and in the stages of its ring.
#pragma once

#include <hotgemm/tile/slab.cuh>

#include "kernels/params.h"

namespace hotgemm {

// Stack s of the warpgroup starts at row + s * kStackRows.
struct ConsumerContext {
  const MainloopParams& mainloop;
  Rows rows;
  int row, tile_rows;
  // Only narrow tiles ask for these.
  int tokens;               // from the tile's first to the end of x
  int first_next_step = 0;  // what multiply() is given with the first step of the block's slice

  [[nodiscard]] HOTGEMM_DEVICE int warp_row() const {
    return row + ptx::thread_index() % kWarpgroupThreads / kWarpThreads * 16;
  }
  [[nodiscard]] HOTGEMM_DEVICE int lane_row() const { return warp_row() + lane_index() / 4; }  // the upper of its two

  // A stage holds int4's entries as [half of the weight, if gated][group][row].
  [[nodiscard]] HOTGEMM_DEVICE int entry_offset(int of_row) const {
    return rows.half_of(of_row) * mainloop.operands[kScaleOperand].box_bytes + 4 * rows.in_half(of_row);
  }
  [[nodiscard]] HOTGEMM_DEVICE int group_offset(int group) const { return group * tile_rows * (rows.gated ? 2 : 4); }

  // For fp8 in blocks. Scales are fetched a step ahead, so `step` may lie beyond the last.
  [[nodiscard]] HOTGEMM_DEVICE int first_block_scale(int weight_row) const {
    return weight_row / kScaleBlock * mainloop.scales.weight_pitch;
  }
  [[nodiscard]] HOTGEMM_DEVICE float block_scale(int first, int step) const {
    const auto* scales = static_cast<const float*>(mainloop.scales.weight);
    return ptx::load_global<float>(scales + (first + lesser(step, mainloop.steps - 1)));
  }
};

}  // namespace hotgemm
