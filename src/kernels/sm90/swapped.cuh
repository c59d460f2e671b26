// The swapped family, for up to a few hundred tokens: the weight takes wgmma's 64-row side, so that the tile is only as
// wide as there are tokens. One block does one tile, or one slice of a tile's K, and the chip is filled by splitting.
//
// Each group of 64 rows has `crew` warpgroups. The first `ways` of them take turns at the steps, and all of them share
// the epilogue, which one warp to a scheduler would crawl through. Last comes a loader warp for each operand.
#pragma once

#include "kernels/epilogue/generic.cuh"
#include "kernels/epilogue/header_scales.cuh"
#include "kernels/pipeline/mainloop.cuh"
#include "kernels/pipeline/split_k.cuh"
#include "kernels/prologue/fused.cuh"

namespace hotgemm {

HOTGEMM_CONSTEXPR int swapped_max_threads(Format format, int tokens) {
  // The compiler spends all the registers that this bound leaves it.
  if (is_narrow(format, tokens)) return 512 / narrow_registers(tokens) * kWarpgroupThreads;
  return swapped_max_groups(format, tokens) * kWarpgroupThreads + producer_warps(format) * kWarpThreads;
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
  constexpr int kProducers = producer_warps(kFormat);
  constexpr bool kNarrow = is_narrow(kFormat, kTokens);
  const int warp = warp_index();
  const int consumer_warps = ptx::block_threads() / kWarpThreads - kProducers;
  const int producer = warp - consumer_warps;
  const bool fuses_prologue = can_fuse_prologue(kFormat, kTokens) && p.mainloop.fused_prologue;
  const bool copies_x = kNarrow && producer == kXOperand;
  if (producer >= 0 && !copies_x && ptx::elect_one()) prefetch_maps(p, producer);

  const Divisor::Result unit = p.cluster.divide(ptx::block_index());
  const auto [member, slice] = p.split.divide(unit.remainder);
  const MulticastGroup multicast =
      kNarrow ? MulticastGroup{1, slice, 0, {}}
              : MulticastGroup{p.mainloop.share, slice, p.split.value(), p.order.member(member)};
  const Tile tile = p.order.at(unit.quotient, multicast.member);
  const StepRange steps{p.split.divide(p.mainloop.steps * slice).quotient,
                        p.split.divide(p.mainloop.steps * (slice + 1)).quotient};
  const int row_groups = p.row_groups.value();
  if (producer < 0) {
    prefetch_first_steps<ring_geometry(kFormat, kTokens).weight_bytes()>(p, tile, steps.begin,
                                                                         consumer_warps * kWarpThreads);
  }
  const SplitKReduction reduction{ptx::shared_base() + kHeaderBytes + p.reduction_offset,
                                  kTokens / 8,
                                  row_groups,
                                  p.k_partitions,
                                  p.split,
                                  slice,
                                  unit.remainder - slice};
  const bool split = p.split.value() > 1;
  const bool reduction_reuses_ring = p.reduction_offset == 0;

  if (split && producer == 1 && ptx::elect_one()) reduction.open(4 * row_groups * p.k_partitions);
  const Ring ring = ring_of(p.mainloop);
  ring.initialize(kNarrow ? kProducers - 1 + (fuses_prologue ? 0 : kWarpThreads) : kProducers,
                  4 * row_groups * p.mainloop.share);
  sync_multicast_group(p.mainloop, [] { ptx::sync_block(); });
  // Narrow blocks are small enough for several products to wait on an SM, in the way of the one that can run.
  if (!kNarrow && p.mainloop.early_trigger) ptx::let_next_grid_start();
  // Sums may be sent once all have arrived here. Where the inbox is the ring, they arrive when they have left it.
  if (split && !reduction_reuses_ring) ptx::cluster_arrive();
  const auto wait_for_cluster = [&] {
    if (reduction_reuses_ring) ptx::cluster_arrive();
    ptx::cluster_wait();
  };

  if (producer >= 0) {
    if (copies_x) {
      if (!fuses_prologue) copy_narrow_x<kTokens>(p, ring, tile, steps);
    } else if (ptx::elect_one()) {
      run_producer<kFormat, kTokens>(producer, p, ring, multicast, steps, [&](auto f) { f(tile, true); });
    }
    ptx::sync_warp();
    if (split) wait_for_cluster();
    return;
  }

  const Divisor::Result place = p.row_groups.divide(warp / 4);
  const int epilogue_rank = place.quotient, group = place.remainder;
  const int row = group * kGroupRows;
  const bool multiplies = epilogue_rank < p.k_partitions;
  Mainloop<kFormat, 1, kTokens> product(
      {p.mainloop, p.epilogue.rows, row, p.rows, p.epilogue.tokens - tile.token, steps.begin + p.k_partitions},
      multicast);
  if constexpr (has_outer_scales(kFormat)) {
    ptx::prefetch_l2(p.epilogue.row_scales + p.epilogue.rows.in_weight(tile.row + row + 2 * lane_index()));
  }
  if (fuses_prologue) prefetch_gain(p.raw, consumer_warps * kWarpThreads);
  ptx::wait_for_previous_grid();
  ptx::let_next_grid_start();
  const GenericEpilogue<kFormat, kTokens <= 16 ? 1 : 4> generic(p.epilogue, tile.batch, tile.row + row,
                                                                lesser(p.rows - row, kGroupRows));
  const HeaderScales<kFormat, kTokens> scales{p.epilogue, tile.token};
  if constexpr (can_fuse_prologue(kFormat, kTokens)) {
    if (fuses_prologue) fused_prologue<kFormat>(p, steps, consumer_warps * kWarpThreads);
  }
  if (!fuses_prologue) scales.fetch();

  // Where there are registers to spare, the way out is worked out while the first loads travel.
  constexpr bool kLooksAhead = !kNarrow && !is_promoted(kFormat);
  const auto slot = ahead<kLooksAhead>([&] { return reduction.slot(row + warp % 4 * 16, epilogue_rank); });
  const auto route = ahead<kLooksAhead>(
      [&] { return generic.route(reduction.share_of(group, epilogue_rank, p.epilogue_warpgroups, tile.token)); });
  const auto consumer_threads = ahead<kLooksAhead>([&] { return consumer_warps * kWarpThreads; });

  if (multiplies) {
    Ring turns = ring.every(p.k_partitions, epilogue_rank);
    product.run(turns, tile, {steps.begin + epilogue_rank, ptx::warp_uniform(steps.end)}, p.k_partitions, [](int) {});
    if (split) {
      wait_for_cluster();
    } else if (reduction_reuses_ring) {
      ptx::sync_threads(2, row_groups * p.k_partitions * kWarpgroupThreads);
    }
    reduction.send<kTokens / 8>(slot(), [&](int fragment) { return product.sums(0, fragment); });
  } else if (split) {
    wait_for_cluster();
  }
  const Route lane_route = route();
  ptx::sync_threads(1, consumer_threads());
  reduction.wait();
  generic.finish(lane_route, scales);
}

}  // namespace hotgemm
