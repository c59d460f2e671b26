// The wide family, for prefill: persistent blocks, with the weight on wgmma's 64-row side.
//
//                     kTokens, in steps of 8
//                  +--------------------------+
//        64 rows   |  warpgroup 0             |  \  one repeat
//        64 rows   |  warpgroup 1             |  /  along M
//                  +--------------------------+
//        64 rows   |  warpgroup 0             |     a second, where kRows is 256;
//        64 rows   |  warpgroup 1             |     under a gate, the first one's partners
//                  +--------------------------+
#pragma once

#include "kernels/epilogue/tma.cuh"
#include "kernels/pipeline/persistent.cuh"
#include "kernels/pipeline/wgmma_steps.cuh"

namespace hotgemm {

// For any epilogue and any output: through patches, 64 rows by up to 64 tokens at a time.
template <class F, int kMRepeat, int kTokens, class Mainloop>
HOTGEMM_DEVICE void finish_through_patches(const EpilogueParams& p, const Mainloop& mainloop, const Tile& corner,
                                           SharedAddress staging, int barrier) {
  constexpr int kRows = kMRepeat * kRepeatRows, kFragments = kTokens / 8;
  constexpr int kRoundFragments = staging_bytes(F::format(), kRows, kTokens) / kPatchBytes;
  constexpr int kRounds = ceil_div(kFragments, kRoundFragments);
  const SharedAddress to = staging + fragment_offset(ptx::thread_index() / kWarpThreads % 4 * 16);
#pragma unroll
  for (int m = 0; m < kMRepeat; ++m) {
    const GenericEpilogue<F, wide_batch(kRows, kTokens)> epilogue(p, corner.shifted(m * kRepeatRows));
#pragma unroll 1
    for (int round = 0; round < kRounds; ++round) {
      ptx::sync_threads(barrier, kWarpgroupThreads);
#pragma unroll
      for (int i = 0; i < kFragments; ++i) {
        if (i / kRoundFragments == round)
          ptx::store_shared(to + i % kRoundFragments * kPatchBytes, mainloop.sums(m, i));
      }
      ptx::sync_threads(barrier, kWarpgroupThreads);
      const int first = round * kRoundFragments;
      epilogue.finish(
          {staging, lesser(kRoundFragments, kFragments - first), kPatchBytes, 1, corner.token + 8 * first, 8});
      ptx::sync_warp();
    }
  }
}

// One warpgroup's part of every tile. Where registers allow, a tile's results leave during the next one's first steps.
template <class F, int kMRepeat, int kTokens, class Mainloop, class Scheduler>
HOTGEMM_DEVICE void run_with_tma_epilogue(const PersistentParams& p, Mainloop& mainloop, Ring& ring, int warpgroup,
                                          SharedAddress staging, const Scheduler& scheduler) {
  constexpr bool kDefersStores = can_hold_a_tile(F::format(), kMRepeat * kRepeatRows, kTokens);
  constexpr int kStepsPerRound = 4;
  TmaEpilogue<F, kMRepeat, kTokens> epilogue(p, staging, kFirstWarpgroupBarrier + warpgroup);
  scheduler.for_each([&](const Tile& tile, bool /*last*/) HOTGEMM_INLINE {
    const Tile corner = tile.shifted(warpgroup * kGroupRows);
    if (!kDefersStores) epilogue.send_all();
    mainloop.run(ring, tile, scheduler.steps(), 1, [&](int step) {
      if (Mainloop::kKeepsTensorCoresBusy) stagger(p.mainloop, warpgroup, step);
      if (!kDefersStores || (step & (kStepsPerRound - 1)) != 1) return;
      epilogue.empty() ? epilogue.fetch_addend(corner) : epilogue.send_round();
    });
    if (kDefersStores) epilogue.send_all();
    epilogue.fill(mainloop, corner);
  });
  epilogue.send_through(idle_stage(ring, warpgroup));
  ptx::tma_store_wait<0>();  // shared memory must outlive the stores that read it
}

template <class F, int kRows, int kTokens>
__global__ void __launch_bounds__(kPersistentThreads, 1) wide(const __grid_constant__ PersistentParams p) {
  constexpr int kMRepeat = kRows / kRepeatRows;

  run_persistent_block<F, kTokens, kWideGranule>(
      p, [&](int warpgroup, Ring& ring, const auto& scheduler) HOTGEMM_INLINE {
        const int row = warpgroup * kGroupRows;
        const SharedAddress staging = staging_base(p.mainloop) + warpgroup * staging_bytes(F::format(), kRows, kTokens);
        WgmmaMainloop<F, kMRepeat, kTokens> mainloop({p.mainloop, p.epilogue.rows, row, kRows}, scheduler.multicast());

        if constexpr (F::format().is_16_bit() || F::format().is_quantized()) {
          if (p.output != Output::kGeneral) {
            return run_with_tma_epilogue<F, kMRepeat, kTokens>(p, mainloop, ring, warpgroup, staging, scheduler);
          }
        }
        scheduler.for_each([&](const Tile& tile, bool /*last*/) {
          // Taking the tile for a full one leaves out the loops for other widths.
          mainloop.run(ring, {tile.batch, tile.row, 0, kTokens}, scheduler.steps(), 1, [](int) {});
          finish_through_patches<F, kMRepeat, kTokens>(p.epilogue, mainloop, tile.shifted(row), staging,
                                                       kFirstWarpgroupBarrier + warpgroup);
        });
      });
}

}  // namespace hotgemm
