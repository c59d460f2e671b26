// The sizes of a quantized weight's plain form, which hotgemm.h documents.
#pragma once

#include "formats/format.h"

namespace hotgemm {

struct PlainLayout {
  int64_t row_bytes;
  int64_t group_rows, group_columns;  // the codes that share an fp32 scale
  int64_t scale_rows, scale_columns;
  int64_t block_scale_columns;

  [[nodiscard]] HOTGEMM_CONSTEXPR int64_t scales() const { return scale_rows * scale_columns; }
};

HOTGEMM_CONSTEXPR int64_t matrices_of(const hotgemm_plain_weight& weight) {
  return greater<int64_t>(weight.experts, 1);
}

// The arrays of one expert of a stack.
HOTGEMM_CONSTEXPR hotgemm_plain_weight expert_of(hotgemm_plain_weight weight, const PlainLayout& plain,
                                                 int64_t expert) {
  const auto skip = [&](auto*& array, int64_t count) {
    if (array != nullptr) array += expert * count;
  };
  skip(weight.codes, weight.n * plain.row_bytes);
  skip(weight.scales, plain.scales());
  skip(weight.zero_points, plain.scales());
  skip(weight.order, weight.k);
  skip(weight.block_scales, weight.n * plain.block_scale_columns);
  return weight;
}

constexpr PlainLayout plain_layout(const Format& format, const hotgemm_plain_weight& weight) {
  const int64_t group = weight.quantization.group_size != 0 ? weight.quantization.group_size : weight.k;
  const int64_t rows = format.has_blocks() ? kScaleBlock : 1;
  const int64_t columns = format.has_blocks() ? kScaleBlock : group;
  return {ceil_div(weight.k * format.weight.bits, 8),
          rows,
          columns,
          ceil_div(weight.n, rows),
          ceil_div(weight.k, columns),
          format.is_microscaled() ? ceil_div(weight.k, format.scales.group) : 0};
}

}  // namespace hotgemm
