// What the host hands to the kernels that make and read quantized weights.
#pragma once

#include "formats/packed_layout.h"
#include "formats/plain_layout.h"
#include "kernels/params.h"

namespace hotgemm {

constexpr int kWeightThreads = 256;
constexpr int kPieceBytes = 16;  // of a row's codes. Packing moves codes about only within such a piece.

struct PackParams {
  hotgemm_plain_weight weight;
  PlainLayout plain;
  PackedLayout packed;
  uint8_t* buffer;

  [[nodiscard]] HOTGEMM_CONSTEXPR PackParams of_expert(int64_t expert) const {
    return {expert_of(weight, plain, expert), plain, packed, buffer + expert * packed.expert_stride()};
  }
};

struct QuantizeParams {
  hotgemm_plain_weight weight;
  PlainLayout plain;
  hotgemm_matrix from;

  [[nodiscard]] HOTGEMM_CONSTEXPR QuantizeParams of_expert(int64_t expert) const {
    hotgemm_matrix matrix = from;
    matrix.data = static_cast<uint8_t*>(from.data) + expert * from.batch_stride * bytes_of(from.dtype);
    return {expert_of(weight, plain, expert), plain, matrix};
  }
};

}  // namespace hotgemm
