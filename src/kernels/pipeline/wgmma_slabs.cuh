// What the ways of multiplying a step with wgmma have in common.
#pragma once

#include <hotgemm/tile/accumulator.cuh>

#include "kernels/pipeline/mainloop.cuh"

namespace hotgemm {

// A thread that has read a stage with ordinary loads calls this before the stage is released, since TMA overwrites it
// through the async proxy. It belongs where wgmmas are running, and ahead of global loads, for which it would wait.
// Where nothing is multicast, the producer can fence instead: see TmaProducer. It does so in a grouped product, and for
// the block scales of x.
template <class F>
HOTGEMM_DEVICE void fence_stage_reads() {
  if (!kIsStacked<F>) ptx::fence_async_proxy();
}

template <int kValue>
using Constant = std::integral_constant<int, kValue>;

// Calls f with a constant: the width of the wgmmas for a tile of so many tokens. Most experts' last tile is far from
// full, so a wide grouped tile has loops for every 32. One of 64 has two more where arithmetic, not DRAM, sets its
// pace.
template <class F, int kTokens, class Function>
HOTGEMM_DEVICE void with_width(int tokens, Function f) {
  if constexpr (kIsStacked<F> && kTokens > 64) {
    if (tokens <= 64) return tokens <= 32 ? f(Constant<32>{}) : f(Constant<64>{});
    if constexpr (kTokens > 96) {
      if (tokens <= 96) return f(Constant<96>{});
    }
    if constexpr (kTokens > 128) {
      if (tokens <= 128) return f(Constant<128>{});
    }
  }
  if constexpr (kIsStacked<F> && kTokens == 64 && F::format().is_quantized()) {
    if (tokens <= 48) return tokens <= 32 ? f(Constant<32>{}) : f(Constant<48>{});
  }
  f(Constant<kTokens>{});
}

// The accumulators of the first kWidth tokens.
template <int kWidth, class S, int kTokens>
HOTGEMM_DEVICE auto& first_tokens(Accumulator<S, kTokens>& sums) {
  return reinterpret_cast<Accumulator<S, kWidth>&>(sums);
}

template <class T, Major kA = Major::kK, Major kB = Major::kK, class S>
HOTGEMM_DEVICE void multiply_slabs(S& sums, SharedAddress a_slab, SharedAddress b_slab, bool accumulate) {
  const Descriptor<kA> a(a_slab);
  const Descriptor<kB> b(b_slab);
#pragma unroll
  for (int i = 0; i < kMmasPerSlab; ++i) {
    ptx::wgmma<T, kA == Major::kMn, kB == Major::kMn>(sums.fragments, a[i], b[i], accumulate || i > 0);
  }
}

}  // namespace hotgemm
