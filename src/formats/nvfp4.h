// E2M1 weights with an E4M3 scale for each 16 and an fp32 one for each row, times 16-bit x.
#pragma once

#include "formats/format.h"

namespace hotgemm {

template <class T>
struct Nvfp4 {
  static HOTGEMM_CONSTEXPR Format format() {
    constexpr bool kHalf = std::is_same_v<T, f16>;
    return {kHalf ? "nvfp4f16" : "nvfp4bf16",
            HOTGEMM_NVFP4,
            {4, 210, 128},
            {true, InnerScales::kGroups, 16, 1},
            kHalf ? XType::kF16 : XType::kBf16};
  }
  struct Quantizer;
  class Dequantizer;
};

struct Nvfp4F16 : Nvfp4<f16> {};
struct Nvfp4Bf16 : Nvfp4<bf16> {};

}  // namespace hotgemm

#ifdef HOTGEMM_DEVICE_CODE
#include "formats/e2m1.cuh"

namespace hotgemm {

template <class T>
struct Nvfp4<T>::Quantizer {
  static HOTGEMM_DEVICE void quantize(const WeightGroup& row) {
    const float row_scale = row.largest_magnitude() / (6 * 448);
    row.for_each_block(16, [&](const WeightGroup::Block& block) {
      const uint32_t byte = ptx::round_pair_to_e4m3(in_steps(block.largest_magnitude / 6, row_scale), 0);
      const float scale = Dequantizer::magnitude_of(byte) * row_scale;
      block.write([&](float w) { return round_to_e2m1(in_steps(w, scale)); }, byte);
    });
    row.write_scale(row_scale + row.poison());
  }
};

// A packed scale is bits 7 to 14 of an fp16 with 128 times its value. None is subnormal there, so a shift makes a bf16
// of it too. Weights come out at 1/128 of their value, exactly. A scale's sign is packed into its codes.
template <class T>
class Nvfp4<T>::Dequantizer : public E2m1Dequantizer<T, 16> {
 public:
  static constexpr uint32_t kScaleSign = 0x80;

  Dequantizer() = default;
  explicit HOTGEMM_DEVICE Dequantizer(uint32_t entry)
      : E2m1Dequantizer<T, 16>(multipliers<0>(entry), multipliers<8>(entry)) {}

  static HOTGEMM_DEVICE float magnitude_of(uint32_t e4m3) {
    return ptx::widen<f16>(static_cast<uint16_t>((e4m3 & 0x7F) << 7)) * 256;
  }
  static HOTGEMM_DEVICE uint32_t scale_to_packed(uint32_t scale, uint32_t /*row*/) {
    return (scale & 0x7F) == 0x7F ? 0xFF : ptx::round_pair<f16>(magnitude_of(scale) * 128, 0) >> 7;
  }
  static HOTGEMM_DEVICE uint32_t scale_from_packed(uint32_t scale, uint32_t /*row*/) {
    return ptx::round_pair_to_e4m3(ptx::widen<f16>(static_cast<uint16_t>(scale << 7)) / 128, 0) & 0x7F;
  }

 private:
  // In bf16 a scale of zero comes out as 2^97. Taking that away is too little to change any other.
  template <int kBit>
  static HOTGEMM_DEVICE uint32_t multipliers(uint32_t entry) {
    constexpr int kTarget = std::is_same_v<T, f16> ? 7 : 4;
    constexpr uint32_t kMask = (0xFF << kTarget) * kBothHalves, kBias = 0x7000 * kBothHalves;
    const uint32_t moved = kBit == 0 ? entry << kTarget : entry >> (8 - kTarget);
    return std::is_same_v<T, f16> ? moved & kMask : add_pairs<T>(ptx::mask_or(moved, kMask, kBias), kBias | kSigns);
  }
};

}  // namespace hotgemm
#endif
