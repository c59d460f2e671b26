// The names that device code and the ptx layer share.
#pragma once

#include <cuda.h>
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <vector_types.h>

#include <cstdint>
#include <type_traits>

#define HOTGEMM_DEVICE __device__ __forceinline__

// Follows the parameters of a long lambda. A real call would serialize the wgmmas in it.
#define HOTGEMM_INLINE __attribute__((always_inline))

namespace hotgemm {

using f16 = __half;
using bf16 = __nv_bfloat16;

// An fp32 value of which the tensor cores read the top 19 bits.
struct tf32 {
  uint32_t bits;
};

// An 8-bit float with four bits of exponent, three of mantissa and no infinity.
struct e4m3 {
  uint8_t bits;
};

// What the tensor cores add products of T up in.
template <class T>
using SumOf = std::conditional_t<std::is_same_v<T, int8_t>, int, float>;

// A byte address in this block's shared memory.
using SharedAddress = uint32_t;

// A byte address in the shared memory of any block of the cluster.
enum class ClusterAddress : uint32_t {};

// How readily L2 gives up a line. The values are the fixed results of `createpolicy`.
enum class Eviction : uint64_t { kNormal = 0x1000000000000000, kFirst = 0x12F0000000000000 };

constexpr int kWarpThreads = 32;
constexpr int kWarpgroupThreads = 128;

}  // namespace hotgemm
