// What the formats share whose weight is (code - zero point) * scale. A packed entry is a group's fp32 scale, whose
// lowest bits give way to the zero point. A 16-bit scale loses nothing by that.
#pragma once

#include "formats/dequantize.cuh"
#include "kernels/weights/group.cuh"

namespace hotgemm {

// The codes span the group's weights and zero. The scale is a 16-bit number, so products use it as it is.
template <int kBits>
struct AffineQuantizer {
  static HOTGEMM_DEVICE void quantize(const WeightGroup& group) {
    constexpr int kTop = (1 << kBits) - 1;
    const float below = group.largest([](float w) { return -w; });
    const float least_scale = group.largest([](float w) { return w; }) / kTop + below / kTop;
    const int narrow = group.dtype() == HOTGEMM_F16 ? HOTGEMM_F16 : HOTGEMM_BF16;
    const auto nearest = static_cast<uint16_t>(round_pair(least_scale, 0, narrow));
    const float scale = widen(widen(nearest, narrow) < least_scale ? nearest + 1 : nearest, narrow);

    // Rounding away from zero must not leave the dtype's range.
    const float largest_finite = widen(narrow == HOTGEMM_F16 ? 0x7BFF : 0x7F7F, narrow);
    const auto steps = [&](float w) {
      const int count = ptx::round_to_int(in_steps(w, scale));
      return fabsf(static_cast<float>(count) * scale) <= largest_finite ? count : count - clamped(count, -1, 1);
    };
    const int zero_point = lesser(steps(below), kTop);
    group.write_codes<kBits>([&](float w) { return clamped(steps(w) + zero_point, 0, kTop); });
    group.write_scale(scale + group.poison());
    group.write_zero_point(zero_point);
  }
};

// A code becomes a float in one of two ways. It is planted in the mantissa of a power of two, which is subtracted again
// with the zero point. Or, since a bf16's mantissa has no room for bit 7, the low byte is taken as it is: those 256
// values lie evenly from zero on, and a multiplication brings them up from among the subnormal ones.
template <class T>
class AffineDequantizer : public DequantizerDefaults {
 public:
  static constexpr bool kLeavesScale = true;

  AffineDequantizer() = default;
  explicit HOTGEMM_DEVICE AffineDequantizer(uint32_t scale)
      : scales_(ptx::round_pair<T>(ptx::float_of(scale), ptx::float_of(scale))) {}

  [[nodiscard]] HOTGEMM_DEVICE float scale() const { return ptx::widen<T>(static_cast<uint16_t>(scales_)); }
  [[nodiscard]] HOTGEMM_DEVICE uint32_t scaled(uint32_t pair) const { return multiply_pairs<T>(pair, scales_); }

 protected:
  // Each low byte of a bf16 pair, over 64, plus `offset`.
  static HOTGEMM_DEVICE uint32_t lift_bytes(uint32_t pair, uint32_t offset) {
    return ptx::fma_pair<bf16>(pair, 0x7F00 * kBothHalves, offset);
  }

 private:
  uint32_t scales_ = 0;
};

}  // namespace hotgemm
