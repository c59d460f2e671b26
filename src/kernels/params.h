// What the host hands to each kernel. A "row" is a row of the weight, and a "token" a row of x and of the output.
#pragma once

#include <hotgemm/hotgemm.h>

#include "kernels/scheduler/tile_order.h"
#include "kernels/sizes.h"

namespace hotgemm {

using Matrix = hotgemm_matrix;

HOTGEMM_CONSTEXPR int bytes_of(int dtype) { return dtype == HOTGEMM_F32 ? 4 : 2; }
HOTGEMM_CONSTEXPR bool is_gated(int activation) { return activation >= HOTGEMM_SWIGLU; }

// The weight's rows as tiles see them. Under a gated activation its two halves alternate, in runs that put each gate
// and the value that it multiplies into one thread's hands: single rows, or the two stacks of a wide tile.
struct Rows {
  int count;
  bool gated;
  uint8_t run_log2;

  [[nodiscard]] HOTGEMM_CONSTEXPR int half_of(int row) const { return gated ? row >> run_log2 & 1 : 0; }
  [[nodiscard]] HOTGEMM_CONSTEXPR int in_half(int row) const {
    return gated ? (row >> run_log2 >> 1 << run_log2) + (row & ((1 << run_log2) - 1)) : row;
  }

  // Rows past the end stand for one within it.
  [[nodiscard]] HOTGEMM_CONSTEXPR int in_weight(int row) const {
    return lesser(half_of(row) * (count >> 1) + in_half(row), count - 1);
  }
};

// out = activation(alpha * token_scale * row_scale * sum + bias) + beta * addend. Absent parts have null data.
struct EpilogueParams {
  Matrix out, addend, bias;
  const float* row_scales;
  const float* token_scales;  // padded to an even count
  float alpha, beta;
  Rows rows;
  int tokens;
  int activation;
  bool paired;  // two neighbouring columns of out can be stored as one word
};

// Scales that change along K.
struct InnerScales {
  const void* weight;  // as in packed_layout.h
  const float* x;      // as [step][token]
  int weight_pitch, x_pitch;
  int groups_per_step;  // int4: 1, 2 or 4, or 0 for one group a row
};

// An operand that threads read for themselves. Strides are in bytes.
struct Operand {
  const uint8_t* data;
  int64_t batch_stride, row_stride, column_stride, row_bytes;
  bool regular;  // rows are contiguous, and aligned to 16 bytes

  [[nodiscard]] HOTGEMM_CONSTEXPR const uint8_t* row(int batch, int index) const {
    return data + batch * batch_stride + index * row_stride;
  }
};

// x as the caller gave it, and what must be done to it. Absent parts are null.
struct RawX {
  Matrix x, gain;
  const int* order;
  int k;
  float epsilon;

  [[nodiscard]] HOTGEMM_CONSTEXPR bool normed() const { return gain.data != nullptr; }
};

// How one loader warp walks its tensor map. Each step takes `boxes` boxes, which lie side by side in the innermost
// dimension.
struct TmaOperand {
  int offset;  // of its first box within a step's shared memory
  int boxes, box_bytes, box_distance;
  int landing_bytes;  // of a step: fewer than the boxes take up, where the operand is smaller than a tile
  int last_tile;      // its first row or token. Tiles past it, which only fill up a cluster, load it again.
  int ragged_bytes;   // of a step of that tile, if it has a map of its own, or else 0
  int inner_step, middle_step;
  // The blocks that multicast it to each other: how many, the first such set's ranks as bits, and the shift to the
  // next.
  int multicast, ranks, next_ranks;
  uint8_t axis;  // the dimension that the tile's position goes into
  bool follows_tokens, halved, batched, read_once;
  bool constant;  // may be loaded before the previous kernel has ended
};

enum OperandIndex : uint8_t { kWeightOperand, kXOperand, kScaleOperand, kOperands };

// TMA takes several times as long over a row that it must fill with zeros as over one that it reads. So a ragged last
// tile has a smaller box. What its stage holds beyond that goes into sums that are dropped.
struct Maps {
  CUtensorMap usual[kOperands], ragged[kScaleOperand];
};

// The ring of the kernels that use TMA. A stage holds one step.
struct MainloopParams {
  int steps, stages, step_bytes;
  int share;            // blocks that multicast one operand or the other among them
  bool fused_prologue;  // then x's stream has only an offset, from the start of shared memory
  bool early_trigger;
  TmaOperand operands[kOperands];
  InnerScales scales;
};

// Blocks of a cluster are numbered member * split + slice: members share operands, and slices divide K.
struct SwappedParams {
  Divisor cluster, split, row_groups;
  int rows;                               // of a tile
  int k_partitions, epilogue_warpgroups;  // see swapped.cuh
  int reduction_offset;                   // from the start of the ring; 0 means that the inbox reuses it
  TileOrder order;
  MainloopParams mainloop;
  Operand weight, x;  // for what goes without a tensor map
  RawX raw;           // for a block that owns its x
  EpilogueParams epilogue;
  Maps maps;
};

struct PersistentParams {
  Divisor cluster;
  Output output;
  int staged_pieces;  // upright: how many a warp has room for
  TileOrder order;
  MainloopParams mainloop;
  EpilogueParams epilogue;
  Maps maps;
  CUtensorMap out_map;
};

struct DirectParams {
  Operand weight, x;
  Divisor split, row_tiles;
  bool constant_weight;
  EpilogueParams epilogue;
};

struct PortableParams {
  Operand weight, x;
  int steps;
  InnerScales scales;
  TileOrder order;
  EpilogueParams epilogue;
};

struct RelayoutParams {
  Matrix from;
  uint8_t* to;  // [batch][row] of `row_bytes`
  int64_t row_bytes;
  int rows, k, tiles;
  Divisor row_tiles, k_tiles;
};

struct PrepareParams {
  RawX raw;
  uint8_t* to;    // [batch][token] of `row_bytes`
  float* scales;  // for each token, or as InnerScales::x
  int64_t row_bytes;
  Divisor tokens;  // in one matrix of the batch
  int all_tokens, scale_pitch;
};

}  // namespace hotgemm
