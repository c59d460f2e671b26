// The frame of the prefill kernels: one block an SM goes through tile after tile, so that the next tile's operands load
// while this one's results leave. Two warpgroups multiply, and a third holds the loaders.
#pragma once

#include "kernels/pipeline/producer.cuh"

namespace hotgemm {

// A block's way through the output. Called with f, it calls f(tile, whether it is the block's last) for each tile.
class TileWalk {
 public:
  HOTGEMM_DEVICE explicit TileWalk(const PersistentParams& p)
      : p_(p), place_(p.cluster.divide(ptx::block_index())), member_(p.order.member(place_.remainder)) {}

  [[nodiscard]] HOTGEMM_DEVICE MulticastGroup multicast() const { return {p_.mainloop.share, 0, 1, member_}; }

  template <class F>
  HOTGEMM_DEVICE void operator()(F f) const {
    const int clusters = p_.cluster.divide(ptx::grid_blocks()).quotient;
    int unit = place_.quotient;  // no grid has more clusters than there are units
#pragma unroll 1
    do {
      f(p_.order.at(unit, member_), unit + clusters >= p_.order.units);
      unit += clusters;
    } while (unit < p_.order.units);
  }

 private:
  const PersistentParams& p_;
  const Divisor::Result place_;  // the block's cluster, and its rank there
  const Member member_;
};

// The two warpgroups call consume(group, ring, sharers, for_each_tile), once the previous kernel has ended.
// Everything waits for the first load, so they set up the ring while the loaders go straight to their own code.
template <Format kFormat, int kTokens, class Consume>
HOTGEMM_DEVICE void run_persistent_block(const PersistentParams& p, Consume consume) {
  constexpr int kProducers = producer_warps(kFormat), kConsumerWarps = 4 * kPersistentGroups;
  constexpr int kRingForProducers = 4, kRingForConsumers = 5;  // named barriers
  const int warp = warp_index();

  if (const int producer = warp - kConsumerWarps; producer >= 0) {
    if (producer < kProducers && ptx::elect_one()) prefetch_maps(p, producer);
    ptx::shrink_registers<24>();
    const TileWalk walk(p);
    const Ring ring = ring_of(p.mainloop);
    sync_multicast_group(p.mainloop, [] { ptx::sync_threads(kRingForProducers, kPersistentThreads); });
    if (producer < kProducers && ptx::elect_one()) {
      run_producer<kFormat, kTokens>(producer, p, ring, walk.multicast(), {0, p.mainloop.steps}, walk);
    }
    return;
  }

  Ring ring = ring_of(p.mainloop);
  ring.initialize(kProducers, kConsumerWarps * p.mainloop.share, kConsumerWarps);
  sync_multicast_group(p.mainloop, [] {
    ptx::arrive_threads(kRingForProducers, kPersistentThreads);
    ptx::sync_threads(kRingForConsumers, kConsumerWarps * kWarpThreads);
  });
  if (p.mainloop.early_trigger) ptx::let_next_grid_start();
  ptx::grow_registers<240>();
  const TileWalk walk(p);
  ptx::wait_for_previous_grid();
  ptx::let_next_grid_start();
  consume(warp / 4, ring, walk.multicast(), walk);
}

// Holds the second warpgroup back near the end of a tile, until the first has issued its last step. Each then has the
// tensor cores to itself while the other finishes its results.
HOTGEMM_DEVICE void stagger(const MainloopParams& mainloop, int group, int steps_issued) {
  constexpr int kBarrier = 3, kThreads = kPersistentGroups * kWarpgroupThreads;
  if (steps_issued != mainloop.steps - group * lesser(mainloop.stages - 1, 3)) return;
  if (mainloop.steps <= mainloop.stages)
    return;  // a ring that holds a whole tile would let the first arrive twice in a row
  group == 0 ? ptx::arrive_threads(kBarrier, kThreads) : ptx::sync_threads(kBarrier, kThreads);
}

// After the last tile nothing is left to load, so each warpgroup takes a stage for its results, as a loader would.
HOTGEMM_DEVICE SharedAddress idle_stage(Ring ring, int group) {
  if (group == 1) ring.advance();
  ring.wait_until_empty();
  return ring.stage();
}

// Other tiles' results leave through the shared memory behind the ring.
HOTGEMM_DEVICE SharedAddress staging_base(const MainloopParams& mainloop) {
  return ptx::shared_base() + kHeaderBytes + mainloop.stages * mainloop.step_bytes;
}

}  // namespace hotgemm
