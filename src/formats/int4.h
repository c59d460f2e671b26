// Unsigned 4-bit weights with a scale and a zero point for each group, times 16-bit x.
#pragma once

#include "formats/format.h"

namespace hotgemm {

template <class T>
struct Int4 {
  static HOTGEMM_CONSTEXPR Format format() {
    constexpr bool kHalf = std::is_same_v<T, f16>;
    return {kHalf ? "int4f16" : "int4bf16",
            HOTGEMM_INT4,
            {4, 150},
            {false, InnerScales::kGroups, 0, 4, 5},
            kHalf ? XType::kF16 : XType::kBf16};
  }
  struct Quantizer;
  class Dequantizer;
};

struct Int4F16 : Int4<f16> {};
struct Int4Bf16 : Int4<bf16> {};

}  // namespace hotgemm

#ifdef HOTGEMM_DEVICE_CODE
#include "formats/affine.cuh"

namespace hotgemm {

template <class T>
struct Int4<T>::Quantizer : AffineQuantizer<4> {};

// A code becomes a float by being planted in the mantissa of a power of two whose last place there is worth 1.
template <class T>
class Int4<T>::Dequantizer : public AffineDequantizer<T> {
 public:
  Dequantizer() = default;
  explicit HOTGEMM_DEVICE Dequantizer(uint32_t entry)
      : AffineDequantizer<T>(entry & ~kZeroPointMask),
        low_offset_((entry & kZeroPointMask) * kBothHalves + (kLowBase | kSigns)),
        high_offset_((entry & kZeroPointMask) * (kBothHalves << 4) + (kHighBase | kSigns)) {}

  [[nodiscard]] HOTGEMM_DEVICE uint2 registers(uint32_t word, int mma) const {
    word >>= mma % 2 * 8;
    return {low(word), high(word)};
  }

 private:
  static constexpr bool kHalf = std::is_same_v<T, f16>;
  static constexpr uint32_t kZeroPointMask = (1U << format().scales.zero_point_bits) - 1;
  static constexpr uint32_t kLowBase = (kHalf ? 0x6400 : 0x4300) * kBothHalves;  // 1024, or 128
  static constexpr uint32_t kHighBase = 0x5400 * kBothHalves;  // 64: only fp16 has room for a second code

  [[nodiscard]] HOTGEMM_DEVICE uint32_t low(uint32_t word) const {
    return add_pairs<T>(ptx::mask_or(word, 0x0F * kBothHalves, kLowBase), low_offset_);
  }
  [[nodiscard]] HOTGEMM_DEVICE uint32_t high(uint32_t word) const {
    return kHalf ? add_pairs<T>(ptx::mask_or(word, 0xF0 * kBothHalves, kHighBase), high_offset_) : low(word >> 4);
  }

  uint32_t low_offset_ = 0, high_offset_ = 0;
};

}  // namespace hotgemm
#endif
