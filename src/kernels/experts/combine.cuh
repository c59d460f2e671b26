// Adds up each token's slots, in their order, and the residual. A warp takes 256 columns of one token.
#pragma once

#include <hotgemm/tile/slab.cuh>

#include "kernels/element.cuh"
#include "kernels/experts/params.h"
#include "kernels/warm_params.cuh"

namespace hotgemm {

// A lane's eight columns of a token. Lane j also knows the token's j-th slot.
template <class T>
class Combiner {
 public:
  // The routing is settled by now, so this may come before the wait for the previous kernel.
  HOTGEMM_DEVICE Combiner(const CombineParams& p, int64_t chunk)
      : p_(p),
        token_(static_cast<int>(chunk / p.chunks_per_token)),
        column_(static_cast<int>(chunk % p.chunks_per_token) * kCombineColumns + 8 * lane_index()),
        weight_(kept(address_of(p.weights, 0, token_, lane_index()))),
        residual_(kept(address_of(p.residual, 0, token_, column_))),
        out_(kept(address_of(p.out, 0, token_, column_))) {
    const int slot = lane_index();
    if (slot >= p.top_k) return;
    if (p.positions != nullptr) {
      position_ = ptx::load_coherent<int>(p.positions + (token_ * p.top_k + slot));
    } else if (load_expert(p.ids, 0, slot, p.experts) >= 0) {
      position_ = slot;
    }
  }

  HOTGEMM_DEVICE void run() {
    const uint32_t weight_bits = position_ >= 0 ? load_bits(weight_, p_.weights.dtype) : 0;
    const bool inside = column_ < p_.columns, adds = p_.residual.data != nullptr;
    const uint4 residual = inside && adds && p_.regular ? ptx::load_global<uint4>(residual_) : uint4{};
#pragma unroll 1
    for (int first = 0; first < p_.top_k; first += kBatch) {
      uint4 results[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const int position = ptx::shuffle_int(position_, first + i);
        const uint8_t* from = p_.results + position * p_.result_bytes + int64_t{2} * column_;
        results[i] = inside && position >= 0 ? ptx::load_global<uint4>(from) : uint4{};
      }
      const float weight = widen_bits(kept(weight_bits), p_.weights.dtype);
#pragma unroll
      for (int i = 0; i < kBatch; ++i) add(results[i], ptx::shuffle(weight, first + i));
    }
    if (!inside) return;
    if (p_.regular) {
      add(residual, 1);
      const auto pair = [&](int i) { return ptx::round_pair<T>(sums_[i], sums_[i + 1]); };
      return ptx::store_global(out_, uint4{pair(0), pair(2), pair(4), pair(6)});
    }
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      if (column_ + i >= p_.columns) break;
      const float addend = adds ? load_element(p_.residual, 0, token_, column_ + i) : 0;
      store_element(p_.out, token_, column_ + i, sums_[i] + addend);
    }
  }

 private:
  static constexpr int kBatch = 8;  // slots whose loads are in flight together

  HOTGEMM_DEVICE void add(const uint4& run, float weight) {
    const uint32_t words[4] = {run.x, run.y, run.z, run.w};
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      sums_[i] = fmaf(ptx::widen<T>(static_cast<uint16_t>(words[i / 2] >> i % 2 * 16)), weight, sums_[i]);
    }
  }

  const CombineParams& p_;
  const int token_, column_;
  const uint8_t *const weight_, *const residual_;
  uint8_t* const out_;
  int position_ = -1;
  float sums_[8] = {};
};

// The bound of six blocks leaves the compiler the registers to have a batch of slots in flight together.
template <class T>
__global__ void __launch_bounds__(kCombineWarps* kWarpThreads, 6) combine(const __grid_constant__ CombineParams p) {
  warm_params(p, p.results);
  const int64_t warps = int64_t{ptx::grid_blocks()} * kCombineWarps;
#pragma unroll 1
  for (int64_t chunk = int64_t{ptx::block_index()} * kCombineWarps + warp_index(); chunk < p.chunks; chunk += warps) {
    Combiner<T> combiner(p, chunk);
    ptx::wait_for_previous_grid();
    ptx::let_next_grid_start();
    combiner.run();
  }
}

}  // namespace hotgemm
