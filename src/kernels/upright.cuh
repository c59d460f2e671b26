// The upright family, for prefill: persistent blocks with x on wgmma's 64-row side. Where wide tiles fit any number of
// tokens, these divide any weight evenly among the SMs. And a thread's sums belong to few tokens, which suits the
// scales of fp8 in blocks.
#pragma once

#include "kernels/persistent.cuh"
#include "kernels/upright_outbox.cuh"
#include "kernels/upright_steps.cuh"
#include "kernels/warpgroup_product.cuh"

namespace hotgemm {

template <Format kFormat, int kRows, int kTokens>
__global__ void __launch_bounds__(kPersistentThreads, 1) upright(const __grid_constant__ PersistentParams p) {
  constexpr int kStack = kTokens / kStackRows;
  constexpr int kPieces = upright_pieces(kRows, kTokens);
  using Product = WarpgroupProduct<kFormat, kStack, kRows, UprightStepsOf<kFormat, kStack, kRows>>;

  run_persistent_block<kFormat, kTokens>(p, [&](int group, Ring& ring, const Sharers& sharers, auto for_each_tile) {
    Product product({p.feed, p.epilogue.rows, group * kGroupRows, kRows, kTokens}, sharers);
    const int warp = warp_index();
    for_each_tile([&](const Tile& tile, bool last) {
      const UprightOutbox<kFormat, kStack, kRows> outbox(p, tile);
      outbox.prefetch();
      product.run(ring, tile, {0, p.feed.steps}, 1, [&](int step) {
        if (Product::kKeepsTensorCoresBusy) stagger(p.feed, group, step);
      });
      const SharedAddress staging = last ? idle_stage(ring, group) + warp % 4 * kPieces * kOutPieceBytes
                                         : staging_base(p.feed) + warp * p.staged_pieces * kOutPieceBytes;
      outbox.send(product.all_sums(), staging, last ? kPieces : p.staged_pieces);
    });
    ptx::tma_store_wait<0>();  // shared memory must outlive the stores that read it
  });
}

}  // namespace hotgemm
