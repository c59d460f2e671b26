// What the FP4 formats share: E2M1 codes, times a scale of one byte for each block of a row.
//
// A code's three low bits, moved to where a 16-bit float's exponent meets its mantissa, are its magnitude times 2^-14
// in fp16 and 2^-126 in bf16, subnormal one included. One multiplication undoes that and applies the scale.
#pragma once

#include "formats/dequantize.cuh"
#include "kernels/weights/group.cuh"

namespace hotgemm {

// The nearest code, the even one in a tie. The three terms are the ranges in which codes are 0.5, 1 and 2 apart.
HOTGEMM_DEVICE int round_to_e2m1(float value) {
  const float m = lesser(fabsf(value), 6.0F);
  const int magnitude =
      lesser(lesser(ptx::round_to_int(2 * m), ptx::round_to_int(m) + 2), ptx::round_to_int(m / 2) + 4);
  return magnitude | static_cast<int>(ptx::bits_of(value) >> 31 << 3);
}

// A format derives from it, and gives it the multipliers of an entry's even and odd bytes, as pairs.
template <class T, int kBlock>
class E2m1Dequantizer : public DequantizerDefaults {
 public:
  E2m1Dequantizer() = default;
  HOTGEMM_DEVICE E2m1Dequantizer(uint32_t even, uint32_t odd) : even_(even), odd_(odd) {}

  [[nodiscard]] HOTGEMM_DEVICE uint2 registers(uint32_t word, int mma) const {
    const int byte = 16 * mma / kBlock % 4;
    const uint32_t two = byte % 2 == 0 ? even_ : odd_;
    const uint32_t scale = byte < 2 ? ptx::repeat_half<0>(two) : ptx::repeat_half<1>(two);
    return {multiply_pairs<T>(pair_at(word, mma % 2 * 2), scale),
            multiply_pairs<T>(pair_at(word, mma % 2 * 2 + 1), scale)};
  }

  static HOTGEMM_DEVICE uint32_t to_packed(uint32_t word) {
    uint32_t packed = 0;
#pragma unroll
    for (int place = 0; place < 4; ++place) {
      packed |= (word >> 4 * place & 7 * kBothHalves) << magnitude_bit(place);
      packed |= (word >> (4 * place + 3) & kBothHalves) << sign_bit(place);
    }
    return packed;
  }

  static HOTGEMM_DEVICE uint32_t from_packed(uint32_t packed) {
    uint32_t word = 0;
#pragma unroll
    for (int place = 0; place < 4; ++place) {
      word |= (packed >> magnitude_bit(place) & 7 * kBothHalves) << 4 * place;
      word |= (packed >> sign_bit(place) & kBothHalves) << (4 * place + 3);
    }
    return word;
  }

 private:
  // In a packed half of a word, the first two codes have their signs as far above their magnitudes as a bf16 has.
  //
  //     15 14 13 12   11 10 9   8 7 6   5 4 3   2 1 0
  //     s0 s2 s3 s1     m3        m0      m1      m2
  static HOTGEMM_CONSTEXPR int magnitude_bit(int place) { return (18 - 3 * place) % 12; }
  static HOTGEMM_CONSTEXPR int sign_bit(int place) { return place == 1 ? 12 : 15 - greater(place - 1, 0); }

  static HOTGEMM_DEVICE uint32_t pair_at(uint32_t word, int place) {
    constexpr int kTarget = std::is_same_v<T, f16> ? 9 : 6;
    constexpr uint32_t kMagnitudes = (7 << kTarget) * kBothHalves;
    const int up = kTarget - magnitude_bit(place), sign_up = 15 - sign_bit(place);
    if (place < 2) {  // one shift and one selection bring both codes' magnitudes as near their signs as T has them
      const uint32_t both = up == sign_up ? word : ptx::select_bits(0x9000 * kBothHalves, word, word << (up - sign_up));
      return both << sign_up & (kMagnitudes | kSigns);
    }
    return ptx::mask_or(up >= 0 ? word << up : word >> -up, kMagnitudes, word << sign_up & kSigns);
  }

  uint32_t even_ = 0, odd_ = 0;
};

}  // namespace hotgemm
