// The wide family, for prefill: persistent blocks, whose two warpgroups divide a tile's rows.
#pragma once

#include "kernels/outbox.cuh"
#include "kernels/persistent.cuh"
#include "kernels/warpgroup_product.cuh"

namespace hotgemm {

// The long way out, for any epilogue and any output: through patches, 64 rows by 64 tokens at a time.
template <Format kFormat, int kStack, int kTokens, class Product>
HOTGEMM_DEVICE void finish_through_patches(const Epilogue& epilogue, const Product& product, const Tile& corner,
                                           SharedAddress staging, int barrier) {
  constexpr int kOctets = kTokens / 8;
  constexpr int kRoundOctets = staging_bytes(kFormat, kStack * kStackRows, kTokens) / kPatchBytes;
  constexpr int kRounds = ceil_div(kOctets, kRoundOctets);
  const SharedAddress to = staging + fragment_offset(ptx::thread_index() / kWarpThreads % 4 * 16);
#pragma unroll
  for (int s = 0; s < kStack; ++s) {
    const Finisher<kFormat, wide_batch(kStack * kStackRows, kTokens)> finisher(epilogue, corner.batch,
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

// The short way out, for one warpgroup's part of every tile.
template <Format kFormat, int kStack, int kTokens, class Product, class ForEachTile>
HOTGEMM_DEVICE void run_through_outbox(const PersistentParams& p, Product& product, Ring& ring, int group,
                                       SharedAddress staging, ForEachTile for_each_tile) {
  constexpr bool kDefersStores = can_hold_a_tile(kFormat, kStack * kStackRows, kTokens);
  constexpr int kStepsPerRound = 4;
  Outbox<kFormat, kStack, kTokens> outbox(p, staging, 1 + group);
  for_each_tile([&](const Tile& tile, bool /*last*/) {
    const Tile corner{tile.batch, tile.row + group * kGroupRows, tile.token};
    if (!kDefersStores) outbox.send_all();
    product.run(ring, tile, {0, p.feed.steps}, 1, [&](int step) {
      if (Product::kKeepsTensorCoresBusy) stagger(p.feed, group, step);
      if (!kDefersStores || (step & (kStepsPerRound - 1)) != 1) return;
      outbox.empty() ? outbox.fetch_addend(corner) : outbox.send_round();
    });
    if (kDefersStores) outbox.send_all();
    outbox.fill(product, corner);
  });
  outbox.send_through(idle_stage(ring, group));
  ptx::tma_store_wait<0>();  // shared memory must outlive the stores that read it
}

template <Format kFormat, int kRows, int kTokens>
__global__ void __launch_bounds__(kPersistentThreads, 1) wide(const __grid_constant__ PersistentParams p) {
  constexpr int kStack = kRows / kStackRows;

  run_persistent_block<kFormat, kTokens>(p, [&](int group, Ring& ring, const Sharers& sharers, auto for_each_tile) {
    const int row = group * kGroupRows;
    const SharedAddress staging = staging_base(p.feed) + group * staging_bytes(kFormat, kRows, kTokens);
    WarpgroupProduct<kFormat, kStack, kTokens> product({p.feed, p.epilogue.rows, row, kRows, kTokens}, sharers);

    if constexpr (is_16_bit(kFormat) || is_quantized(kFormat)) {
      if (p.output != Output::kGeneral) {
        return run_through_outbox<kFormat, kStack, kTokens>(p, product, ring, group, staging, for_each_tile);
      }
    }
    for_each_tile([&](const Tile& tile, bool /*last*/) {
      product.run(ring, tile, {0, p.feed.steps}, 1, [](int) {});
      finish_through_patches<kFormat, kStack, kTokens>(p.epilogue, product, {tile.batch, tile.row + row, tile.token},
                                                       staging, 1 + group);
    });
  });
}

}  // namespace hotgemm
