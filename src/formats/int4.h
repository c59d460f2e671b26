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
            {4, 150, kHalf ? 1.0F : 4.0F},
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

// The low and the high code of a byte are decoded where they are, which saves a shift.
template <class T>
class Int4<T>::Dequantizer : public AffineDequantizer<T> {
 public:
  Dequantizer() = default;
  explicit HOTGEMM_DEVICE Dequantizer(uint32_t entry)
      : AffineDequantizer<T>(entry & ~kZeroPointMask),
        zero_point_(static_cast<int>(entry & kZeroPointMask)),
        low_offset_((entry & kZeroPointMask) * kBothHalves + (kLowBase | kSigns)),
        high_offset_(kHalf ? (entry & kZeroPointMask) * (kBothHalves << 4) + (kHighBase | kSigns)
                           : add_pairs<T>(low_offset_, kLowBase)) {}

  [[nodiscard]] HOTGEMM_DEVICE int zero_point() const { return zero_point_; }

  [[nodiscard]] HOTGEMM_DEVICE uint2 registers(uint32_t word, int mma) const {
    word >>= mma % 2 * 8;
    return {add_pairs<T>(ptx::mask_or(word, 0x0F * kBothHalves, kLowBase), low_offset_), high(word)};
  }

 private:
  static constexpr bool kHalf = std::is_same_v<T, f16>;
  static constexpr uint32_t kZeroPointMask = (1U << format().scales.zero_point_bits) - 1;
  static constexpr uint32_t kLowBase = (kHalf ? 0x6400 : 0x4200) * kBothHalves;  // 1024, or 32 for a quarter of a code
  static constexpr uint32_t kHighBase = 0x5400 * kBothHalves;                    // 64

  [[nodiscard]] HOTGEMM_DEVICE uint32_t high(uint32_t word) const {
    if (!kHalf) return this->lift_bytes(word & 0xF0 * kBothHalves, high_offset_);
    return add_pairs<T>(ptx::mask_or(word, 0xF0 * kBothHalves, kHighBase), high_offset_);
  }

  int zero_point_ = 0;
  uint32_t low_offset_ = 0, high_offset_ = 0;
};

}  // namespace hotgemm
#endif
