// What the host hands to the TMA pipeline: a ring of stages, each of which holds one step, and its producers' maps.
#pragma once

#include "kernels/params.h"

namespace hotgemm {

// How one producer walks its tensor map. Each step takes `boxes` boxes, which lie side by side in the innermost
// dimension. The outermost of the four dimensions is the batch.
struct TmaOperand {
  int offset;  // of its first box within a stage
  int boxes, box_bytes, box_distance;
  // The bytes that a step's mbarrier expects: fewer than the boxes hold if the operand is smaller than a tile.
  int landing_bytes;
  int last_tile;     // its first row or token. Tiles past it, which only fill up a cluster, load it again.
  int ragged_bytes;  // the same for a ragged last tile, which has a tensor map of its own; 0 if there is none
  int inner_step, middle_step;
  // The blocks that multicast it to each other: how many, the first such set as a mask of ranks, and the shift from
  // one set to the next.
  int multicast, ranks, next_ranks;
  uint8_t axis;  // the dimension that the tile's position goes into
  // Whether it is indexed by token rather than row, is a gated weight in two halves, has a batch, and is evict-first.
  bool follows_tokens, halved, batched, read_once;
  bool constant;  // may be loaded before the previous kernel has ended
};

enum OperandIndex : uint8_t { kWeightOperand, kXOperand, kScaleOperand, kOperands };

// Each operand has a producer warp of its own.
HOTGEMM_CONSTEXPR int producer_warps(const Format& format) { return format.has_inner_scales() ? 3 : 2; }

// TMA takes several times as long over a row that it must fill with zeros as over one that it reads. So a ragged last
// tile has a smaller box. What its stage holds beyond that goes into sums that are dropped.
struct Maps {
  CUtensorMap usual[kOperands], ragged[kScaleOperand];
};

struct MainloopParams {
  int steps, stages, step_bytes;
  int stage_tokens;     // that a stage has room for
  bool fused_prologue;  // x lies beside the ring, and its operand has only an offset from the start of shared memory
  bool late_trigger;    // see plan/choice.h
  TmaOperand operands[kOperands];
  InnerScaleParams scales;
};

}  // namespace hotgemm
