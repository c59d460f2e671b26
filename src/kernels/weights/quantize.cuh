// Quantizes a matrix to the plain form. A warp takes each group of weights that share a scale.
// python/hotgemm/_quantized/rounding.py does the same arithmetic for tensors on the CPU.
#pragma once

#include <hotgemm/tile/slab.cuh>

#include "formats/plain_layout.h"
#include "kernels/element.cuh"

namespace hotgemm {

HOTGEMM_DEVICE bool is_finite(float value) { return (ptx::bits_of(value) & 0x7FFFFFFF) < 0x7F800000; }

class Group {
 public:
  HOTGEMM_DEVICE Group(const QuantizeParams& p, int64_t index) : p_(p) {
    const int64_t row = index / p.plain.scale_columns * p.plain.group_rows;
    const int64_t column = index % p.plain.scale_columns * p.plain.group_columns;
    begin_ = {static_cast<int>(row), static_cast<int>(column)};
    end_ = {static_cast<int>(lesser(row + p.plain.group_rows, p.weight.n)),
            static_cast<int>(lesser(column + p.plain.group_columns, p.weight.k))};
  }

  [[nodiscard]] HOTGEMM_DEVICE float columns() const { return static_cast<float>(end_.y - begin_.y); }

  // Both leave out weights that are not finite, and give every lane the answer. `largest` is at least 0.
  template <class Term>
  [[nodiscard]] HOTGEMM_DEVICE float sum(Term term) const {
    return reduce([&](float w) { return is_finite(w) ? term(w) : 0; }, [](float a, float b) { return a + b; });
  }
  template <class Term>
  [[nodiscard]] HOTGEMM_DEVICE float largest(Term term) const {
    return reduce([&](float w) { return is_finite(w) ? term(w) : 0; }, [](float a, float b) { return greater(a, b); });
  }

  // NaN if any weight is not finite, and otherwise 0.
  [[nodiscard]] HOTGEMM_DEVICE float poison() const {
    return reduce([](float w) { return w * 0; }, [](float a, float b) { return a + b; });
  }

  template <int kBits, class Encode>
  HOTGEMM_DEVICE void write_codes(Encode encode) const {
    constexpr int kPerByte = 8 / kBits;
    for (int row = begin_.x; row < end_.x; ++row) {
      for (int k = begin_.y + lane_index() * kPerByte; k < end_.y; k += kWarpThreads * kPerByte) {
        uint32_t codes = 0;
        for (int i = 0; i < kPerByte && k + i < end_.y; ++i) {
          codes |= (encode(load_element(p_.from, 0, row, k + i)) & ((1U << kBits) - 1)) << i * kBits;
        }
        ptx::store_global(p_.weight.codes + row * p_.plain.row_bytes + k / kPerByte, static_cast<uint8_t>(codes));
      }
    }
  }

 private:
  template <class Term, class Combine>
  [[nodiscard]] HOTGEMM_DEVICE float reduce(Term term, Combine combine) const {
    float result = 0;
    for (int row = begin_.x; row < end_.x; ++row) {
      for (int k = begin_.y + lane_index(); k < end_.y; k += kWarpThreads) {
        result = combine(result, term(load_element(p_.from, 0, row, k)));
      }
    }
    for (int distance = kWarpThreads / 2; distance > 0; distance /= 2) {
      result = combine(result, ptx::shuffle_xor(result, distance));
    }
    return result;
  }

  const QuantizeParams& p_;
  int2 begin_{}, end_{};  // {row, column}
};

struct GroupScale {
  float scale;
  int zero_point;
};

HOTGEMM_DEVICE float in_steps(float weight, float scale) { return is_finite(weight) && scale > 0 ? weight / scale : 0; }
HOTGEMM_DEVICE int clamped(int value, int least, int most) { return lesser(greater(value, least), most); }

// Fifteen steps span the group's weights and zero. The step is a 16-bit number, so products use it as it is.
HOTGEMM_DEVICE GroupScale quantize_int4(const Group& group, int dtype) {
  const float below = group.largest([](float w) { return -w; });
  const float least_scale = group.largest([](float w) { return w; }) / 15 + below / 15;
  const int narrow = dtype == HOTGEMM_F16 ? HOTGEMM_F16 : HOTGEMM_BF16;
  const auto nearest = static_cast<uint16_t>(round_pair(least_scale, 0, narrow));
  const float scale = widen(widen(nearest, narrow) < least_scale ? nearest + 1 : nearest, narrow);

  // Rounding away from zero must not leave the dtype's range.
  const float largest_finite = widen(narrow == HOTGEMM_F16 ? 0x7BFF : 0x7F7F, narrow);
  const auto steps = [&](float w) {
    const int count = ptx::round_to_int(in_steps(w, scale));
    return fabsf(static_cast<float>(count) * scale) <= largest_finite ? count : count - clamped(count, -1, 1);
  };
  const int zero_point = lesser(steps(below), 15);
  group.write_codes<4>([&](float w) { return clamped(steps(w) + zero_point, 0, 15); });
  return {scale + group.poison(), zero_point};
}

// The threshold of Ternary Weight Networks (Li et al., 2016). The scale is the mean of the magnitudes above it, which
// minimizes the squared error and leaves weights that are ternary already as they are.
HOTGEMM_DEVICE GroupScale quantize_ternary(const Group& group) {
  const float threshold = group.sum([](float w) { return fabsf(w); }) / group.columns() * 0.75F;
  const auto kept = [&](float w) { return is_finite(w) && fabsf(w) > threshold; };
  const float total = group.sum([&](float w) { return kept(w) ? fabsf(w) : 0; });
  const float count = group.sum([&](float w) { return kept(w) ? 1.0F : 0; });
  group.write_codes<2>([&](float w) { return (w > 0 ? 1 : -1) * static_cast<int>(kept(w)); });
  return {total / greater(count, 1.0F) + group.poison(), 0};
}

HOTGEMM_DEVICE GroupScale quantize_int8(const Group& group) {
  const float scale = group.largest([](float w) { return fabsf(w); }) / 127;
  group.write_codes<8>([&](float w) { return clamped(ptx::round_to_int(in_steps(w, scale)), -127, 127); });
  return {scale + group.poison(), 0};
}

// E4M3 has a NaN of its own, which keeps a bad weight from spoiling the other rows of its block.
HOTGEMM_DEVICE GroupScale quantize_fp8(const Group& group) {
  const float scale = group.largest([](float w) { return fabsf(w); }) / 448;
  group.write_codes<8>([&](float w) { return is_finite(w) ? ptx::round_pair_to_e4m3(in_steps(w, scale), 0) : 0x7F; });
  return {scale, 0};
}

// kFormat is HOTGEMM_FP8 for blocks too.
template <int kFormat>
__global__ void __launch_bounds__(kWeightThreads) quantize(const __grid_constant__ QuantizeParams p) {
  constexpr int kWarps = kWeightThreads / kWarpThreads;
  const int64_t all_warps = int64_t{ptx::grid_blocks()} * kWarps;
  for (int64_t i = int64_t{ptx::block_index()} * kWarps + warp_index(); i < p.plain.scales(); i += all_warps) {
    const Group group(p, i);
    GroupScale found{};
    if constexpr (kFormat == HOTGEMM_INT4) found = quantize_int4(group, p.from.dtype);
    if constexpr (kFormat == HOTGEMM_TERNARY) found = quantize_ternary(group);
    if constexpr (kFormat == HOTGEMM_INT8) found = quantize_int8(group);
    if constexpr (kFormat == HOTGEMM_FP8) found = quantize_fp8(group);
    if (lane_index() != 0) continue;
    ptx::store_global(p.weight.scales + i, found.scale);
    if (kFormat == HOTGEMM_INT4) ptx::store_global(p.weight.zero_points + i, static_cast<uint8_t>(found.zero_point));
  }
}

}  // namespace hotgemm
