// The operand formats, and how much of each operand one step along K takes.
#pragma once

#include <hotgemm/tile/numbers.h>

namespace hotgemm {

enum class Format : uint8_t { kF16, kBf16, kTf32, kF32, kInt4F16, kInt4Bf16, kTernary, kInt8, kFp8, kFp8Block };

// What x must be turned into before the product.
enum class Activations : uint8_t { kUnchanged, kInt8, kFp8, kFp8Block };

struct Geometry {
  int step_k;            // elements of K in a step
  int weight_slabs;      // in a step
  int weight_row_bytes;  // of one slab; x's are always 128
  int x_slabs;
  Activations activations;

  [[nodiscard]] HOTGEMM_CONSTEXPR int weight_bytes() const { return weight_slabs * weight_row_bytes; }
  [[nodiscard]] HOTGEMM_CONSTEXPR int x_bytes() const { return x_slabs * 128; }
};

HOTGEMM_CONSTEXPR Geometry geometry(Format format) {
  switch (format) {
    case Format::kTf32:
      return {32, 1, 128, 1, Activations::kUnchanged};
    case Format::kF32:
      return {64, 3, 128, 3, Activations::kUnchanged};
    case Format::kInt4F16:
    case Format::kInt4Bf16:
      return {128, 1, 64, 2, Activations::kUnchanged};
    case Format::kTernary:
      return {256, 1, 64, 2, Activations::kInt8};
    case Format::kInt8:
      return {128, 1, 128, 1, Activations::kInt8};
    case Format::kFp8:
      return {128, 1, 128, 1, Activations::kFp8};
    case Format::kFp8Block:
      return {128, 1, 128, 1, Activations::kFp8Block};
    default:
      return {64, 1, 128, 1, Activations::kUnchanged};
  }
}

HOTGEMM_CONSTEXPR bool is_16_bit(Format format) { return format == Format::kF16 || format == Format::kBf16; }
HOTGEMM_CONSTEXPR bool is_quantized(Format format) { return format >= Format::kInt4F16; }
HOTGEMM_CONSTEXPR bool is_int4(Format format) { return format == Format::kInt4F16 || format == Format::kInt4Bf16; }

// The weight goes through registers, where it is decoded.
HOTGEMM_CONSTEXPR bool is_dequantized(Format format) { return is_int4(format) || format == Format::kTernary; }

// Each step's sums are added up outside the tensor cores, whose own additions drop low bits.
HOTGEMM_CONSTEXPR bool is_promoted(Format format) {
  return format == Format::kF32 || format == Format::kFp8 || format == Format::kFp8Block;
}

// One scale for each weight row and one for each token, which the epilogue applies.
HOTGEMM_CONSTEXPR bool has_outer_scales(Format format) {
  return format == Format::kTernary || format == Format::kInt8 || format == Format::kFp8;
}

// Scales that change along K, and travel through the ring: the weight's for int4, and x's for fp8 in blocks.
HOTGEMM_CONSTEXPR bool has_inner_scales(Format format) { return is_int4(format) || format == Format::kFp8Block; }

}  // namespace hotgemm
