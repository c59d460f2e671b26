// wgmma: a warpgroup multiplies 64 rows by up to 256 columns over 32 bytes of K, asynchronously.
#pragma once

#include <hotgemm/ptx/target.cuh>

namespace hotgemm::ptx {

HOTGEMM_DEVICE bool has_wgmma() { return HOTGEMM_ON_HOPPER(true ||) false; }

// Comes between any other access to the accumulators and the next wgmma.
HOTGEMM_DEVICE void wgmma_fence() { HOTGEMM_HOPPER_ONLY(asm volatile("wgmma.fence.sync.aligned;" :: : "memory")); }
HOTGEMM_DEVICE void wgmma_commit() {
  HOTGEMM_HOPPER_ONLY(asm volatile("wgmma.commit_group.sync.aligned;" :: : "memory"));
}

// Waits until at most `kPending` of this warp's committed groups are unfinished.
template <int kPending>
HOTGEMM_DEVICE void wgmma_wait() {
  HOTGEMM_HOPPER_ONLY(asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory"));
}

// No instruction: keeps the compiler from moving a use of this register across a wgmma fence or wait.
HOTGEMM_DEVICE void pin(float& value) { asm volatile("" : "+f"(value)::"memory"); }
HOTGEMM_DEVICE void pin(int& value) { asm volatile("" : "+r"(value)::"memory"); }

// d = a * b + (accumulate ? d : 0), where d[i] is the fragment of columns 8i to 8i + 7. b is a descriptor of shared
// memory, and a is another or a fragment in registers, which must not change until the wgmma has been waited for.
// Only 16-bit operands can be transposed, that is, MN-major.
// clang-format off
#define HOTGEMM_FRAGMENT(kind, i) kind(d[i][0]), kind(d[i][1]), kind(d[i][2]), kind(d[i][3])
#define HOTGEMM_WGMMA(flag, instruction, outputs, ...)                                                               \
  HOTGEMM_HOPPER_ONLY(asm volatile("{.reg .pred p; setp.ne.b32 p, " flag ", 0; wgmma.mma_async.sync.aligned."        \
                                   instruction ";}" : outputs : "r"(int{accumulate}), "l"(b), __VA_ARGS__))
#define HOTGEMM_FROM_SHARED "l"(a), "n"(int{kTransposeA}), "n"(int{kTransposeB})
#define HOTGEMM_FROM_REGISTERS "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w)

// Two overloads for each width. The build writes the list of widths, with the operand numbers that each one needs.
#define HOTGEMM_WIDTH(n, d_, flag, b_, a0, a1, a2, a3, SUMS)                                                         \
  template <class T, bool kTransposeA = false, bool kTransposeB = false>                                             \
  HOTGEMM_DEVICE void wgmma(SumOf<T> (&d)[(n) / 8][4], uint64_t a, uint64_t b, bool accumulate) {                    \
    static_assert(sizeof(T) == 2 || !(kTransposeA || kTransposeB));                                                  \
    if constexpr (std::is_same_v<T, f16>) {                                                                          \
      HOTGEMM_WGMMA(flag, "m64n" #n "k16.f32.f16.f16 " d_ "," a0 "," b_ ",p,1,1," a1 "," a2, SUMS("+f"),             \
                    HOTGEMM_FROM_SHARED);                                                                            \
    } else if constexpr (std::is_same_v<T, bf16>) {                                                                  \
      HOTGEMM_WGMMA(flag, "m64n" #n "k16.f32.bf16.bf16 " d_ "," a0 "," b_ ",p,1,1," a1 "," a2, SUMS("+f"),           \
                    HOTGEMM_FROM_SHARED);                                                                            \
    } else if constexpr (std::is_same_v<T, tf32>) {                                                                  \
      HOTGEMM_WGMMA(flag, "m64n" #n "k8.f32.tf32.tf32 " d_ "," a0 "," b_ ",p,1,1", SUMS("+f"), "l"(a));              \
    } else if constexpr (std::is_same_v<T, e4m3>) {                                                                  \
      HOTGEMM_WGMMA(flag, "m64n" #n "k32.f32.e4m3.e4m3 " d_ "," a0 "," b_ ",p,1,1", SUMS("+f"), "l"(a));             \
    } else {                                                                                                         \
      HOTGEMM_WGMMA(flag, "m64n" #n "k32.s32.s8.s8 " d_ "," a0 "," b_ ",p", SUMS("+r"), "l"(a));                     \
    }                                                                                                                \
  }                                                                                                                  \
  template <class T>                                                                                                 \
  HOTGEMM_DEVICE void wgmma(SumOf<T> (&d)[(n) / 8][4], const uint4& a, uint64_t b, bool accumulate) {                \
    if constexpr (std::is_same_v<T, f16>) {                                                                          \
      HOTGEMM_WGMMA(flag, "m64n" #n "k16.f32.f16.f16 " d_ ",{" a0 "," a1 "," a2 "," a3 "}," b_ ",p,1,1,0",           \
                    SUMS("+f"), HOTGEMM_FROM_REGISTERS);                                                             \
    } else if constexpr (std::is_same_v<T, bf16>) {                                                                  \
      HOTGEMM_WGMMA(flag, "m64n" #n "k16.f32.bf16.bf16 " d_ ",{" a0 "," a1 "," a2 "," a3 "}," b_ ",p,1,1,0",         \
                    SUMS("+f"), HOTGEMM_FROM_REGISTERS);                                                             \
    } else if constexpr (std::is_same_v<T, tf32>) {                                                                  \
      HOTGEMM_WGMMA(flag, "m64n" #n "k8.f32.tf32.tf32 " d_ ",{" a0 "," a1 "," a2 "," a3 "}," b_ ",p,1,1",            \
                    SUMS("+f"), HOTGEMM_FROM_REGISTERS);                                                             \
    } else {                                                                                                         \
      static_assert(std::is_same_v<T, int8_t>);                                                                      \
      HOTGEMM_WGMMA(flag, "m64n" #n "k32.s32.s8.s8 " d_ ",{" a0 "," a1 "," a2 "," a3 "}," b_ ",p", SUMS("+r"),       \
                    HOTGEMM_FROM_REGISTERS);                                                                         \
    }                                                                                                                \
  }
#include <hotgemm/ptx/wgmma_widths.inc>
// clang-format on

#undef HOTGEMM_WIDTH
#undef HOTGEMM_FROM_REGISTERS
#undef HOTGEMM_FROM_SHARED
#undef HOTGEMM_WGMMA
#undef HOTGEMM_FRAGMENT

}  // namespace hotgemm::ptx
