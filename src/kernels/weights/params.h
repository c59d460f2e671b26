// What the host hands to the kernels that make and read quantized weights.
#pragma once

#include "formats/packed_layout.h"
#include "formats/plain_layout.h"

namespace hotgemm {

constexpr int kWeightThreads = 256;
constexpr int kPieceBytes = 16;  // of a row's codes. Packing moves codes about only within such a piece.

struct PackParams {
  hotgemm_plain_weight weight;
  PlainLayout plain;
  PackedLayout packed;
  uint8_t* buffer;
};

struct QuantizeParams {
  hotgemm_plain_weight weight;
  PlainLayout plain;
  hotgemm_matrix from;
};

}  // namespace hotgemm
