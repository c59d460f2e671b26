// The tensor memory accelerator. Coordinates go from the innermost dimension outwards, one for each that the map has.
#pragma once

#include <hotgemm/ptx/target.cuh>

namespace hotgemm::ptx {

HOTGEMM_DEVICE void prefetch_tensor_map(const CUtensorMap& map) {
  HOTGEMM_NEEDS_SM90(asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory"));
}

// Copies one box, with zeros for what lies outside the tensor, and counts all of its bytes on the barrier. With
// .shared::cluster, sm_120 would get a call into the driver.
HOTGEMM_DEVICE void tma_load(SharedAddress to, const CUtensorMap& map, int3 at, SharedAddress barrier,
                             Eviction eviction) {
  HOTGEMM_NEEDS_SM90(asm volatile(
      "cp.async.bulk.tensor.3d.shared::cta.global.mbarrier::complete_tx::bytes.L2::cache_hint"
      " [%0], [%1, {%2, %3, %4}], [%5], %6;" ::"r"(to),
      "l"(&map), "r"(at.x), "r"(at.y), "r"(at.z), "r"(barrier), "l"(static_cast<uint64_t>(eviction)) : "memory"));
}

HOTGEMM_DEVICE void tma_load(SharedAddress to, const CUtensorMap& map, int4 at, SharedAddress barrier,
                             Eviction eviction) {
  HOTGEMM_NEEDS_SM90(
      asm volatile("cp.async.bulk.tensor.4d.shared::cta.global.mbarrier::complete_tx::bytes.L2::cache_hint"
                   " [%0], [%1, {%2, %3, %4, %5}], [%6], %7;" ::"r"(to),
                   "l"(&map), "r"(at.x), "r"(at.y), "r"(at.z), "r"(at.w), "r"(barrier),
                   "l"(static_cast<uint64_t>(eviction)) : "memory"));
}

// The same into every block whose rank has its bit in `ranks`, at the same addresses of tile and barrier.
HOTGEMM_DEVICE void tma_multicast(SharedAddress to, const CUtensorMap& map, int4 at, SharedAddress barrier,
                                  Eviction eviction, uint16_t ranks) {
  HOTGEMM_HOPPER_ONLY(asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster.L2::cache_hint"
      " [%0], [%1, {%2, %3, %4, %5}], [%6], %7, %8;" ::"r"(to),
      "l"(&map), "r"(at.x), "r"(at.y), "r"(at.z), "r"(at.w), "r"(barrier), "h"(ranks),
      "l"(static_cast<uint64_t>(eviction)) : "memory"));
}

// Writes the part of one box that lies inside the tensor.
HOTGEMM_DEVICE void tma_store(const CUtensorMap& map, int3 at, SharedAddress from) {
  HOTGEMM_NEEDS_SM90(
      asm volatile("cp.async.bulk.tensor.3d.global.shared::cta.bulk_group [%0, {%1, %2, %3}], [%4];" ::"l"(&map),
                   "r"(at.x), "r"(at.y), "r"(at.z), "r"(from) : "memory"));
}
HOTGEMM_DEVICE void tma_store_commit() {
  HOTGEMM_NEEDS_SM90(asm volatile("cp.async.bulk.commit_group;" :: : "memory"));
}

// Waits until at most `kPending` of this thread's committed groups still read shared memory.
template <int kPending>
HOTGEMM_DEVICE void tma_store_wait() {
  HOTGEMM_NEEDS_SM90(asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(kPending) : "memory"));
}

// Orders this thread's ordinary reads and writes of shared memory before TMA's and wgmma's, given a barrier after it.
HOTGEMM_DEVICE void fence_async_proxy() {
  HOTGEMM_NEEDS_SM90(asm volatile("fence.proxy.async.shared::cta;" :: : "memory"));
}

}  // namespace hotgemm::ptx
