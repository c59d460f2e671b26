// The ptx layer's CPU twin. It comes first on the include path, so the host compiler builds the kernels unchanged.
// The real layer documents each function. Every kernel includes this file, so its templates only forward.
#pragma once

#include <hotgemm/types.h>
#include <vector_functions.h>

#include <cmath>
#include <cstddef>
#include <cstring>

// CUDA's headers already drop __global__, __device__ and __grid_constant__ for a host compiler.
// NOLINTBEGIN(bugprone-reserved-identifier)
#define __launch_bounds__(...)
#define __noinline__
#undef __forceinline__
#define __forceinline__ inline
// NOLINTEND(bugprone-reserved-identifier)

namespace hotgemm::twin {

enum class Type : uint8_t { kF16, kBf16, kTf32, kE4m3, kInt8 };

template <class T>
struct TypeOf;
template <>
struct TypeOf<f16> : std::integral_constant<Type, Type::kF16> {};
template <>
struct TypeOf<bf16> : std::integral_constant<Type, Type::kBf16> {};
template <>
struct TypeOf<tf32> : std::integral_constant<Type, Type::kTf32> {};
template <>
struct TypeOf<e4m3> : std::integral_constant<Type, Type::kE4m3> {};
template <>
struct TypeOf<int8_t> : std::integral_constant<Type, Type::kInt8> {};

// What all the threads of a warpgroup must agree on in a wgmma.
struct WgmmaShape {
  Type type;
  int columns;
  uint64_t a, b;
  bool transpose_a, transpose_b, accumulate;
};

uint32_t fma_pair(Type type, uint32_t a, uint32_t b, uint32_t c);
uint32_t round_pair(Type type, float low, float high);
float widen(Type type, uint32_t bits);
void load_shared(void* value, SharedAddress from, size_t bytes, size_t alignment);
void store_shared(SharedAddress to, const void* value, size_t bytes, size_t alignment);
void load_global(void* value, const void* from, size_t bytes, size_t alignment);
void store_global(void* to, const void* value, size_t bytes, size_t alignment);
void copy_wait(int pending);
uint4 load_matrices(SharedAddress row, bool transpose);
void store_matrices(SharedAddress row, uint4 v, bool transpose);
void mma(Type type, void* d, uint4 a, uint2 b);
void set_registers(int registers, bool grow);
void tma_store_wait(int pending);
void wgmma(const WgmmaShape& shape, void* d, const uint4* a);
void wgmma_wait(int pending);

}  // namespace hotgemm::twin

namespace hotgemm::ptx {

// arithmetic.cuh
uint32_t mask_or(uint32_t value, uint32_t mask, uint32_t bits);
uint32_t select_bits(uint32_t mask, uint32_t chosen, uint32_t other);
uint32_t permute_bytes(uint32_t low, uint32_t high, uint32_t selector);
float fast_exp2(float value);
float fast_reciprocal(float value);
float fast_rsqrt(float value);

template <class T>
uint32_t fma_pair(uint32_t a, uint32_t b, uint32_t c) {
  return twin::fma_pair(twin::TypeOf<T>::value, a, b, c);
}
uint32_t add_pair_saturated(uint32_t a, uint32_t b);
template <int kHalf>
uint32_t repeat_half(uint32_t pair) {
  return (pair >> 16 * kHalf & 0xFFFF) * 0x10001;
}

// barrier.cuh
void barrier_init(SharedAddress barrier, int arrivals);
void fence_barrier_init();
void barrier_arrive(SharedAddress barrier);
void barrier_arrive(ClusterAddress barrier);
void barrier_expect(SharedAddress barrier, int bytes);
void barrier_wait(SharedAddress barrier, int parity);

// convert.cuh
uint32_t bits_of(float value);
float float_of(uint32_t bits);
uint32_t round_pair_to_e4m3(float low, float high);
uint32_t e4m3_pair_to_f16(uint16_t pair);
int round_to_int(float value);
uint32_t round_to_tf32(uint32_t bits);

template <class T>
uint32_t round_pair(float low, float high) {
  return twin::round_pair(twin::TypeOf<T>::value, low, high);
}
template <class T>
float widen(uint16_t bits) {
  return twin::widen(twin::TypeOf<T>::value, bits);
}

// memory.cuh
SharedAddress shared_base();
ClusterAddress in_block(SharedAddress address, int rank);
void store_async(ClusterAddress to, float4 value, ClusterAddress barrier);
int atomic_add_shared(SharedAddress to, int value);
int atomic_add_global(void* to, int value);
uint4 load_streaming(const void* from);
inline void prefetch_l2(const void* /*address*/) {}
void copy_async(SharedAddress to, const void* from, int bytes);
void copy_word_async(SharedAddress to, const void* from);
void copy_arrive(SharedAddress barrier);
void copy_commit();
uint32_t transpose_matrix(uint32_t pair);

template <class T>
T load_shared(SharedAddress from) {
  T value;
  twin::load_shared(&value, from, sizeof(T), alignof(T));
  return value;
}
template <class T>
void store_shared(SharedAddress to, T value) {
  twin::store_shared(to, &value, sizeof(T), alignof(T));
}
template <class T>
T load_global(const void* from) {
  T value;
  twin::load_global(&value, from, sizeof(T), alignof(T));
  return value;
}
template <class T>
T load_coherent(const void* from) {
  return load_global<T>(from);
}
template <class T>
void store_global(void* to, T value) {
  twin::store_global(to, &value, sizeof(T), alignof(T));
}
template <int kPending>
void copy_wait() {
  twin::copy_wait(kPending);
}
template <bool kTranspose>
uint4 load_matrices(SharedAddress row) {
  return twin::load_matrices(row, kTranspose);
}
template <bool kTranspose>
void store_matrices(SharedAddress row, uint4 v) {
  twin::store_matrices(row, v, kTranspose);
}

// mma.cuh
template <class T>
void mma(SumOf<T> (&d)[4], uint4 a, uint2 b) {
  static_assert(!std::is_same_v<T, e4m3>);
  twin::mma(twin::TypeOf<T>::value, d, a, b);
}
void mma_unsigned_a(int (&d)[4], uint4 a, uint2 b);

// thread.cuh
int thread_index();
int block_threads();
int block_index();
int grid_blocks();
int warp_uniform(int value);
float shuffle(float value, int lane);
int shuffle_int(int value, int lane);
float shuffle_xor(float value, int lane_mask);
uint32_t warp_max(uint32_t value);
bool elect_one();
void sync_warp();
void sync_block();
void sync_threads(int id, int threads);
void arrive_threads(int id, int threads);
void cluster_arrive();
void cluster_wait();
void wait_for_previous_grid();
void let_next_grid_start();

template <int kRegisters>
void shrink_registers() {
  twin::set_registers(kRegisters, false);
}
template <int kRegisters>
void grow_registers() {
  twin::set_registers(kRegisters, true);
}

// tma.cuh
void prefetch_tensor_map(const CUtensorMap& map);
void tma_load(SharedAddress to, const CUtensorMap& map, int3 at, SharedAddress barrier, Eviction eviction);
void tma_load(SharedAddress to, const CUtensorMap& map, int4 at, SharedAddress barrier, Eviction eviction);
void tma_multicast(SharedAddress to, const CUtensorMap& map, int4 at, SharedAddress barrier, Eviction eviction,
                   uint16_t ranks);
void tma_store(const CUtensorMap& map, int3 at, SharedAddress from);
void tma_store_commit();
void fence_async_proxy();

template <int kPending>
void tma_store_wait() {
  twin::tma_store_wait(kPending);
}

// wgmma.cuh
bool has_wgmma();
void wgmma_fence();
void wgmma_commit();
inline void pin(float& /*value*/) {}
inline void pin(int& /*value*/) {}

template <int kPending>
void wgmma_wait() {
  twin::wgmma_wait(kPending);
}
template <class T, bool kTransposeA = false, bool kTransposeB = false, int kFragments>
void wgmma(SumOf<T> (&d)[kFragments][4], uint64_t a, uint64_t b, bool accumulate) {
  static_assert(sizeof(T) == 2 || !(kTransposeA || kTransposeB));
  twin::wgmma({twin::TypeOf<T>::value, 8 * kFragments, a, b, kTransposeA, kTransposeB, accumulate}, d, nullptr);
}
template <class T, int kFragments>
void wgmma(SumOf<T> (&d)[kFragments][4], const uint4& a, uint64_t b, bool accumulate) {
  static_assert(!std::is_same_v<T, e4m3>);
  twin::wgmma({twin::TypeOf<T>::value, 8 * kFragments, 0, b, false, false, accumulate}, d, &a);
}

}  // namespace hotgemm::ptx
