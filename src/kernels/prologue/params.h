// What the host hands to the code that readies operands for a product.
#pragma once

#include "kernels/params.h"

namespace hotgemm {

// x as the caller gave it, and what must be done to it. Absent parts are null.
struct RawX {
  Matrix x, gain;
  const int* order;
  int k;
  float inverse_k, epsilon;

  [[nodiscard]] HOTGEMM_CONSTEXPR bool normed() const { return gain.data != nullptr; }
};

constexpr int kPrepareMaxThreads = 512;

// The runs of eight columns that a thread of `prepare` takes in one lap.
HOTGEMM_CONSTEXPR int prepare_runs(bool regular) { return regular ? 2 : 1; }

struct PrepareParams {
  RawX raw;
  uint8_t* to;    // [batch][token] of `row_bytes`
  float* scales;  // one scale a token, or [step][token] for fp8 in blocks
  int64_t row_bytes;
  Divisor tokens;  // in one matrix of the batch
  int all_tokens, scale_pitch;
  int laps;          // of a block over a row
  int tokens_ahead;  // how far a block prefetches
  bool early_trigger;
  // Where each expert has an order of its own, every slot is prepared for itself. Otherwise `experts` is null.
  const int* experts;  // of the sorted slots
  TokenSource source;
  int64_t expert_words;  // from one order to the next
};

constexpr int kCopyThreads = 256;

// Each destination is null if kernels can read that part where it is.
struct CopyQuantizedParams {
  Matrix codes, scales;
  uint8_t* to_codes;  // [token] of `row_bytes`
  float* to_scales;   // [column][token]
  int64_t row_bytes;
  int tokens, k, scale_columns, scale_pitch;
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
