// What the host hands to each kernel. A "row" is a row of the weight, and a "token" a row of x and of the output.
#pragma once

#include <hotgemm/hotgemm.h>

#include "kernels/sizes.h"
#include "kernels/tile_order.h"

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
struct Epilogue {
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

// How one loader warp walks its tensor map. Each step takes `boxes` boxes, which lie side by side in the innermost
// dimension.
struct Stream {
  int offset;  // of its first box within a step's shared memory
  int boxes, box_bytes, box_distance;
  int landing_bytes;  // of a step: fewer than the boxes take up, where the operand is smaller than a tile
  int inner_step, middle_step;
  uint16_t ranks;  // of the sharers of slice 0, as bits
  uint8_t axis;    // the dimension that the tile's position goes into
  bool follows_tokens, halved, batched, multicast, read_once;
  bool constant;  // may be loaded before the previous kernel has ended
};

enum StreamIndex : uint8_t { kWeightStream, kXStream, kScaleStream, kStreams };

// The ring of the kernels that use TMA. A stage holds one step.
struct Feed {
  int steps, stages, step_bytes;
  int share;  // blocks that multicast to each other
  Stream streams[kStreams];
  InnerScales scales;
};

// Blocks of a cluster are numbered member * split + slice: members share an operand, and slices divide K.
struct SwappedParams {
  Divisor cluster, split, row_groups;
  int rows;          // of a tile
  int ways, crew;    // see swapped.cuh
  int inbox_offset;  // from the start of the ring; 0 means that the inbox reuses it
  TileOrder order;
  Feed feed;
  Operand weight, x;  // for what goes without a tensor map
  Epilogue epilogue;
  CUtensorMap maps[kStreams];
};

struct WideParams {
  Divisor cluster;
  Output output;
  TileOrder order;
  Feed feed;
  Epilogue epilogue;
  CUtensorMap maps[kStreams];
  CUtensorMap out_map;
};

struct DirectParams {
  Operand weight, x;
  Divisor split, row_tiles;
  bool constant_weight;
  Epilogue epilogue;
};

struct PortableParams {
  Operand weight, x;
  int steps;
  InnerScales scales;
  TileOrder order;
  Epilogue epilogue;
};

struct PackParams {
  Matrix from;
  uint8_t* to;  // [batch][row] of `row_bytes`
  int64_t row_bytes;
  int rows, k, tiles;
  Divisor row_tiles, k_tiles;
};

struct PrepareParams {
  Matrix x, gain;
  const int* order;
  uint8_t* to;    // [batch][token] of `row_bytes`
  float* scales;  // for each token, or as InnerScales::x
  int64_t row_bytes;
  Divisor tokens;  // in one matrix of the batch
  int all_tokens, k, scale_pitch;
  float epsilon;
};

}  // namespace hotgemm
