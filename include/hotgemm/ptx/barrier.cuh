// mbarriers: eight bytes of shared memory that count arrivals and bytes, one phase after another.
#pragma once

#include <hotgemm/ptx/target.cuh>

namespace hotgemm::ptx {

HOTGEMM_DEVICE void barrier_init(SharedAddress barrier, int arrivals) {
  asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals) : "memory");
}

// With a block or cluster barrier after it, shows this thread's new mbarriers to TMA and to the cluster.
HOTGEMM_DEVICE void fence_barrier_init() {
  HOTGEMM_NEEDS_SM90(asm volatile("fence.mbarrier_init.release.cluster;" :: : "memory"));
}

HOTGEMM_DEVICE void barrier_arrive(SharedAddress barrier) {
  asm volatile("{.reg .b64 state; mbarrier.arrive.shared.b64 state, [%0];}" ::"r"(barrier) : "memory");
}

HOTGEMM_DEVICE void barrier_arrive(ClusterAddress barrier) {
  HOTGEMM_NEEDS_SM90(
      asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(static_cast<uint32_t>(barrier)) : "memory"));
}

// Arrives, and holds the phase open until `bytes` more have landed.
HOTGEMM_DEVICE void barrier_expect(SharedAddress barrier, int bytes) {
  HOTGEMM_NEEDS_SM90(
      asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes) : "memory"));
}

// Waits until the phase of this parity is over. On a new barrier, parity 1 already is.
HOTGEMM_DEVICE void barrier_wait(SharedAddress barrier, int parity) {
  uint32_t done = 0;
  for ([[maybe_unused]] int tries = 0; done == 0; ++tries) {
    HOTGEMM_NEEDS_SM90(asm volatile(
        "{.reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2; selp.u32 %0, 1, 0, p;}" : "=r"(
            done) : "r"(barrier),
        "r"(parity) : "memory"));
#ifdef HOTGEMM_BOUNDED_WAITS  // for development only: a slow kernel ahead of this one would trip it too
    if (tries > (1 << 20)) __trap();
#endif
  }
}

}  // namespace hotgemm::ptx
