#include "quantized.h"

#include <cuda_fp8.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <numeric>

// The one private header that these tests include: the C API takes packed weights, but does not make them.
#include "kernels/packed_layout.h"

namespace hotgemm::test {
namespace {

class Packer {
 public:
  Packer(const Case& c, Random& random, Values& values)
      : case_(c),
        how_(c.quantization),
        layout_(packed_layout(quantized_format(how_.format, c.dtype), c.n, c.k, how_.group_size, how_.reordered != 0)),
        random_(random),
        values_(values) {}

  void pack() {
    values_.packed_weight.assign(layout_.bytes, std::byte{0});
    const std::vector<int32_t> order = draw_order();
    std::vector<uint32_t> entries(layout_.scale_rows * layout_.scale_pitch);
    for (int64_t row = 0; row < case_.n; ++row) {
      for (int64_t k = 0; k < case_.k; ++k) {
        uint32_t& entry = entries[scale_index(row, k)];
        if (entry == 0) entry = draw_entry();
        const int steps = draw_code(row, k) - static_cast<int>(entry & kZeroPointMask);
        values_.weight[row * case_.k + order[k]] =
            static_cast<float>(steps) * std::bit_cast<float>(entry & ~kZeroPointMask);
      }
    }
    put(layout_.scales_offset, std::span(entries));
    if (how_.reordered != 0) put(layout_.order_offset, std::span(order));
  }

 private:
  template <class T>
  void put(int64_t offset, std::span<T> part) {
    std::ranges::copy(std::as_bytes(part), values_.packed_weight.begin() + offset);
  }

  std::vector<int32_t> draw_order() {
    std::vector<int32_t> order(case_.k);
    std::iota(order.begin(), order.end(), 0);
    for (int i = 1; how_.reordered != 0 && i < case_.k; ++i) std::swap(order[i], order[random_.between(0, i)]);
    return order;
  }

  [[nodiscard]] int64_t scale_index(int64_t row, int64_t k) const {
    if (how_.format == HOTGEMM_FP8_BLOCK) return row / kScaleBlock * layout_.scale_pitch + k / kScaleBlock;
    return (how_.group_size != 0 ? k / how_.group_size : 0) * layout_.scale_pitch + row;
  }

  uint32_t draw_entry() {
    const int exponent = random_.between(-4, -2) - (how_.format == HOTGEMM_INT8 ? 3 : 0);
    return std::bit_cast<uint32_t>(std::ldexp(1.0F, exponent)) |
           (how_.format == HOTGEMM_INT4 ? random_.between(0, 16) : 0);
  }

  // Stores a code, and returns the integer that it means.
  int draw_code(int64_t row, int64_t k) {
    const auto store = [&](int bits, int pattern) {
      const int64_t bit = bits == 8 ? 8 * k : code_bit(bits, k);
      values_.packed_weight[row * layout_.row_bytes + bit / 8] |=
          static_cast<std::byte>((pattern & ((1 << bits) - 1)) << bit % 8);
    };
    int code = 0;
    switch (how_.format) {
      case HOTGEMM_INT4:
        code = random_.between(0, 15);
        store(4, code);
        break;
      case HOTGEMM_TERNARY:
        code = random_.between(-1, 1);
        store(2, code);
        break;
      case HOTGEMM_INT8:
        code = random_.between(-31, 31);
        store(8, code);
        break;
      default:
        code = random_.between(-3, 3);
        store(8, __nv_cvt_float_to_fp8(static_cast<float>(code), __NV_SATFINITE, __NV_E4M3));
    }
    return code;
  }

  const Case& case_;
  const hotgemm_quantization how_;
  const PackedLayout layout_;
  Random& random_;
  Values& values_;
};

void make_x_exact(const Case& c, Random& random, Values& values) {
  const int format = c.quantization.format;
  const float largest_code = format == HOTGEMM_TERNARY || format == HOTGEMM_INT8 ? 127 : 448;
  const int64_t group = format == HOTGEMM_FP8_BLOCK ? kScaleBlock : c.k;
  for (int64_t first = 0; first < c.k; first += group) {
    const int64_t end = std::min(first + group, c.k);
    const int64_t peak = random.between(static_cast<int>(first), static_cast<int>(end) - 1);
    if (c.norm_gain) values.norm_gain[peak] = 1;
    for (int64_t row = 0; row < c.m; ++row) {
      values.x[row * c.k + peak] = random.among({largest_code, -largest_code});
      const float scale = std::ldexp(1.0F, random.between(-5, -3));
      for (int64_t k = first; k < end; ++k) values.x[row * c.k + k] *= scale;
    }
  }
}

}  // namespace

void draw_quantized(const Case& c, Random& random, Values& values) {
  Packer(c, random, values).pack();
  if (c.quantization.format != HOTGEMM_INT4) make_x_exact(c, random, values);
}

}  // namespace hotgemm::test
