// Where a thread is, and how warps, blocks, clusters and grids wait for each other. Grids are one-dimensional.
#pragma once

#include <hotgemm/ptx/target.cuh>

namespace hotgemm::ptx {

// Tells the compiler that division and remainder by a power of two need not mind the sign.
HOTGEMM_DEVICE int not_negative(int value) {
  __builtin_assume(value >= 0);
  return value;
}

HOTGEMM_DEVICE int thread_index() { return not_negative(static_cast<int>(threadIdx.x)); }
HOTGEMM_DEVICE int block_threads() { return not_negative(static_cast<int>(blockDim.x)); }
HOTGEMM_DEVICE int block_index() { return static_cast<int>(blockIdx.x); }
HOTGEMM_DEVICE int grid_blocks() { return static_cast<int>(gridDim.x); }

// Lane 0's value. It also tells the compiler that the whole warp agrees, which keeps the value in a uniform register.
HOTGEMM_DEVICE int warp_uniform(int value) { return __shfl_sync(~0U, value, 0); }

HOTGEMM_DEVICE float shuffle(float value, int lane) { return __shfl_sync(~0U, value, lane); }
HOTGEMM_DEVICE int shuffle_int(int value, int lane) { return __shfl_sync(~0U, value, lane); }
HOTGEMM_DEVICE float shuffle_xor(float value, int lane_mask) { return __shfl_xor_sync(~0U, value, lane_mask); }

// redux.sync: the largest value in the warp.
HOTGEMM_DEVICE uint32_t warp_max(uint32_t value) {
  asm volatile("redux.sync.max.u32 %0, %0, 0xffffffff;" : "+r"(value));
  return value;
}

// True in one lane of the warp, always the same one. The whole warp calls it.
HOTGEMM_DEVICE bool elect_one() {
  uint32_t elected = 0;
  HOTGEMM_NEEDS_SM90(asm volatile("{.reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p;}" : "=r"(elected)));
  return elected != 0;
}

HOTGEMM_DEVICE void sync_warp() { __syncwarp(); }
HOTGEMM_DEVICE void sync_block() { __syncthreads(); }

// Named barrier `id`, from 1 to 15, among `threads` threads in whole warps. All of them reach the same call.
HOTGEMM_DEVICE void sync_threads(int id, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(id), "r"(threads) : "memory");
}

// Counts towards such a barrier, and goes on without waiting.
HOTGEMM_DEVICE void arrive_threads(int id, int threads) {
  asm volatile("bar.arrive %0, %1;" ::"r"(id), "r"(threads) : "memory");
}

// The two halves of the barrier among all of a cluster's threads. It orders no memory access by itself.
HOTGEMM_DEVICE void cluster_arrive() {
  HOTGEMM_NEEDS_SM90(asm volatile("barrier.cluster.arrive.relaxed;" :: : "memory"));
}
HOTGEMM_DEVICE void cluster_wait() { HOTGEMM_NEEDS_SM90(asm volatile("barrier.cluster.wait;" :: : "memory")); }

// Programmatic dependent launch. A thread waits before it touches global memory that an earlier kernel may use, and no
// block exits without having waited. Before sm_90, kernels don't overlap and both do nothing.
HOTGEMM_DEVICE void wait_for_previous_grid() { HOTGEMM_FROM_SM90(asm volatile("griddepcontrol.wait;" :: : "memory")); }
HOTGEMM_DEVICE void let_next_grid_start() { HOTGEMM_FROM_SM90(asm volatile("griddepcontrol.launch_dependents;")); }

// A warpgroup gives registers back to the block's pool, or waits to take them from it.
template <int kRegisters>
HOTGEMM_DEVICE void shrink_registers() {
  HOTGEMM_HOPPER_ONLY(asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters)));
}
template <int kRegisters>
HOTGEMM_DEVICE void grow_registers() {
  HOTGEMM_HOPPER_ONLY(asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters)));
}

}  // namespace hotgemm::ptx
