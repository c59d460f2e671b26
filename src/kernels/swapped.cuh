// The swapped family, for up to a few hundred tokens: the weight takes wgmma's 64-row side, so that the tile is only as
// wide as there are tokens. One block does one tile, or one slice of a tile's K, and the chip is filled by splitting.
//
// Each group of 64 rows has `crew` warpgroups. The first `ways` of them take turns at the steps, and all of them share
// the epilogue, which one warp to a scheduler would crawl through. Last comes a loader warp for each operand.
#pragma once

#include "kernels/epilogue.cuh"
#include "kernels/inbox.cuh"
#include "kernels/warpgroup_product.cuh"

namespace hotgemm {

HOTGEMM_CONSTEXPR int swapped_max_threads(Format format, int tokens) {
  // The compiler spends all the registers that this bound leaves it.
  if (is_narrow(format, tokens)) return 512 / narrow_registers(tokens) * kWarpgroupThreads;
  return swapped_max_groups(format, tokens) * kWarpgroupThreads + loader_warps(format) * kWarpThreads;
}

// The loader's first request waits for its tensor map, which takes a trip to DRAM. So the crews send for the weight's
// first steps meanwhile. Any more than these would stand in the way of the ring's own loads.
template <int kStepBytes>
HOTGEMM_DEVICE void prefetch_first_steps(const SwappedParams& p, const Tile& tile, int step, int threads) {
  constexpr int kLines = kStepBytes < 128 ? 2 : 4;
  const Operand& weight = p.weight;
  const int64_t byte = int64_t{step} * kStepBytes + ptx::thread_index() % kLines * 128;
  if (!weight.regular || byte >= weight.row_bytes) return;
#pragma unroll 1
  for (int row = ptx::thread_index() / kLines; row < p.rows; row += threads / kLines) {
    ptx::prefetch_l2(weight.row(tile.batch, p.epilogue.rows.in_weight(tile.row + row)) + byte);
  }
}

template <Format kFormat, int kTokens>
__global__ void __launch_bounds__(swapped_max_threads(kFormat, kTokens), 1)
    swapped(const __grid_constant__ SwappedParams p) {
  constexpr int kLoaders = loader_warps(kFormat);
  constexpr bool kNarrow = is_narrow(kFormat, kTokens);
  const int warp = warp_index();
  const int crew_warps = ptx::block_threads() / kWarpThreads - kLoaders;
  const int loader = warp - crew_warps;
  const bool copies_x = kNarrow && loader == kXStream;
  if (loader >= 0 && !copies_x && ptx::elect_one()) ptx::prefetch_tensor_map(p.maps[loader]);

  const Divisor::Result unit = p.cluster.divide(ptx::block_index());
  const auto [member, slice] = p.split.divide(unit.remainder);
  const Tile tile = p.order.at(unit.quotient, member);
  const Sharers sharers{p.feed.share, slice, p.split.value(), member};
  const StepRange steps{p.split.divide(p.feed.steps * slice).quotient,
                        p.split.divide(p.feed.steps * (slice + 1)).quotient};
  const int row_groups = p.row_groups.value();
  if (loader < 0) {
    prefetch_first_steps<ring_geometry(kFormat, kTokens).weight_bytes()>(p, tile, steps.begin,
                                                                         crew_warps * kWarpThreads);
  }
  const Inbox inbox{ptx::shared_base() + kHeaderBytes + p.inbox_offset,
                    kTokens / 8,
                    row_groups,
                    p.ways,
                    p.split,
                    slice,
                    unit.remainder - slice};
  const bool split = p.split.value() > 1;
  const bool inbox_reuses_ring = p.inbox_offset == 0;

  if (split && loader == 1 && ptx::elect_one()) inbox.open(4 * row_groups * p.ways);
  const Ring ring = open_ring(p.feed, kNarrow ? kLoaders - 1 + kWarpThreads : kLoaders, 4 * row_groups);
  // Narrow blocks are small enough for several products to wait on an SM, in the way of the one that can run.
  if (!kNarrow) ptx::let_next_grid_start();
  // Sums may be sent once all have arrived here. Where the inbox is the ring, they arrive when they have left it.
  if (split && !inbox_reuses_ring) ptx::cluster_arrive();
  const auto wait_for_cluster = [&] {
    if (inbox_reuses_ring) ptx::cluster_arrive();
    ptx::cluster_wait();
  };

  if (loader >= 0) {
    if (copies_x) {
      copy_narrow_x<kTokens>(p, ring, tile, steps);
    } else if (ptx::elect_one()) {
      run_loader<kFormat, kTokens>(loader, p, ring, sharers, steps, [&](auto f) { f(tile); });
    }
    ptx::sync_warp();
    if (split) wait_for_cluster();
    return;
  }

  const auto [hand, group] = p.row_groups.divide(warp / 4);
  const int row = group * kGroupRows;
  const bool multiplies = hand < p.ways;
  const Patches patches = inbox.share_of(group, hand, p.crew, tile.token);
  WarpgroupProduct<kFormat, 1, kTokens> product({p.feed, p.epilogue.rows, row, p.rows, p.epilogue.tokens - tile.token},
                                                sharers);
  ptx::wait_for_previous_grid();
  if (kNarrow) ptx::let_next_grid_start();
  const Finisher<kFormat, kTokens <= 16 ? 1 : 4> finisher(p.epilogue, tile.batch, tile.row + row,
                                                          lesser(p.rows - row, kGroupRows));

  if (multiplies) {
    Ring turns = ring.every(p.ways, hand);
    product.run(turns, tile, {steps.begin + hand, ptx::warp_uniform(steps.end)}, p.ways, [] {});
    if (split) {
      wait_for_cluster();
    } else if (inbox_reuses_ring) {
      ptx::sync_threads(2, row_groups * p.ways * kWarpgroupThreads);
    }
    inbox.send<kTokens / 8>(row + warp % 4 * 16, hand, [&](int octet) { return product.sums(0, octet); });
  } else if (split) {
    wait_for_cluster();
  }
  ptx::sync_threads(1, crew_warps * kWarpThreads);
  inbox.wait();
  finisher.finish(patches);
}

}  // namespace hotgemm
