// The private layout of a quantized weight: one buffer that holds codes, then scales, then the order of K.
#pragma once

#include <hotgemm/hotgemm.h>

#include "formats/format.h"

namespace hotgemm {

constexpr int kScaleBlock = 128;  // the side of a block that shares a scale, in fp8_block

// An int4 group's entry is its fp32 scale, whose lowest bits give way to the zero point. A 16-bit scale loses nothing.
constexpr uint32_t kZeroPointMask = 31;

// Codes: n rows of `row_bytes`, padded with zeros to whole steps. 8-bit codes are in their natural order.
//   For the others see `code_bit`.
//   An int4 code is unsigned, and a ternary one is -1, 0 or 1 in two's complement.
// Scales, of four bytes each, in `scale_rows` rows of `scale_pitch`, padded with zeros:
//   int4: [group][weight row]    fp8_block: [block of weight rows][block of K]    others: [0][weight row]
// Order, if the weight is reordered: k values of int32. Column j of the codes multiplies column order[j] of x.
struct PackedLayout {
  int64_t row_bytes, scale_rows, scale_pitch;
  int64_t scales_offset, order_offset, bytes;
};

HOTGEMM_CONSTEXPR PackedLayout packed_layout(Format format, int64_t n, int64_t k, int group_size, bool reordered) {
  const Geometry step = geometry(format);
  const int64_t steps = ceil_div(k, step.step_k);
  PackedLayout layout{steps * step.weight_bytes(), 1, round_up(n, 4), 0, 0, 0};
  if (is_int4(format) && group_size != 0) layout.scale_rows = steps * step.step_k / group_size;
  if (format == Format::kFp8Block) {
    layout.scale_rows = ceil_div(n, kScaleBlock);
    layout.scale_pitch = steps;
  }
  layout.scales_offset = round_up(n * layout.row_bytes, 256);
  layout.order_offset = round_up(layout.scales_offset + layout.scale_rows * layout.scale_pitch * 4, 256);
  layout.bytes = layout.order_offset + (reordered ? 4 * k : 0);
  return layout;
}

// Where in its row the code of column k starts, for codes of 4 or 2 bits. Sixteen bytes hold two mmas' worth of a row.
// ldmatrix hands word t of them to lane t of a quad, and one mask on that word yields one register of the A fragment.
HOTGEMM_CONSTEXPR int64_t code_bit(int bits, int64_t k) {
  const int per_register = 8 / bits;
  const int64_t element = k % per_register;
  const int64_t word = k / per_register % 4;
  const int64_t fragment_register = k / per_register / 4 % 4;
  return k / per_register / 16 * 128 + word * 32 + element * 4 * bits + fragment_register * bits;
}

// The kernels' format for a quantized weight and activations of this dtype.
constexpr Format quantized_format(int weight_format, int dtype) {
  switch (weight_format) {
    case HOTGEMM_INT4:
      return dtype == HOTGEMM_BF16 ? Format::kInt4Bf16 : Format::kInt4F16;
    case HOTGEMM_TERNARY:
      return Format::kTernary;
    case HOTGEMM_INT8:
      return Format::kInt8;
    case HOTGEMM_FP8:
      return Format::kFp8;
    default:
      return Format::kFp8Block;
  }
}

}  // namespace hotgemm
