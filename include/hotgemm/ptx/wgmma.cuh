// wgmma: a warpgroup multiplies 64 rows by up to 256 columns over 32 bytes of K, asynchronously.
#pragma once

#include <hotgemm/ptx/target.cuh>

namespace hotgemm::ptx {

// Comes between any other access to the accumulators and the next wgmma.
HOTGEMM_DEVICE void wgmma_fence() { HOTGEMM_HOPPER_ONLY(asm volatile("wgmma.fence.sync.aligned;" ::: "memory")); }
HOTGEMM_DEVICE void wgmma_commit() { HOTGEMM_HOPPER_ONLY(asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory")); }

// Waits until at most `kPending` of this warp's committed groups are unfinished.
template <int kPending>
HOTGEMM_DEVICE void wgmma_wait() {
  HOTGEMM_HOPPER_ONLY(asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory"));
}

// No instruction: keeps the compiler from moving a use of this register across a wgmma fence or wait.
HOTGEMM_DEVICE void pin(float& value) { asm volatile("" : "+f"(value)::"memory"); }

// d = a * b + (accumulate ? d : 0), where a and b are descriptors of shared memory, and d[i] is the fragment of columns
// 8i to 8i + 7. Only 16-bit operands can be transposed, that is, MN-major.
#define HOTGEMM_WGMMA(instruction, a_operand, b_operand, flag, tail, outputs)                                    \
  HOTGEMM_HOPPER_ONLY(asm volatile("{.reg .pred p; setp.ne.b32 p, " flag ", 0; wgmma.mma_async.sync.aligned."    \
                                   instruction ", " a_operand ", " b_operand ", p, 1, 1" tail ";}"               \
                                   : HOTGEMM_UNWRAP outputs                                                      \
                                   : "l"(a), "l"(b), "r"(int{accumulate}), "n"(int{kTransposeA}),                \
                                     "n"(int{kTransposeB})))
#define HOTGEMM_UNWRAP(...) __VA_ARGS__
#define HOTGEMM_FRAGMENT(i) "+f"(d[i][0]), "+f"(d[i][1]), "+f"(d[i][2]), "+f"(d[i][3])

// One overload for each width. The build writes the list of widths, with the operand numbers that each one needs.
#define HOTGEMM_WIDTH(n, registers, in0, in1, in2, in3, in4, outputs)                                           \
  template <class T, bool kTransposeA, bool kTransposeB>                                                        \
  HOTGEMM_DEVICE void wgmma(float (&d)[(n) / 8][4], uint64_t a, uint64_t b, bool accumulate) {                  \
    if constexpr (std::is_same_v<T, f16>) {                                                                     \
      HOTGEMM_WGMMA("m64n" #n "k16.f32.f16.f16 " registers, in0, in1, in2, ", " in3 ", " in4, outputs);         \
    } else if constexpr (std::is_same_v<T, bf16>) {                                                             \
      HOTGEMM_WGMMA("m64n" #n "k16.f32.bf16.bf16 " registers, in0, in1, in2, ", " in3 ", " in4, outputs);       \
    } else {                                                                                                    \
      static_assert(std::is_same_v<T, tf32> && !kTransposeA && !kTransposeB);                                   \
      HOTGEMM_WGMMA("m64n" #n "k8.f32.tf32.tf32 " registers, in0, in1, in2, "", outputs);                       \
    }                                                                                                           \
  }
#include <hotgemm/ptx/wgmma_widths.inc>

#undef HOTGEMM_WIDTH
#undef HOTGEMM_FRAGMENT
#undef HOTGEMM_UNWRAP
#undef HOTGEMM_WGMMA

}  // namespace hotgemm::ptx
