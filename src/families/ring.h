// What the families share whose operands come through a ring of stages.
#pragma once

#include <algorithm>

#include "families/family.h"
#include "kernels/sm90/wide.h"

namespace hotgemm {

// Checks the ring, and fills in the size of a stage.
inline const char* complete_ring(Plan& plan, const Shape& shape) {
  if (plan.stages < 2 || plan.stages > kMaxStages || plan.rows > 256)
    return "a ring has 2 to 32 stages of up to 256 rows";
  plan.step_bytes = step_layout(plan, shape).bytes;
  return nullptr;
}

// A narrow or gemv tile has whole warps of rows. TMA writes the scales of each half of a gated weight to a multiple of
// 128 bytes.
inline int narrow_row_granule(const Shape& shape) {
  const bool has_two_boxes = shape.halved() && shape.format->has_groups();
  return has_two_boxes ? std::max(64 / std::max(2 * shape.entries_per_step, 1), kWarpRows) : kWarpRows;
}

// With the weight as wgmma's A, 16-bit operands may be MN-major, and so may a TF32 weight.
inline bool wgmma_transposes(const Choice& choice, const Shape& shape, Layout layout, bool is_weight) {
  if (layout != Layout::kMnMajor) return false;
  if (!shape.format->is_16_bit()) return shape.format->x == XType::kTf32 && is_weight && !shape.halved();
  const KernelInfo& kernel = choice.info();
  if (!is_weight) return kernel.tokens % 64 == 0;
  // Rows cannot be interleaved one by one there, so only the TMA epilogue finds a gate's partner.
  return !shape.halved() || (kernel.family == Family::kWide && shape.output == Output::kGated &&
                             tma_epilogue_takes(shape.output, *shape.format, kernel.rows, kernel.tokens));
}

}  // namespace hotgemm
