// The swapped family, for up to a few hundred tokens: the weight takes wgmma's 64-row side, so that the tile is only as
// wide as there are tokens. One block does one tile, or one slice of a tile's K, and the chip is filled by splitting.
//
//   warpgroups   (row group, way): 64 rows each; ways take turns at the steps of a stage
//   then         one loader warp for each operand
#pragma once

#include "kernels/epilogue.cuh"
#include "kernels/inbox.cuh"
#include "kernels/warpgroup_product.cuh"

namespace hotgemm {

template <Format kFormat, int kTokens>
__global__ void __launch_bounds__(swapped_max_groups(kFormat, kTokens) * kWarpgroupThreads +
                                      loader_warps(kFormat) * kWarpThreads,
                                  1) swapped(const __grid_constant__ SwappedParams p) {
  constexpr int kLoaders = loader_warps(kFormat);
  const int warp = warp_index();
  const int consumer_warps = ptx::block_threads() / kWarpThreads - kLoaders;
  const int loader = warp - consumer_warps;
  if (loader >= 0 && ptx::elect_one()) ptx::prefetch_tensor_map(p.maps[loader]);

  const auto [unit, rank] = p.cluster.divide(ptx::block_index());
  const auto [member, slice] = p.split.divide(rank);
  const Tile tile = p.order.at(unit, member);
  const Sharers sharers{p.feed.share, slice, p.split.value(), member};
  const StepRange steps{p.split.divide(p.feed.steps * slice).quotient,
                        p.split.divide(p.feed.steps * (slice + 1)).quotient};
  const Inbox inbox{ptx::shared_base() + kHeaderBytes + p.inbox_offset,
                    kTokens / 8,
                    p.row_groups.value(),
                    p.ways,
                    p.split,
                    slice,
                    rank - slice};
  const bool split = p.split.value() > 1;
  const bool inbox_reuses_ring = p.inbox_offset == 0;

  if (split && loader == 1 && ptx::elect_one()) inbox.open(consumer_warps);
  Ring ring = open_ring(p.feed, kLoaders, consumer_warps);
  ptx::let_next_grid_start();
  // Sums may be sent once all have arrived here. Where the inbox is the ring, consumers arrive when they have left it.
  if (split && (loader >= 0 || !inbox_reuses_ring)) ptx::cluster_arrive();

  if (loader >= 0) {
    if (ptx::elect_one()) {
      Loader(p.feed, loader, p.maps[loader], sharers).load(ring, tile, steps);
      if (sharers.count > 1) ring.drain();
    }
    ptx::sync_warp();
    if (split) ptx::cluster_wait();
    return;
  }

  const auto [way, group] = p.row_groups.divide(warp / 4);
  const int row = group * kGroupRows;
  const int consumers = consumer_warps * kWarpThreads;
  ptx::wait_for_previous_grid();
  const Finisher<kFormat, kTokens <= 16 ? 1 : 4> finisher(p.epilogue, tile.batch, tile.row + row);
  const Patches patches = inbox.share_of(group, way, tile.token);

  WarpgroupProduct<kFormat, 1, kTokens> product(p.feed, p.epilogue.rows, sharers, row,
                                                p.row_groups.value() * kGroupRows);
  product.run(ring, tile, steps, {p.feed.depth, way, p.ways}, [] {});

  if (split) {
    if (inbox_reuses_ring) ptx::cluster_arrive();
    ptx::cluster_wait();
  } else if (inbox_reuses_ring) {
    ptx::sync_threads(1, consumers);
  }
  inbox.send<kTokens / 8>(row + warp % 4 * 16, way, [&](int octet) { return product.sums(0, octet); });
  ptx::sync_threads(1, consumers);
  inbox.wait();
  finisher.finish(patches);
}

}  // namespace hotgemm
