// The wide family, for prefill: one block an SM goes through tile after tile, so that the next tile's operands load
// while this one's results leave. Two warpgroups divide the tile's rows, and a third holds the loaders.
#pragma once

#include "kernels/outbox.cuh"
#include "kernels/warpgroup_product.cuh"

namespace hotgemm {

// The long way out, for any epilogue and any output: through patches, 64 rows by 64 tokens at a time.
template <Format kFormat, int kStack, int kTokens, class Product>
HOTGEMM_DEVICE void finish_through_patches(const Epilogue& epilogue, const Product& product, const Tile& corner,
                                           SharedAddress staging, int barrier) {
  constexpr int kOctets = kTokens / 8;
  constexpr int kRoundOctets = staging_bytes(kFormat) / kPatchBytes;
  constexpr int kRounds = ceil_div(kOctets, kRoundOctets);
  const SharedAddress to = staging + fragment_offset(ptx::thread_index() / kWarpThreads % 4 * 16);
#pragma unroll
  for (int s = 0; s < kStack; ++s) {
    const Finisher<kFormat, (kStack * kTokens > 256 ? 1 : 4)> finisher(epilogue, corner.batch,
                                                                       corner.row + s * kStackRows);
#pragma unroll 1
    for (int round = 0; round < kRounds; ++round) {
      ptx::sync_threads(barrier, kWarpgroupThreads);
#pragma unroll
      for (int i = 0; i < kOctets; ++i) {
        if (i / kRoundOctets == round) ptx::store_shared(to + i % kRoundOctets * kPatchBytes, product.sums(s, i));
      }
      ptx::sync_threads(barrier, kWarpgroupThreads);
      const int first = round * kRoundOctets;
      finisher.finish({staging, lesser(kRoundOctets, kOctets - first), kPatchBytes, 1, corner.token + 8 * first, 8});
      ptx::sync_warp();
    }
  }
}

template <Format kFormat, int kRows, int kTokens>
__global__ void __launch_bounds__(kWideThreads, 1) wide(const __grid_constant__ WideParams p) {
  constexpr int kStack = kRows / kStackRows;
  constexpr int kLoaders = loader_warps(kFormat);
  constexpr bool kDefersStores = can_hold_a_tile(kFormat, kRows, kTokens);
  constexpr int kStepsPerRound = 4;

  const int warp = warp_index();
  const int loader = warp - 4 * kWideGroups;
  const bool loads = loader >= 0 && loader < kLoaders;
  if (loads && ptx::elect_one()) ptx::prefetch_tensor_map(p.maps[loader]);

  const Divisor::Result place = p.cluster.divide(ptx::block_index());
  const int clusters = p.cluster.divide(ptx::grid_blocks()).quotient;
  const Sharers sharers{p.feed.share, 0, 1, place.remainder};
  const StepRange steps{0, p.feed.steps};
  const auto for_each_tile = [&](auto f) {
#pragma unroll 1
    for (int unit = place.quotient; unit < p.order.units; unit += clusters) f(p.order.at(unit, sharers.member));
  };

  Ring ring = open_ring(p.feed, kLoaders, 4 * kWideGroups);
  ptx::let_next_grid_start();

  if (loader >= 0) {
    ptx::shrink_registers<24>();
    if (loads && ptx::elect_one()) run_loader<kFormat, kTokens>(loader, p, ring, sharers, steps, for_each_tile);
    return;
  }

  ptx::grow_registers<240>();
  const int group = warp / 4;
  const int row = group * kGroupRows;
  const SharedAddress staging =
      ptx::shared_base() + kHeaderBytes + p.feed.stages * p.feed.step_bytes + group * staging_bytes(kFormat);
  WarpgroupProduct<kFormat, kStack, kTokens> product({p.feed, p.epilogue.rows, row, kRows, kTokens}, sharers);
  ptx::wait_for_previous_grid();

  if constexpr (is_16_bit(kFormat) || is_quantized(kFormat)) {
    if (p.output != Output::kGeneral) {
      Outbox<kFormat, kStack, kTokens> outbox(p, staging, 1 + group);
      for_each_tile([&](const Tile& tile) {
        const Tile corner{tile.batch, tile.row + row, tile.token};

        int step = 0;
        product.run(ring, tile, steps, 1, [&] {
          if (!kDefersStores || (step++ & (kStepsPerRound - 1)) != 0) return;
          outbox.empty() ? outbox.fetch_addend(corner) : outbox.send_round();
        });
        if (kDefersStores) outbox.send_all();
        outbox.fill(product, corner);
        if (!kDefersStores) outbox.send_all();
      });
      if (kDefersStores) outbox.send_all();
      ptx::tma_store_wait<0>();  // shared memory must outlive the stores that read it
      return;
    }
  }
  for_each_tile([&](const Tile& tile) {
    product.run(ring, tile, steps, 1, [] {});
    finish_through_patches<kFormat, kStack, kTokens>(p.epilogue, product, {tile.batch, tile.row + row, tile.token},
                                                     staging, 1 + group);
  });
}

}  // namespace hotgemm
