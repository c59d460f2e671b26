// The frame of the prefill kernels: one block an SM goes through tile after tile, so that the next tile's operands load
// while this one's results leave. Two warpgroups consume, and a third holds the producers.
#pragma once

#include "kernels/pipeline/persistent.h"
#include "kernels/pipeline/producer.cuh"
#include "kernels/scheduler/dense.cuh"

namespace hotgemm {

// The two warpgroups call consume(warpgroup, ring, scheduler), once the previous kernel has ended.
// Everything waits for the first load, so they set up the ring while the producers go straight to their own code.
template <class F, class Consume>
HOTGEMM_DEVICE void run_persistent_block(const PersistentParams& p, Consume consume) {
  using Scheduler = DenseScheduler<kPersistent | kMulticast>;
  constexpr int kProducers = producer_warps(F::format()), kConsumerWarps = 4 * kPersistentGroups;
  const int warp = warp_index();

  if (const int producer = warp - kConsumerWarps; producer >= 0) {
    if (producer < kProducers && ptx::elect_one()) prefetch_maps(p, producer);
    ptx::shrink_registers<24>();
    const Scheduler scheduler(p.scheduler);
    const Ring ring = ring_of(p.mainloop);
    sync_multicast_group(scheduler.multicast(),
                         [] { ptx::sync_threads(kRingForProducersBarrier, kPersistentThreads); });
    if (producer < kProducers && ptx::elect_one()) run_tma_producer<F>(producer, p, ring, scheduler);
    return;
  }

  const Scheduler scheduler(p.scheduler);
  Ring ring = ring_of(p.mainloop);
  ring.initialize(kProducers, kConsumerWarps * scheduler.multicast().count, kConsumerWarps);
  sync_multicast_group(scheduler.multicast(), [] {
    ptx::arrive_threads(kRingForProducersBarrier, kPersistentThreads);
    ptx::sync_threads(kRingForConsumersBarrier, kConsumerWarps * kWarpThreads);
  });
  if (p.mainloop.early_trigger) ptx::let_next_grid_start();
  ptx::grow_registers<240>();
  ptx::wait_for_previous_grid();
  ptx::let_next_grid_start();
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

// After the last tile nothing is left to load, so each warpgroup takes a stage for its results, as a producer would.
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
