// What the tensor cores multiply in each format, and how narrow codes become that.
#pragma once

#include <hotgemm/ptx.cuh>

#include "formats/format.h"
#include "formats/packed_layout.h"

namespace hotgemm {

template <Format kFormat>
struct Dequantizer;

template <class T>
struct Native {
  using Operand = T;
  static constexpr float kUnit = 1;  // what a sum of 1 is worth
};

// clang-format off
template <> struct Dequantizer<Format::kF16> : Native<f16> {};
template <> struct Dequantizer<Format::kBf16> : Native<bf16> {};
template <> struct Dequantizer<Format::kTf32> : Native<tf32> {};
template <> struct Dequantizer<Format::kF32> : Native<bf16> {};
template <> struct Dequantizer<Format::kInt8> : Native<int8_t> {};
template <> struct Dequantizer<Format::kFp8> : Native<e4m3> {};
template <> struct Dequantizer<Format::kFp8Block> : Native<e4m3> {};
// clang-format on

// Slabs i and j of an fp32 value's three bf16 terms multiply to a product of order i + j, which is worth this much.
HOTGEMM_CONSTEXPR float worth_of_order(int order) { return 1.0F / static_cast<float>(1 << 8 * order); }

// A code becomes a float by being planted in the mantissa of a power of two whose last place there is worth 1.
// Unless kScaled, decoding stops at code - zero point, and the caller scales the sums instead.
template <class T, bool kScaled = true>
class Int4 {
 public:
  using Operand = T;
  static constexpr float kUnit = 1;

  Int4() = default;
  explicit HOTGEMM_DEVICE Int4(uint32_t entry) {
    const float scale = ptx::float_of(entry & ~kZeroPointMask);
    scale_ = ptx::round_pair<T>(scale, scale);
    low_offset_ = (entry & kZeroPointMask) * kBoth + (kLowBase | kSigns);
    high_offset_ = (entry & kZeroPointMask) * (kBoth << 4) + (kHighBase | kSigns);
  }

  [[nodiscard]] HOTGEMM_DEVICE float scale() const { return ptx::widen<T>(static_cast<uint16_t>(scale_)); }

  [[nodiscard]] HOTGEMM_DEVICE uint4 dequantize(uint32_t word) const {
    return {low(word), high(word), low(word >> 8), high(word >> 8)};
  }

 private:
  static constexpr bool kHalf = std::is_same_v<T, f16>;
  static constexpr uint32_t kBoth = 0x10001, kSigns = 0x8000 * kBoth;
  static constexpr uint32_t kOne = (kHalf ? 0x3C00 : 0x3F80) * kBoth;
  static constexpr uint32_t kLowBase = (kHalf ? 0x6400 : 0x4300) * kBoth;  // 1024, or 128
  static constexpr uint32_t kHighBase = 0x5400 * kBoth;                    // 64: only fp16 has room for a second code

  [[nodiscard]] HOTGEMM_DEVICE uint32_t scaled(uint32_t planted, uint32_t offset) const {
    const uint32_t centred = ptx::fma_pair<T>(planted, kOne, offset);
    return kScaled ? ptx::fma_pair<T>(centred, scale_, kSigns) : centred;
  }
  [[nodiscard]] HOTGEMM_DEVICE uint32_t low(uint32_t word) const {
    return scaled(ptx::mask_or(word, 0x0F * kBoth, kLowBase), low_offset_);
  }
  [[nodiscard]] HOTGEMM_DEVICE uint32_t high(uint32_t word) const {
    return kHalf ? scaled(ptx::mask_or(word, 0xF0 * kBoth, kHighBase), high_offset_) : low(word >> 4);
  }

  uint32_t scale_ = 0, low_offset_ = 0, high_offset_ = 0;
};

// clang-format off
template <> struct Dequantizer<Format::kInt4F16> : Int4<f16> { using Int4::Int4; };
template <> struct Dequantizer<Format::kInt4Bf16> : Int4<bf16> { using Int4::Int4; };
// clang-format on

// A code in the top two bits of a byte is an int8 of 64 times its value, sign included.
template <>
struct Dequantizer<Format::kTernary> {
  using Operand = int8_t;
  static constexpr float kUnit = 1.0F / 64;

  [[nodiscard]] static HOTGEMM_DEVICE uint4 dequantize(uint32_t word) {
    constexpr uint32_t kTops = 0xC0C0C0C0;
    return {word << 6 & kTops, word << 4 & kTops, word << 2 & kTops, word & kTops};
  }
};

// The A fragments of two mmas, from one word of a lane's upper row and one of its lower row.
template <class C>
HOTGEMM_DEVICE void dequantize_fragments(uint4* fragments, const C (&rows)[2], uint32_t upper_word,
                                         uint32_t lower_word) {
  const uint4 upper = rows[0].dequantize(upper_word);
  const uint4 lower = rows[1].dequantize(lower_word);
  fragments[0] = {upper.x, lower.x, upper.y, lower.y};
  fragments[1] = {upper.z, lower.z, upper.w, lower.w};
}

// The sums of one octet, in the units of the product.
template <Format kFormat, class S>
HOTGEMM_DEVICE float4 to_floats(const S (&fragment)[4]) {
  const auto convert = [](S sum) { return static_cast<float>(sum) * Dequantizer<kFormat>::kUnit; };
  return {convert(fragment[0]), convert(fragment[1]), convert(fragment[2]), convert(fragment[3])};
}

}  // namespace hotgemm
