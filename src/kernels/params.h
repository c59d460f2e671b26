// The parts of a product that every family is given. A "row" is a row of the weight, and a "token" a row of x and of
// the output. A "step" is the stretch of K that is loaded and multiplied together.
#pragma once

#include "formats/format.h"
#include "kernels/epilogue/activation.h"

namespace hotgemm {

using Matrix = hotgemm_matrix;

// Kernels ask only about the three floating types.
HOTGEMM_CONSTEXPR int bytes_of(int dtype) { return dtype == HOTGEMM_F32 ? 4 : 2; }

constexpr int bytes_of_any(int dtype) {
  if (dtype == HOTGEMM_I8 || dtype == HOTGEMM_E4M3) return 1;
  return dtype == HOTGEMM_I64 ? 8 : (dtype == HOTGEMM_I32 ? 4 : bytes_of(dtype));
}

// A grouped product's tokens are slots, sorted by expert. This says which row of x each of them reads: the one in
// `rows`, or without that table its own index over `repeats`.
struct TokenSource {
  const int* rows;
  Divisor repeats;
};

// The weight's rows as tiles see them. Under a gated activation, gates and the values that they multiply alternate in
// runs that bring each pair to one thread: single rows, or the two halves of a wide tile. A weight that is `halved` has
// all its gates first, and the producer interleaves them.
struct Rows {
  int count;
  bool gated, halved;
  uint8_t run_log2;

  [[nodiscard]] HOTGEMM_CONSTEXPR int half_of(int row) const { return halved ? row >> run_log2 & 1 : 0; }
  [[nodiscard]] HOTGEMM_CONSTEXPR int in_half(int row) const {
    return halved ? (row >> run_log2 >> 1 << run_log2) + (row & ((1 << run_log2) - 1)) : row;
  }

  // The weight's row for a tile's row. Rows past the end are clamped, so that loads need no guard.
  [[nodiscard]] HOTGEMM_CONSTEXPR int in_weight(int row) const {
    return lesser(half_of(row) * (count >> 1) + in_half(row), count - 1);
  }
};

// The kinds of epilogue. The first three write 16-bit results that TMA can address: as they are, gated, or with an
// addend. All else is kGeneral.
enum class Output : uint8_t { kPlain, kGated, kAdded, kGeneral };

// out = activation(alpha * token_scale * row_scale * sum + bias) + beta * addend. Absent parts have null data.
struct EpilogueParams {
  Matrix out, addend, bias;
  const float* row_scales;
  const float* token_scales;  // padded to an even count
  float alpha, beta;
  Rows rows;
  bool paired;  // two neighbouring columns of out can be stored as one word
  Activation activation;
  // For a stack of weights.
  TokenSource source;
  int64_t expert_words;        // from one packed weight to the next
  int64_t token_scale_stride;  // other than 1 only for a tile that keeps the scales in its header
};

// The scales that change along K.
struct InnerScaleParams {
  const uint32_t* entries;  // the weight's, as in formats/packed_layout.h
  const float* x;           // as [step][token]
  int entry_pitch, x_pitch;
  int entries_per_step;  // of a row in groups: 1, 2 or 4, or 0 for one entry a row
  int64_t expert_words;  // from one packed weight of a stack to the next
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

}  // namespace hotgemm
