// A consumer warpgroup's place in a tile, and in the stages of its ring.
#pragma once

#include <hotgemm/tile/slab.cuh>

#include "kernels/pipeline/params.h"

namespace hotgemm {

// The mainloop's variant for a warp that lies past the tile's edge. It only waits for each stage and releases it.
struct IdleWarp {};

struct ConsumerContext {
  const MainloopParams& mainloop;
  Rows rows;
  int row, tile_rows;  // the first of the warpgroup's 64 rows, and how many the tile has

  [[nodiscard]] HOTGEMM_DEVICE int warp_row() const {
    return row + ptx::thread_index() % kWarpgroupThreads / kWarpThreads * 16;
  }
  [[nodiscard]] HOTGEMM_DEVICE int lane_row() const { return warp_row() + lane_index() / 4; }  // the upper of its two

  // A stage holds the entries of a weight in groups as [half of the weight, if halved][entry of the step][row].
  [[nodiscard]] HOTGEMM_DEVICE int row_entry_offset(int of_row) const {
    return rows.half_of(of_row) * mainloop.operands[kScaleOperand].box_bytes + 4 * rows.in_half(of_row);
  }
  [[nodiscard]] HOTGEMM_DEVICE int step_entry_offset(int entry) const {
    return entry * tile_rows * (rows.halved ? 2 : 4);
  }

  // These two serve a weight with block scales. They are fetched a step ahead, so `step` may lie beyond the last.
  [[nodiscard]] HOTGEMM_DEVICE int first_block_scale(int weight_row) const {
    return weight_row / kScaleBlock * mainloop.scales.entry_pitch;
  }
  [[nodiscard]] HOTGEMM_DEVICE float block_scale(int first, int step, int expert = 0) const {
    const uint32_t* scales = mainloop.scales.entries + expert * mainloop.scales.expert_words;
    return ptx::load_global<float>(scales + (first + lesser(step, mainloop.steps - 1)));
  }
};

}  // namespace hotgemm
