// The swapped family, for up to a few hundred tokens: the weight takes wgmma's 64-row side, so that the tile is only as
// wide as there are tokens. One block does one tile, or one slice of a tile's K, and the chip is filled by splitting.
//
// Each group of 64 rows has `crew` warpgroups. The first `ways` of them take turns at the steps, and all of them share
// the epilogue, which one warp to a scheduler would crawl through. Last comes a loader warp for each operand.
#pragma once

#include "kernels/epilogue.cuh"
#include "kernels/header_scales.cuh"
#include "kernels/inbox.cuh"
#include "kernels/own_x.cuh"
#include "kernels/warpgroup_product.cuh"

namespace hotgemm {

HOTGEMM_CONSTEXPR int swapped_max_threads(Format format, int tokens) {
  // The compiler spends all the registers that this bound leaves it.
  if (is_narrow(format, tokens)) return 512 / narrow_registers(tokens) * kWarpgroupThreads;
  return swapped_max_groups(format, tokens) * kWarpgroupThreads + loader_warps(format) * kWarpThreads;
}

// The loader's first request has to wait for the ring and for a tensor map. So the crews send for the weight's first
// steps meanwhile. Any more than these would stand in the way of the ring's own loads.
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

// A function that gives f's value: as worked out now and kept in registers, or else afresh when it is called.
template <bool kNow, class F>
HOTGEMM_DEVICE auto ahead(F f) {
  if constexpr (kNow) {
    return [value = kept(f())] { return value; };
  } else {
    return f;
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
  const bool owns_x = can_own_x(kFormat, kTokens) && p.feed.own_x;
  const bool copies_x = kNarrow && loader == kXStream;
  if (loader >= 0 && !copies_x && ptx::elect_one()) prefetch_maps(p, loader);

  const Divisor::Result unit = p.cluster.divide(ptx::block_index());
  const auto [member, slice] = p.split.divide(unit.remainder);
  const Sharers sharers =
      kNarrow ? Sharers{1, slice, 0, {}} : Sharers{p.feed.share, slice, p.split.value(), p.order.member(member)};
  const Tile tile = p.order.at(unit.quotient, sharers.member);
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
  const Ring ring = ring_of(p.feed);
  ring.initialize(kNarrow ? kLoaders - 1 + (owns_x ? 0 : kWarpThreads) : kLoaders, 4 * row_groups * p.feed.share);
  sync_sharers(p.feed, [] { ptx::sync_block(); });
  // Narrow blocks are small enough for several products to wait on an SM, in the way of the one that can run.
  if (!kNarrow && p.feed.early_trigger) ptx::let_next_grid_start();
  // Sums may be sent once all have arrived here. Where the inbox is the ring, they arrive when they have left it.
  if (split && !inbox_reuses_ring) ptx::cluster_arrive();
  const auto wait_for_cluster = [&] {
    if (inbox_reuses_ring) ptx::cluster_arrive();
    ptx::cluster_wait();
  };

  if (loader >= 0) {
    if (copies_x) {
      if (!owns_x) copy_narrow_x<kTokens>(p, ring, tile, steps);
    } else if (ptx::elect_one()) {
      run_loader<kFormat, kTokens>(loader, p, ring, sharers, steps, [&](auto f) { f(tile, true); });
    }
    ptx::sync_warp();
    if (split) wait_for_cluster();
    return;
  }

  const Divisor::Result place = p.row_groups.divide(warp / 4);
  const int hand = place.quotient, group = place.remainder;
  const int row = group * kGroupRows;
  const bool multiplies = hand < p.ways;
  WarpgroupProduct<kFormat, 1, kTokens> product(
      {p.feed, p.epilogue.rows, row, p.rows, p.epilogue.tokens - tile.token, steps.begin + p.ways}, sharers);
  if constexpr (has_outer_scales(kFormat)) {
    ptx::prefetch_l2(p.epilogue.row_scales + p.epilogue.rows.in_weight(tile.row + row + 2 * lane_index()));
  }
  if (owns_x) prefetch_gain(p.raw, crew_warps * kWarpThreads);
  ptx::wait_for_previous_grid();
  ptx::let_next_grid_start();
  const Finisher<kFormat, kTokens <= 16 ? 1 : 4> finisher(p.epilogue, tile.batch, tile.row + row,
                                                          lesser(p.rows - row, kGroupRows));
  const HeaderScales<kFormat, kTokens> scales{p.epilogue, tile.token};
  if constexpr (can_own_x(kFormat, kTokens)) {
    if (owns_x) prepare_own_x<kFormat>(p, steps, crew_warps * kWarpThreads);
  }
  if (!owns_x) scales.fetch();

  // Where there are registers to spare, the way out is worked out while the first loads travel.
  constexpr bool kLooksAhead = !kNarrow && !is_promoted(kFormat);
  const auto slot = ahead<kLooksAhead>([&] { return inbox.slot(row + warp % 4 * 16, hand); });
  const auto route =
      ahead<kLooksAhead>([&] { return finisher.route(inbox.share_of(group, hand, p.crew, tile.token)); });
  const auto crew_threads = ahead<kLooksAhead>([&] { return crew_warps * kWarpThreads; });

  if (multiplies) {
    Ring turns = ring.every(p.ways, hand);
    product.run(turns, tile, {steps.begin + hand, ptx::warp_uniform(steps.end)}, p.ways, [](int) {});
    if (split) {
      wait_for_cluster();
    } else if (inbox_reuses_ring) {
      ptx::sync_threads(2, row_groups * p.ways * kWarpgroupThreads);
    }
    inbox.send<kTokens / 8>(slot(), [&](int octet) { return product.sums(0, octet); });
  } else if (split) {
    wait_for_cluster();
  }
  const Route lane_route = route();
  ptx::sync_threads(1, crew_threads());
  inbox.wait();
  finisher.finish(lane_route, scales);
}

}  // namespace hotgemm
