// Loads and stores that a thread issues for itself. Every address is aligned to the size of the access.
#pragma once

#include <hotgemm/ptx/target.cuh>

namespace hotgemm::ptx {

// The start of dynamic shared memory, aligned to 1024 bytes. Kernels declare no other shared memory.
HOTGEMM_DEVICE SharedAddress shared_base() {
  extern __shared__ __align__(1024) uint8_t dynamic_shared[];
  return static_cast<SharedAddress>(__cvta_generic_to_shared(dynamic_shared));
}

// The same address in the block of the cluster that has this rank.
HOTGEMM_DEVICE ClusterAddress in_block(SharedAddress address, int rank) {
  uint32_t mapped = 0;
  HOTGEMM_NEEDS_SM90(asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(mapped) : "r"(address), "r"(rank)));
  return ClusterAddress{mapped};
}

template <class T>
HOTGEMM_DEVICE T load_shared(SharedAddress from) {
  return *static_cast<const T*>(__cvta_shared_to_generic(from));
}

template <class T>
HOTGEMM_DEVICE void store_shared(SharedAddress to, T value) {
  *static_cast<T*>(__cvta_shared_to_generic(to)) = value;
}

// Returns the value before the addition.
HOTGEMM_DEVICE int atomic_add_shared(SharedAddress to, int value) {
  return atomicAdd(static_cast<int*>(__cvta_shared_to_generic(to)), value);
}

// The same in global memory, where it orders no other access.
HOTGEMM_DEVICE int atomic_add_global(void* to, int value) {
  int before = 0;
  // atomicAdd would first gather the warp's lanes.
  asm volatile("atom.relaxed.gpu.global.add.s32 %0, [%1], %2;" : "=r"(before) : "l"(to), "r"(value) : "memory");
  return before;
}

// Stores into a block of the cluster, and counts the 16 bytes on a barrier of that block once they have landed.
HOTGEMM_DEVICE void store_async(ClusterAddress to, float4 value, ClusterAddress barrier) {
  HOTGEMM_NEEDS_SM90(asm volatile(
      "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [%0], {%1, %2, %3, %4}, [%5];" ::"r"(
          static_cast<uint32_t>(to)),
      "f"(value.x), "f"(value.y), "f"(value.z), "f"(value.w), "r"(static_cast<uint32_t>(barrier)) : "memory"));
}

// This load avoids the read-only path (ld.global.nc), whose loads may move above `wait_for_previous_grid`.
template <class T>
HOTGEMM_DEVICE T load_global(const void* from) {
  __builtin_assume(__isGlobal(from));
  return *static_cast<const T*>(from);
}

// From L2. Before `wait_for_previous_grid`, L1 may still hold what an address had two kernels ago.
template <class T>
HOTGEMM_DEVICE T load_coherent(const void* from) {
  return __ldcg(static_cast<const T*>(from));
}

template <class T>
HOTGEMM_DEVICE void store_global(void* to, T value) {
  __builtin_assume(__isGlobal(to));
  *static_cast<T*>(to) = value;
}

// For bytes that are read once: they pass L1 by, and are the first to leave L2.
HOTGEMM_DEVICE uint4 load_streaming(const void* from) {
  uint4 v;
  asm volatile("ld.global.L1::no_allocate.L2::cache_hint.L2::128B.v4.u32 {%0, %1, %2, %3}, [%4], %5;"
               : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
               : "l"(from), "l"(static_cast<uint64_t>(Eviction::kFirst)));
  return v;
}

// Safe before `wait_for_previous_grid`, because L2 is coherent.
HOTGEMM_DEVICE void prefetch_l2(const void* address) { asm volatile("prefetch.global.L2 [%0];" ::"l"(address)); }

// cp.async: writes 16 bytes, of which the first `bytes` come from `from` and the rest are zero.
HOTGEMM_DEVICE void copy_async(SharedAddress to, const void* from, int bytes) {
  asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(to), "l"(from), "r"(bytes) : "memory");
}

// The same for four bytes.
HOTGEMM_DEVICE void copy_word_async(SharedAddress to, const void* from) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(to), "l"(from) : "memory");
}

// Arrives at the mbarrier once all of this thread's earlier copies have landed.
HOTGEMM_DEVICE void copy_arrive(SharedAddress barrier) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(barrier) : "memory");
}

HOTGEMM_DEVICE void copy_commit() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits until at most `kPending` of this thread's committed groups are unfinished.
template <int kPending>
HOTGEMM_DEVICE void copy_wait() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

// ldmatrix and stmatrix on four 8x8 matrices of 16-bit values. Lane l gives the address of row l % 8 of matrix l / 8.
template <bool kTranspose>
HOTGEMM_DEVICE uint4 load_matrices(SharedAddress row) {
  uint4 v;
  if constexpr (kTranspose) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
                 : "r"(row)
                 : "memory");
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
                 : "r"(row)
                 : "memory");
  }
  return v;
}

// movmatrix: transposes the 8x8 matrix of which each lane holds a pair, as ldmatrix leaves them.
HOTGEMM_DEVICE uint32_t transpose_matrix(uint32_t pair) {
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(pair));
  return pair;
}

template <bool kTranspose>
HOTGEMM_DEVICE void store_matrices(SharedAddress row, uint4 v) {
  if constexpr (kTranspose) {
    HOTGEMM_NEEDS_SM90(asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(row),
                                    "r"(v.x), "r"(v.y), "r"(v.z), "r"(v.w) : "memory"));
  } else {
    HOTGEMM_NEEDS_SM90(asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(row),
                                    "r"(v.x), "r"(v.y), "r"(v.z), "r"(v.w) : "memory"));
  }
}

}  // namespace hotgemm::ptx
