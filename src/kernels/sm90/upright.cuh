// The upright family, for prefill: persistent blocks with x on wgmma's 64-row side. Where wide tiles fit any number of
// tokens, these divide any weight evenly among the SMs. And a thread's sums belong to few tokens, which suits the
// scales of fp8 in blocks.
#pragma once

#include "kernels/epilogue/upright_tma.cuh"
#include "kernels/pipeline/mainloop.cuh"
#include "kernels/pipeline/persistent.cuh"
#include "kernels/pipeline/upright_steps.cuh"

namespace hotgemm {

template <Format kFormat, int kRows, int kTokens>
__global__ void __launch_bounds__(kPersistentThreads, 1) upright(const __grid_constant__ PersistentParams p) {
  constexpr int kMRepeat = kTokens / kRepeatRows;
  constexpr int kPieces = upright_pieces(kRows, kTokens);
  using Product = Mainloop<kFormat, kMRepeat, kRows, UprightStepsOf<kFormat, kMRepeat, kRows>>;

  run_persistent_block<kFormat, kTokens>(
      p, [&](int group, Ring& ring, const MulticastGroup& multicast, auto for_each_tile) {
        Product product({p.mainloop, p.epilogue.rows, group * kGroupRows, kRows, kTokens}, multicast);
        const int warp = warp_index();
        for_each_tile([&](const Tile& tile, bool last) {
          const UprightTmaEpilogue<kFormat, kMRepeat, kRows> epilogue(p, tile);
          epilogue.prefetch();
          product.run(ring, tile, {0, p.mainloop.steps}, 1, [&](int step) {
            if (Product::kKeepsTensorCoresBusy) stagger(p.mainloop, group, step);
          });
          const SharedAddress staging = last ? idle_stage(ring, group) + warp % 4 * kPieces * kOutPieceBytes
                                             : staging_base(p.mainloop) + warp * p.staged_pieces * kOutPieceBytes;
          epilogue.send(product.all_sums(), staging, last ? kPieces : p.staged_pieces);
        });
        ptx::tma_store_wait<0>();  // shared memory must outlive the stores that read it
      });
}

}  // namespace hotgemm
