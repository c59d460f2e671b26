// The wide family, for prefill: persistent blocks, whose two warpgroups divide a tile's rows.
#pragma once

#include "kernels/epilogue/tma.cuh"
#include "kernels/pipeline/mainloop.cuh"
#include "kernels/pipeline/persistent.cuh"

namespace hotgemm {

// The long way out, for any epilogue and any output: through patches, 64 rows by 64 tokens at a time.
template <Format kFormat, int kMRepeat, int kTokens, class Product>
HOTGEMM_DEVICE void finish_through_patches(const EpilogueParams& epilogue, const Product& product, const Tile& corner,
                                           SharedAddress staging, int barrier) {
  constexpr int kFragments = kTokens / 8;
  constexpr int kRoundFragments = staging_bytes(kFormat, kMRepeat * kRepeatRows, kTokens) / kPatchBytes;
  constexpr int kRounds = ceil_div(kFragments, kRoundFragments);
  const SharedAddress to = staging + fragment_offset(ptx::thread_index() / kWarpThreads % 4 * 16);
#pragma unroll
  for (int s = 0; s < kMRepeat; ++s) {
    const GenericEpilogue<kFormat, wide_batch(kMRepeat * kRepeatRows, kTokens)> generic(epilogue, corner.batch,
                                                                                        corner.row + s * kRepeatRows);
#pragma unroll 1
    for (int round = 0; round < kRounds; ++round) {
      ptx::sync_threads(barrier, kWarpgroupThreads);
#pragma unroll
      for (int i = 0; i < kFragments; ++i) {
        if (i / kRoundFragments == round) ptx::store_shared(to + i % kRoundFragments * kPatchBytes, product.sums(s, i));
      }
      ptx::sync_threads(barrier, kWarpgroupThreads);
      const int first = round * kRoundFragments;
      generic.finish(
          {staging, lesser(kRoundFragments, kFragments - first), kPatchBytes, 1, corner.token + 8 * first, 8});
      ptx::sync_warp();
    }
  }
}

// The short way out, for one warpgroup's part of every tile.
template <Format kFormat, int kMRepeat, int kTokens, class Product, class ForEachTile>
HOTGEMM_DEVICE void run_with_tma_epilogue(const PersistentParams& p, Product& product, Ring& ring, int group,
                                          SharedAddress staging, ForEachTile for_each_tile) {
  constexpr bool kDefersStores = can_hold_a_tile(kFormat, kMRepeat * kRepeatRows, kTokens);
  constexpr int kStepsPerRound = 4;
  TmaEpilogue<kFormat, kMRepeat, kTokens> epilogue(p, staging, 1 + group);
  for_each_tile([&](const Tile& tile, bool /*last*/) {
    const Tile corner{tile.batch, tile.row + group * kGroupRows, tile.token};
    if (!kDefersStores) epilogue.send_all();
    product.run(ring, tile, {0, p.mainloop.steps}, 1, [&](int step) {
      if (Product::kKeepsTensorCoresBusy) stagger(p.mainloop, group, step);
      if (!kDefersStores || (step & (kStepsPerRound - 1)) != 1) return;
      epilogue.empty() ? epilogue.fetch_addend(corner) : epilogue.send_round();
    });
    if (kDefersStores) epilogue.send_all();
    epilogue.fill(product, corner);
  });
  epilogue.send_through(idle_stage(ring, group));
  ptx::tma_store_wait<0>();  // shared memory must outlive the stores that read it
}

template <Format kFormat, int kRows, int kTokens>
__global__ void __launch_bounds__(kPersistentThreads, 1) wide(const __grid_constant__ PersistentParams p) {
  constexpr int kMRepeat = kRows / kRepeatRows;

  run_persistent_block<kFormat, kTokens>(
      p, [&](int group, Ring& ring, const MulticastGroup& multicast, auto for_each_tile) {
        const int row = group * kGroupRows;
        const SharedAddress staging = staging_base(p.mainloop) + group * staging_bytes(kFormat, kRows, kTokens);
        Mainloop<kFormat, kMRepeat, kTokens> product({p.mainloop, p.epilogue.rows, row, kRows, kTokens}, multicast);

        if constexpr (is_16_bit(kFormat) || is_quantized(kFormat)) {
          if (p.output != Output::kGeneral) {
            return run_with_tma_epilogue<kFormat, kMRepeat, kTokens>(p, product, ring, group, staging, for_each_tile);
          }
        }
        for_each_tile([&](const Tile& tile, bool /*last*/) {
          product.run(ring, tile, {0, p.mainloop.steps}, 1, [](int) {});
          finish_through_patches<kFormat, kMRepeat, kTokens>(
              p.epilogue, product, {tile.batch, tile.row + row, tile.token}, staging, 1 + group);
        });
      });
}

}  // namespace hotgemm
