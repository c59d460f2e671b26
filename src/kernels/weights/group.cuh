// The weights that share a scale, as a warp sees them while it quantizes them.
#pragma once

#include <hotgemm/tile/slab.cuh>

#include "kernels/element.cuh"
#include "kernels/weights/params.h"

namespace hotgemm {

HOTGEMM_DEVICE bool is_finite(float value) { return (ptx::bits_of(value) & 0x7FFFFFFF) < 0x7F800000; }
HOTGEMM_DEVICE float in_steps(float weight, float scale) { return is_finite(weight) && scale > 0 ? weight / scale : 0; }
HOTGEMM_DEVICE int clamped(int value, int least, int most) { return lesser(greater(value, least), most); }

class WeightGroup {
 public:
  // The weights of a row that share a scale of one byte. They are one lane's alone.
  struct Block {
    const QuantizeParams& p;
    int row, begin, end;
    int64_t index;
    float largest_magnitude;  // of the finite ones
    bool is_finite;

    template <class Encode>
    HOTGEMM_DEVICE void write(Encode encode, uint32_t scale) const {
      for (int k = begin; k < end; k += 2) write_byte<4>(p, row, k, end, encode);
      ptx::store_global(p.weight.block_scales + index, static_cast<uint8_t>(scale));
    }
  };

  HOTGEMM_DEVICE WeightGroup(const QuantizeParams& p, int64_t index) : p_(p), index_(index) {
    const int64_t row = index / p.plain.scale_columns * p.plain.group_rows;
    const int64_t column = index % p.plain.scale_columns * p.plain.group_columns;
    begin_ = {static_cast<int>(row), static_cast<int>(column)};
    end_ = {static_cast<int>(lesser(row + p.plain.group_rows, p.weight.n)),
            static_cast<int>(lesser(column + p.plain.group_columns, p.weight.k))};
  }

  [[nodiscard]] HOTGEMM_DEVICE int dtype() const { return p_.from.dtype; }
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

  [[nodiscard]] HOTGEMM_DEVICE float largest_magnitude() const {
    return largest([](float w) { return fabsf(w); });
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
        write_byte<kBits>(p_, row, k, end_.y, encode);
      }
    }
  }

  template <class Function>
  HOTGEMM_DEVICE void for_each_block(int size, Function f) const {
    const int row = begin_.x;
    for (int64_t column = lane_index(); column < p_.plain.block_scale_columns; column += kWarpThreads) {
      const auto first = static_cast<int>(column * size);
      Block block{p_, row, first, first + lesser(size, end_.y - first), row * p_.plain.block_scale_columns + column,
                  0,  true};
      for (int k = block.begin; k < block.end; ++k) {
        const float weight = load_element(p_.from, 0, row, k);
        block.is_finite = block.is_finite && is_finite(weight);
        if (is_finite(weight)) block.largest_magnitude = greater(block.largest_magnitude, fabsf(weight));
      }
      f(block);
    }
  }

  HOTGEMM_DEVICE void write_scale(float scale) const {
    if (lane_index() == 0) ptx::store_global(p_.weight.scales + index_, scale);
  }
  HOTGEMM_DEVICE void write_zero_point(int zero_point) const {
    if (lane_index() == 0) ptx::store_global(p_.weight.zero_points + index_, static_cast<uint8_t>(zero_point));
  }

 private:
  // The byte that starts with the code of column k.
  template <int kBits, class Encode>
  static HOTGEMM_DEVICE void write_byte(const QuantizeParams& p, int row, int k, int end, Encode encode) {
    constexpr int kPerByte = 8 / kBits;
    uint32_t codes = 0;
    for (int i = 0; i < kPerByte && k + i < end; ++i) {
      codes |= (encode(load_element(p.from, 0, row, k + i)) & ((1U << kBits) - 1)) << i * kBits;
    }
    ptx::store_global(p.weight.codes + row * p.plain.row_bytes + k / kPerByte, static_cast<uint8_t>(codes));
  }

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
  int64_t index_;
  int2 begin_{}, end_{};  // {row, column}
};

}  // namespace hotgemm
