// Unsigned 8-bit weights with a scale and a zero point for each group, times 16-bit x.
#pragma once

#include "formats/format.h"

namespace hotgemm {

template <class T>
struct Int8WeightOnly {
  static HOTGEMM_CONSTEXPR Format format() {
    constexpr bool kHalf = std::is_same_v<T, f16>;
    return {kHalf ? "int8weightonlyf16" : "int8weightonlybf16",
            HOTGEMM_INT8_WEIGHT_ONLY,
            {8, 150, kHalf ? 1.0F : 64.0F},
            {false, InnerScales::kGroups, 0, 4, 8},
            kHalf ? XType::kF16 : XType::kBf16};
  }
  struct Quantizer;
  class Dequantizer;
};

struct Int8WeightOnlyF16 : Int8WeightOnly<f16> {};
struct Int8WeightOnlyBf16 : Int8WeightOnly<bf16> {};

}  // namespace hotgemm

#ifdef HOTGEMM_DEVICE_CODE
#include "formats/affine.cuh"

namespace hotgemm {

template <class T>
struct Int8WeightOnly<T>::Quantizer : AffineQuantizer<8> {};

template <class T>
class Int8WeightOnly<T>::Dequantizer : public AffineDequantizer<T> {
 public:
  Dequantizer() = default;
  explicit HOTGEMM_DEVICE Dequantizer(uint32_t entry)
      : AffineDequantizer<T>(entry & ~0xFFU), offset_(code_of(bytes(entry, 0, 0), kSigns) ^ kSigns) {}

  [[nodiscard]] HOTGEMM_DEVICE uint2 registers(uint32_t word, int /*mma*/) const {
    return {code_of(bytes(word, 0, 2), offset_), code_of(bytes(word, 1, 3), offset_)};
  }

 private:
  static constexpr bool kHalf = std::is_same_v<T, f16>;

  // Two of a word's bytes as a pair: in fp16, planted in 1024.
  static HOTGEMM_DEVICE uint32_t bytes(uint32_t word, int first, int second) {
    return ptx::permute_bytes(word, kHalf ? 0x64 : 0, 0x4040 | first | second << 8);
  }
  static HOTGEMM_DEVICE uint32_t code_of(uint32_t pair, uint32_t offset) {
    return kHalf ? add_pairs<T>(pair, offset) : AffineDequantizer<T>::lift_bytes(pair, offset);
  }

  uint32_t offset_ = 0;
};

}  // namespace hotgemm
#endif
