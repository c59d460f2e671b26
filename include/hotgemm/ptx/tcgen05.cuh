// tcgen05: one thread has its block's tensor cores multiply into tensor memory, which is 128 lanes by 512 columns of
// 32 bits. An address there is lane * 65536 + column. No GPU has run this file, so <hotgemm/ptx.cuh> leaves it out.
#pragma once

#include <hotgemm/ptx/target.cuh>

#if defined(__CUDA_ARCH_FAMILY_SPECIFIC__) && __CUDA_ARCH_FAMILY_SPECIFIC__ / 100 == 10
#define HOTGEMM_WITH_TCGEN05(...) __VA_ARGS__
#define HOTGEMM_NEEDS_TCGEN05(...) __VA_ARGS__
#else
#define HOTGEMM_WITH_TCGEN05(...)
#define HOTGEMM_NEEDS_TCGEN05(...) __trap()
#endif

// NOLINTBEGIN(*-unused-parameter*): for other targets, these functions only trap.
namespace hotgemm::ptx {

// One whole warp calls each of these three. `columns` is a power of two from 32 to 512. The allocation blocks until
// they are free, and writes their address to shared memory.
HOTGEMM_DEVICE void tmem_allocate(SharedAddress result, int columns) {
  HOTGEMM_NEEDS_TCGEN05(asm volatile("tcgen05.alloc.cta_group::1.sync.aligned.shared::cta.b32 [%0], %1;" ::"r"(result),
                                     "r"(columns) : "memory"));
}
HOTGEMM_DEVICE void tmem_relinquish() {
  HOTGEMM_NEEDS_TCGEN05(asm volatile("tcgen05.relinquish_alloc_permit.cta_group::1.sync.aligned;" :: : "memory"));
}
HOTGEMM_DEVICE void tmem_free(uint32_t address, int columns) {
  HOTGEMM_NEEDS_TCGEN05(
      asm volatile("tcgen05.dealloc.cta_group::1.sync.aligned.b32 %0, %1;" ::"r"(address), "r"(columns) : "memory"));
}

// Starts d = a * b + (accumulate ? d : 0) over 16 of K, for 16-bit operands in shared memory.
HOTGEMM_DEVICE void tcgen05_mma(uint32_t d, uint64_t a, uint64_t b, uint32_t instruction, bool accumulate) {
  HOTGEMM_NEEDS_TCGEN05(asm volatile(
      "{.reg .pred p; setp.ne.b32 p, %4, 0; tcgen05.mma.cta_group::1.kind::f16 [%0], %1, %2, %3, p;}" ::"r"(d), "l"(a),
      "l"(b), "r"(instruction), "r"(int{accumulate}) : "memory"));
}

// Arrives at the mbarrier once all of this thread's earlier multiplications have finished.
HOTGEMM_DEVICE void tcgen05_commit(SharedAddress barrier) {
  HOTGEMM_NEEDS_TCGEN05(asm volatile(
      "tcgen05.commit.cta_group::1.mbarrier::arrive::one.shared::cluster.b64 [%0];" ::"r"(barrier) : "memory"));
}

// A barrier orders tcgen05 work only between these two: the first in the thread that has done some, and the second in
// the thread that goes on.
HOTGEMM_DEVICE void tcgen05_fence_before_sync() {
  HOTGEMM_NEEDS_TCGEN05(asm volatile("tcgen05.fence::before_thread_sync;" :: : "memory"));
}
HOTGEMM_DEVICE void tcgen05_fence_after_sync() {
  HOTGEMM_NEEDS_TCGEN05(asm volatile("tcgen05.fence::after_thread_sync;" :: : "memory"));
}

// A warp starts to read 16 lanes by 16 columns, as two of mma's n8 fragments. Warp w reaches only the 32 lanes from
// 32 (w % 4) on.
HOTGEMM_DEVICE void tmem_load(float (&d)[2][4], uint32_t address) {
  HOTGEMM_NEEDS_TCGEN05(
      asm volatile("tcgen05.ld.sync.aligned.16x256b.x2.b32 {%0, %1, %2, %3, %4, %5, %6, %7}, [%8];" : "=f"(d[0][0]),
                   "=f"(d[0][1]), "=f"(d[0][2]), "=f"(d[0][3]), "=f"(d[1][0]), "=f"(d[1][1]), "=f"(d[1][2]),
                   "=f"(d[1][3]) : "r"(address) : "memory"));
}
HOTGEMM_DEVICE void tmem_load_wait() {
  HOTGEMM_NEEDS_TCGEN05(asm volatile("tcgen05.wait::ld.sync.aligned;" :: : "memory"));
}

}  // namespace hotgemm::ptx
// NOLINTEND(*-unused-parameter*)
