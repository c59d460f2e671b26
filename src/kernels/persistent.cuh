// The frame of the prefill kernels: one block an SM goes through tile after tile, so that the next tile's operands load
// while this one's results leave. Two warpgroups multiply, and a third holds the loaders.
#pragma once

#include "kernels/loader.cuh"

namespace hotgemm {

// The two warpgroups call consume(group, ring, sharers, for_each_tile), once the previous kernel has ended.
// for_each_tile(f) calls f(tile, whether it is the block's last).
template <Format kFormat, int kTokens, class Consume>
HOTGEMM_DEVICE void run_persistent_block(const PersistentParams& p, Consume consume) {
  constexpr int kLoaders = loader_warps(kFormat);
  const int warp = warp_index();
  const int loader = warp - 4 * kPersistentGroups;
  const bool loads = loader >= 0 && loader < kLoaders;
  if (loads && ptx::elect_one()) prefetch_maps(p, loader);

  const Divisor::Result place = p.cluster.divide(ptx::block_index());
  const int clusters = p.cluster.divide(ptx::grid_blocks()).quotient;
  const Sharers sharers{p.feed.share, 0, 1, p.order.member(place.remainder)};
  const auto for_each_tile = [&](auto f) {
#pragma unroll 1
    for (int unit = place.quotient; unit < p.order.units; unit += clusters) {
      f(p.order.at(unit, sharers.member), unit + clusters >= p.order.units);
    }
  };

  Ring ring = open_ring(p.feed, kLoaders, 4 * kPersistentGroups);
  ptx::let_next_grid_start();

  if (loader >= 0) {
    ptx::shrink_registers<24>();
    if (loads && ptx::elect_one()) {
      run_loader<kFormat, kTokens>(loader, p, ring, sharers, {0, p.feed.steps}, for_each_tile);
    }
  } else {
    ptx::grow_registers<240>();
    ptx::wait_for_previous_grid();
    consume(warp / 4, ring, sharers, for_each_tile);
  }
}

// Holds the second warpgroup back near the end of a tile, until the first has issued its last step. Each then has the
// tensor cores to itself while the other finishes its results.
HOTGEMM_DEVICE void stagger(const Feed& feed, int group, int steps_issued) {
  constexpr int kBarrier = 3, kThreads = kPersistentGroups * kWarpgroupThreads;
  if (steps_issued != feed.steps - group * lesser(feed.stages - 1, 3)) return;
  if (feed.steps <= feed.stages) return;  // a ring that holds a whole tile would let the first arrive twice in a row
  group == 0 ? ptx::arrive_threads(kBarrier, kThreads) : ptx::sync_threads(kBarrier, kThreads);
}

// After the last tile nothing is left to load, so each warpgroup takes a stage for its results, as a loader would.
HOTGEMM_DEVICE SharedAddress idle_stage(Ring ring, int group) {
  if (group == 1) ring.advance();
  ring.wait_until_empty();
  return ring.stage();
}

// Other tiles' results leave through the shared memory behind the ring.
HOTGEMM_DEVICE SharedAddress staging_base(const Feed& feed) {
  return ptx::shared_base() + kHeaderBytes + feed.stages * feed.step_bytes;
}

}  // namespace hotgemm
