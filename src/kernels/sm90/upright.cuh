// The upright family, for prefill: persistent blocks with x on wgmma's 64-row side. Where wide tiles fit any number of
// tokens, these divide any weight evenly among the SMs. And a thread's sums belong to few tokens, which suits the
// scales of fp8 in blocks.
//
//                     kRows, in steps of 8
//                  +--------------------------+
//      64 tokens   |  warpgroup 0             |     under a gate, the left half is gates
//      64 tokens   |  warpgroup 1             |     and the right half their partners
//                  +--------------------------+
//                     and again, where kTokens is 256
//
// In a grouped product, the second warpgroup idles in a tile of up to 64 tokens.
#pragma once

#include "kernels/epilogue/upright_tma.cuh"
#include "kernels/pipeline/persistent.cuh"
#include "kernels/pipeline/upright_steps.cuh"

namespace hotgemm {

template <class F, int kRows, int kTokens>
__global__ void __launch_bounds__(kPersistentThreads, 1) upright(const __grid_constant__ PersistentParams p) {
  constexpr int kMRepeat = kTokens / kRepeatRows;
  constexpr int kPieces = upright_pieces(kRows, kTokens);
  using Loop = UprightMainloop<F, kMRepeat, kRows>;

  run_persistent_block<F, kTokens, kGroupRows>(p, [&](int warpgroup, Ring& ring, const auto& scheduler) {
    Loop mainloop({p.mainloop, p.epilogue.rows, warpgroup * kGroupRows, kRows}, scheduler.multicast());
    const int warp = warp_index();
    scheduler.for_each([&](const Tile& tile, bool last) {
      const UprightTmaEpilogue<F, kMRepeat, kRows> epilogue(p, tile);
      epilogue.prefetch();
      mainloop.run(ring, tile, scheduler.steps(), 1, [&](int step) {
        if (Loop::kKeepsTensorCoresBusy) stagger(p.mainloop, warpgroup, step);
      });
      const SharedAddress staging = last ? idle_stage(ring, warpgroup) + warp % 4 * kPieces * kOutPieceBytes
                                         : staging_base(p.mainloop) + warp * p.staged_pieces * kOutPieceBytes;
      epilogue.send(mainloop.steps().sums, staging, last ? kPieces : p.staged_pieces);
      if (kIsStacked<F>) ptx::sync_warp();  // or the compiler keeps the next tile's ring out of uniform registers
    });
    ptx::tma_store_wait<0>();  // shared memory must outlive the stores that read it
  });
}

}  // namespace hotgemm
