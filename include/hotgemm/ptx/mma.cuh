// mma.sync: a warp multiplies 16 rows by 8 columns over 32 bytes of K, from registers.
#pragma once

#include <hotgemm/ptx/target.cuh>

namespace hotgemm::ptx {

#define HOTGEMM_MMA(shape_and_types, kind)                                                                   \
  asm("mma.sync.aligned." shape_and_types " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : kind(d[0]), kind(d[1]), kind(d[2]), kind(d[3])                                                       \
      : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b.x), "r"(b.y))

template <class T>
HOTGEMM_DEVICE void mma(SumOf<T> (&d)[4], uint4 a, uint2 b) {
  if constexpr (std::is_same_v<T, f16>) {
    HOTGEMM_MMA("m16n8k16.row.col.f32.f16.f16.f32", "+f");
  } else if constexpr (std::is_same_v<T, bf16>) {
    HOTGEMM_MMA("m16n8k16.row.col.f32.bf16.bf16.f32", "+f");
  } else if constexpr (std::is_same_v<T, tf32>) {
    HOTGEMM_MMA("m16n8k8.row.col.f32.tf32.tf32.f32", "+f");
  } else {
    static_assert(std::is_same_v<T, int8_t>);
    HOTGEMM_MMA("m16n8k32.row.col.s32.s8.s8.s32", "+r");
  }
}

// Unsigned bytes times signed ones.
HOTGEMM_DEVICE void mma_unsigned_a(int (&d)[4], uint4 a, uint2 b) {
  HOTGEMM_MMA("m16n8k32.row.col.s32.u8.s8.s32", "+r");
}

#undef HOTGEMM_MMA

}  // namespace hotgemm::ptx
