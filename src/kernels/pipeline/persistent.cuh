// The frame of the prefill kernels: one block an SM goes through tile after tile, so that the next tile's operands load
// while this one's results leave. Two warpgroups consume, and a third holds the producers.
#pragma once

#include "kernels/pipeline/gather.cuh"
#include "kernels/pipeline/persistent.h"
#include "kernels/scheduler/dynamic.cuh"

namespace hotgemm {

// The two warpgroups call consume(warpgroup, ring, scheduler), once the previous kernel has ended.
// Everything waits for the first load, so they set up the ring while the producers go straight to their own code.
// A grouped tile multiplies only the runs of kRun tokens that it has.
template <class F, int kTokens, int kRun, class Consume>
HOTGEMM_DEVICE void run_persistent_block(const PersistentParams& p, Consume consume) {
  using Scheduler = std::conditional_t<kIsStacked<F>, DynamicScheduler<kTokens, kRun, false>,
                                       DenseScheduler<kPersistent | kMulticast>>;
  constexpr int kConsumerWarps = 4 * kPersistentGroups;
  constexpr int kArrivals = kIsStacked<F> ? gathering_arrivals(F::format(), 2) : producer_warps(F::format());
  constexpr int kProducerRegisters = kIsStacked<F> ? 40 : 24;
  const int warp = warp_index();

  if (const int producer = warp - kConsumerWarps; producer >= 0) {
    if (uses_tma<F>(producer) && ptx::elect_one()) prefetch_maps(p, producer);
    ptx::shrink_registers<kProducerRegisters>();
    const Scheduler scheduler(p.scheduler);
    const Ring ring = ring_of(p.mainloop);
    sync_multicast_group(scheduler.multicast(),
                         [] { ptx::sync_threads(kRingForProducersBarrier, kPersistentThreads); });
    if constexpr (!kIsStacked<F>) {
      if (uses_tma<F>(producer) && ptx::elect_one()) run_tma_producer<F>(producer, p, ring, scheduler);
    } else if (producer % 2 == kXOperand) {  // the spare warp takes half of x
      GatheringProducer<F, SlabsOfX<F>, kTokens, 2>(p, producer / 2).run(ring, scheduler);
    } else if (ptx::elect_one()) {
      constexpr int kSlabs = F::format().step().weight_slabs;
      if (producer == kScaleOperand) return produce_weight<F, kSlabs>(kScaleOperand, p, ring, scheduler);
      produce_weight<F, kSlabs>(kWeightOperand, p, ring, DynamicScheduler<kTokens, kRun, true>(p.scheduler, p.claimed));
    }
    return;
  }

  const Scheduler scheduler(p.scheduler);
  Ring ring = ring_of(p.mainloop);
  if constexpr (kIsStacked<F>) TileQueue().initialize(kConsumerWarps);
  ring.initialize(kArrivals, kConsumerWarps * scheduler.multicast().count, kConsumerWarps);
  sync_multicast_group(scheduler.multicast(), [] {
    ptx::arrive_threads(kRingForProducersBarrier, kPersistentThreads);
    ptx::sync_threads(kRingForConsumersBarrier, kConsumerWarps * kWarpThreads);
  });
  ptx::grow_registers<(504 - kProducerRegisters) / kPersistentGroups>();
  wait_and_trigger<F>(p.mainloop);
  consume(warp / 4, ring, scheduler);
}

// Holds the second warpgroup back near the end of a tile, until the first has issued its last step. Each then has the
// tensor cores to itself while the other finishes its results.
HOTGEMM_DEVICE void stagger(const MainloopParams& p, int warpgroup, int steps_issued) {
  constexpr int kThreads = kPersistentGroups * kWarpgroupThreads;
  if (steps_issued != p.steps - warpgroup * lesser(p.stages - 1, 3)) return;
  if (p.steps <= p.stages) return;  // a ring that holds a whole tile would let the first arrive twice in a row
  warpgroup == 0 ? ptx::arrive_threads(kStaggerBarrier, kThreads) : ptx::sync_threads(kStaggerBarrier, kThreads);
}

// After the last tile nothing is left to load, so each warpgroup waits for an empty stage and stages its results there.
HOTGEMM_DEVICE SharedAddress idle_stage(Ring ring, int warpgroup) {
  if (warpgroup == 1) ring.advance();
  ring.wait_until_empty();
  return ring.stage();
}

// Other tiles' results leave through the shared memory behind the ring.
HOTGEMM_DEVICE SharedAddress staging_base(const MainloopParams& p) {
  return ptx::shared_base() + kHeaderBytes + p.stages * p.step_bytes;
}

}  // namespace hotgemm
