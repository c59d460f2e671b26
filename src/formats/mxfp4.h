// E2M1 weights with a power of two for each 32, times 16-bit x.
#pragma once

#include "formats/format.h"

namespace hotgemm {

template <class T>
struct Mxfp4 {
  static HOTGEMM_CONSTEXPR Format format() {
    constexpr bool kHalf = std::is_same_v<T, f16>;
    return {kHalf ? "mxfp4f16" : "mxfp4bf16",
            HOTGEMM_MXFP4,
            {4, 190},
            {true, InnerScales::kGroups, 32, 1, 0, true},
            kHalf ? XType::kF16 : XType::kBf16};
  }
  struct Quantizer;
  class Dequantizer;
};

struct Mxfp4F16 : Mxfp4<f16> {};
struct Mxfp4Bf16 : Mxfp4<bf16> {};

}  // namespace hotgemm

#ifdef HOTGEMM_DEVICE_CODE
#include "formats/e2m1.cuh"

namespace hotgemm {

// The least scale under which no weight is clipped.
template <class T>
struct Mxfp4<T>::Quantizer {
  static HOTGEMM_DEVICE void quantize(const WeightGroup& row) {
    row.for_each_block(32, [](const WeightGroup::Block& block) {
      const uint32_t bits = ptx::bits_of(block.largest_magnitude);
      const int byte = greater(static_cast<int>(bits >> 23) - ((bits & 0x7FFFFF) > 0x400000 ? 1 : 2), 0);
      const float scale = ptx::float_of(byte != 0 ? byte << 23 : 1 << 22);
      block.write([&](float w) { return round_to_e2m1(in_steps(w, scale)); }, block.is_finite ? byte : 0xFF);
    });
  }
};

// Scales span far more than fp16's range, so a row's largest is factored out for the epilogue to apply. What is packed
// is each scale's exponent, raised until that largest is 254. In fp16, blocks down to 2^-24 of it stay exact.
template <class T>
class Mxfp4<T>::Dequantizer : public E2m1Dequantizer<T, 32> {
 public:
  Dequantizer() = default;
  explicit HOTGEMM_DEVICE Dequantizer(uint32_t entry)
      : E2m1Dequantizer<T, 32>(multipliers(entry, 0), multipliers(entry, 1)) {}

  // `largest` is the largest of the row's plain scales. 255 is NaN.
  static HOTGEMM_DEVICE uint32_t row_scale(uint32_t largest) {
    return largest == 0xFF ? 0x7FC00000 : (greater(largest, 2U) - 1) << 23;
  }
  static HOTGEMM_DEVICE uint32_t scale_to_packed(uint32_t scale, uint32_t row) { return scale + raise(row); }
  static HOTGEMM_DEVICE uint32_t scale_from_packed(uint32_t scale, uint32_t row) { return scale - raise(row); }

 private:
  static HOTGEMM_DEVICE uint32_t raise(uint32_t row_scale) { return 253 - lesser(row_scale >> 23, 253U); }

  // An fp16's exponent is 224 less, and not below 0. Subnormal fp16 values add up like their bits.
  static HOTGEMM_DEVICE uint32_t multipliers(uint32_t entry, int first_byte) {
    const uint32_t exponents = ptx::permute_bytes(entry, 0, 0x4240 + 0x101 * first_byte);
    if (std::is_same_v<T, bf16>) return exponents << 7;
    return ptx::add_pair_saturated(exponents, 224 * kBothHalves | kSigns) << 10;
  }
};

}  // namespace hotgemm
#endif
