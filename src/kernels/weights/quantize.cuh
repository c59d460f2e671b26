// Quantizes a matrix to the plain form, a warp to each group of weights that share an fp32 scale.
// Each format's Python class does the same arithmetic for tensors on the CPU.
#pragma once

#include "kernels/weights/group.cuh"

namespace hotgemm {

template <class F>
__global__ void __launch_bounds__(kWeightThreads, 1) quantize(const __grid_constant__ QuantizeParams p) {
  constexpr int kWarps = kWeightThreads / kWarpThreads;
  const int64_t all_warps = int64_t{ptx::grid_blocks()} * kWarps;
  const int64_t groups = p.plain.scales(), all_groups = matrices_of(p.weight) * groups;
  for (int64_t i = int64_t{ptx::block_index()} * kWarps + warp_index(); i < all_groups; i += all_warps) {
    const QuantizeParams expert = p.of_expert(i / groups);
    F::Quantizer::quantize(WeightGroup(expert, i % groups));
  }
}

}  // namespace hotgemm
