// What the host hands to the code that readies operands for a product.
#pragma once

#include "kernels/params.h"

namespace hotgemm {

// x as the caller gave it, and what must be done to it. Absent parts are null.
struct RawX {
  Matrix x, gain;
  const int* order;
  int k;
  float epsilon;

  [[nodiscard]] HOTGEMM_CONSTEXPR bool normed() const { return gain.data != nullptr; }
};

constexpr int kPrepareMaxThreads = 512;

struct PrepareParams {
  RawX raw;
  uint8_t* to;    // [batch][token] of `row_bytes`
  float* scales;  // for each token, or as InnerScaleParams::x
  int64_t row_bytes;
  Divisor tokens;  // in one matrix of the batch
  int all_tokens, scale_pitch;
};

constexpr int kRelayoutThreads = 256;
constexpr int kRelayoutTile = 64;

struct RelayoutParams {
  Matrix from;
  uint8_t* to;  // [batch][row] of `row_bytes`
  int64_t row_bytes;
  int rows, k, tiles;
  Divisor row_tiles, k_tiles;
};

}  // namespace hotgemm
