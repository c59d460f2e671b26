// The private layout of a quantized weight. Exported programs hold such bytes, so a format's layout never changes.
#pragma once

#include "formats/format.h"

namespace hotgemm {

// One buffer holds these, each aligned to 256 bytes and padded with zeros:
//   codes       n rows of `row_bytes`, in whole steps; see `code_bit`
//   entries     words that hold inner scales: [columns][row] for groups, and [block of rows][block of K] for blocks
//   row scales  one fp32 for each row
//   order       k values of int32, if the weight is reordered: column j of the codes multiplies column order[j] of x
// A stack of experts is such buffers in turn, each padded to 256 bytes.
struct PackedLayout {
  int64_t row_bytes, entry_rows, entry_pitch;
  int64_t entries_offset, row_scales_offset, order_offset, bytes;

  [[nodiscard]] HOTGEMM_CONSTEXPR int64_t expert_stride() const { return round_up(bytes, 256); }
  // No experts means one matrix.
  [[nodiscard]] HOTGEMM_CONSTEXPR int64_t bytes_of_all(int64_t experts) const {
    return experts != 0 ? experts * expert_stride() : bytes;
  }
};

// The packed entries that a row has in each step, or 0 for one a row. Scales of one byte come four to an entry.
constexpr int entries_per_step(const Format& format, int group_size) {
  if (!format.has_groups()) return 0;
  const int columns = format.takes_group_size() ? group_size : format.scales.group * (4 / format.scales.bytes);
  return columns != 0 ? format.step().step_k / columns : 0;
}

constexpr PackedLayout packed_layout(const Format& format, int64_t n, int64_t k, const hotgemm_quantization& how) {
  const int64_t steps = ceil_div(k, format.step().step_k);
  PackedLayout layout{steps * format.step().weight_bytes(), 0, round_up(n, 4), 0, 0, 0, 0};
  if (format.has_groups()) layout.entry_rows = greater<int64_t>(steps * entries_per_step(format, how.group_size), 1);
  if (format.has_blocks()) {
    layout.entry_rows = ceil_div(n, kScaleBlock);
    layout.entry_pitch = steps;
  }
  layout.entries_offset = round_up(n * layout.row_bytes, 256);
  layout.row_scales_offset = round_up(layout.entries_offset + 4 * layout.entry_rows * layout.entry_pitch, 256);
  layout.order_offset = round_up(layout.row_scales_offset + (format.scales.per_row ? 4 * n : 0), 256);
  layout.bytes = layout.order_offset + (how.reordered != 0 ? 4 * k : 0);
  return layout;
}

// Where in its row the code of column k starts. Codes that the tensor cores read keep their order. Of the others,
// ldmatrix hands word t of every 16 bytes to lane t of a quad, and one mask on it yields one register of A.
HOTGEMM_CONSTEXPR int64_t code_bit(const Format& format, int64_t k) {
  const int bits = format.weight.bits;
  if (!format.is_dequantized()) return k * bits;
  const int per_register = 32 / format.x_bits(), per_word = format.x_bits() / bits;
  const int64_t element = k % per_register, word = k / per_register % 4, place = k / per_register / 4 % per_word;
  return k * bits / 128 * 128 + word * 32 + element * format.x_bits() + place * bits;
}

}  // namespace hotgemm
