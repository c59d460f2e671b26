// Conversions between fp32 and narrower types. In a pair, the first value takes the low half.
#pragma once

#include <cuda_fp8.h>

#include <hotgemm/ptx/target.cuh>

namespace hotgemm::ptx {

HOTGEMM_DEVICE uint32_t bits_of(float value) { return __float_as_uint(value); }
HOTGEMM_DEVICE float float_of(uint32_t bits) { return __uint_as_float(bits); }

// Rounds to nearest, ties to even.
template <class T>
HOTGEMM_DEVICE uint32_t round_pair(float low, float high) {
  uint32_t pair;
  if constexpr (std::is_same_v<T, f16>) {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  }
  return pair;
}

template <class T>
HOTGEMM_DEVICE float widen(uint16_t bits) {
  if constexpr (std::is_same_v<T, f16>) {
    return __half2float(__ushort_as_half(bits));
  } else {
    return float_of(uint32_t{bits} << 16);
  }
}

// Rounds to nearest, ties to even, and saturates at 448. The result has 16 bits.
HOTGEMM_DEVICE uint32_t round_pair_to_e4m3(float low, float high) {
  return __nv_cvt_float2_to_fp8x2({low, high}, __NV_SATFINITE, __NV_E4M3);
}

// Two E4M3 values as a pair of fp16, which is exact.
HOTGEMM_DEVICE uint32_t e4m3_pair_to_f16(uint16_t pair) {
  const __half2_raw both = __nv_cvt_fp8x2_to_halfraw2(pair, __NV_E4M3);
  return both.x | uint32_t{both.y} << 16;
}

// Rounds to nearest, ties to even. NaN gives 0.
HOTGEMM_DEVICE int round_to_int(float value) { return __float2int_rn(value); }

// Rounds to nearest, ties away from zero.
HOTGEMM_DEVICE uint32_t round_to_tf32(uint32_t bits) {
  uint32_t rounded;
  asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(rounded) : "f"(float_of(bits)));
  return rounded;
}

}  // namespace hotgemm::ptx
