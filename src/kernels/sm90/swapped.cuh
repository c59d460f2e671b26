// The swapped family, for up to a few hundred tokens. It swaps A and B: the weight takes wgmma's 64-row side, so that
// a tile is only as wide as there are tokens. The chip is filled by splitting K across a cluster.
//
//                   K:  block 0 of the cluster  |  block 1
//                      +-----+-----+-----+-----+-----+-----+-----+-----+       +--------+
//     64 rows, wg 0, 2 |  0  |  2  |  0  |  2  |  0  |  2  |  0  |  2  |       |        |
//                      +-----+-----+-----+-----+-----+-----+-----+-----+   ->  |  tile  |
//     64 rows, wg 1, 3 |  1  |  3  |  1  |  3  |  1  |  3  |  1  |  3  |       |        |
//                      +-----+-----+-----+-----+-----+-----+-----+-----+       +--------+
//                       which warpgroup takes each step                         kTokens
#pragma once

#include "kernels/pipeline/gather.cuh"
#include "kernels/pipeline/wgmma_steps.cuh"
#include "kernels/sm90/swapped_block.cuh"

namespace hotgemm {

HOTGEMM_CONSTEXPR int swapped_max_threads(const Format& format, int tokens, bool grouped) {
  return swapped_max_warpgroups(format, tokens, grouped) * kWarpgroupThreads + producer_warps(format) * kWarpThreads;
}

template <class F, int kTokens>
__global__ void __launch_bounds__(swapped_max_threads(F::format(), kTokens, kIsStacked<F>), 1)
    swapped(const __grid_constant__ SwappedParams p) {
  const SwappedBlock<F, kTokens, kSplitK | kMulticast> block(p);
  const int producer = block.producer();
  if (uses_tma<F>(producer) && ptx::elect_one()) prefetch_maps(p, producer);
  if constexpr (!kIsStacked<F>) {
    if (producer < 0)
      prefetch_first_steps<F::format().step().weight_bytes()>(p, block.scheduler, block.consumer_threads());
  }
  block.set_up(kIsStacked<F> ? gathering_arrivals(F::format(), 1) : producer_warps(F::format()));

  if (producer >= 0) {
    if constexpr (!kIsStacked<F>) {
      if (ptx::elect_one()) run_tma_producer<F>(producer, p, block.ring, block.scheduler);
    } else if (producer == kXOperand) {
      GatheringProducer<F, SlabsOfX<F>, kTokens>(p).run(block.ring, block.scheduler);
    } else if (ptx::elect_one()) {
      produce_weight<F, F::format().step().weight_slabs>(producer, p, block.ring, block.scheduler);
    }
    return block.end_producer();
  }

  WgmmaMainloop<F, 1, kTokens> mainloop(block.context(), block.scheduler.multicast());
  constexpr bool kHasSpareRegisters = !F::format().is_promoted() && !(kIsStacked<F> && F::format().is_microscaled());
  block.template consume<kHasSpareRegisters>(mainloop, [](const auto& scales) { scales.fetch(); });
}

}  // namespace hotgemm
