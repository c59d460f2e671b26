// The sizes of a quantized weight's plain form, which hotgemm.h documents, and what the kernels that touch it are
// given.
#pragma once

#include "formats/packed_layout.h"

namespace hotgemm {

constexpr int kWeightThreads = 256;
constexpr int kPieceBytes = 16;  // of a row's codes. Packing moves codes about only within such a piece.

HOTGEMM_CONSTEXPR int code_bits(int format) {
  if (format == HOTGEMM_INT4) return 4;
  return format == HOTGEMM_TERNARY ? 2 : 8;
}

struct PlainLayout {
  int64_t row_bytes;
  int64_t group_rows, group_columns;  // the codes that share a scale
  int64_t scale_rows, scale_columns;

  [[nodiscard]] HOTGEMM_CONSTEXPR int64_t scales() const { return scale_rows * scale_columns; }
};

constexpr PlainLayout plain_layout(const hotgemm_plain_weight& weight) {
  const hotgemm_quantization& how = weight.quantization;
  const bool blocks = how.format == HOTGEMM_FP8_BLOCK;
  const int64_t group = how.group_size != 0 ? how.group_size : weight.k;
  const int64_t rows = blocks ? kScaleBlock : 1;
  const int64_t columns = blocks ? kScaleBlock : group;
  return {ceil_div(weight.k * code_bits(how.format), 8), rows, columns, ceil_div(weight.n, rows),
          ceil_div(weight.k, columns)};
}

// The layout is the same for both dtypes of x.
constexpr PackedLayout packed_layout(const hotgemm_plain_weight& weight) {
  const hotgemm_quantization& how = weight.quantization;
  return packed_layout(quantized_format(how.format, HOTGEMM_F16), weight.n, weight.k, how.group_size,
                       how.reordered != 0);
}

struct RepackParams {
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
