// The gemv kernel: int4 weights times a lone token. Dequantizing would keep an SM too busy to catch up on the stream of
// weights after a wait. So the codes go to the integer tensor cores as they are, and x becomes fixed point, with one
// byte in each of the mma's eight columns, of which a lone token would fill only one.
//
//                  K:  block 0 of the cluster  |  block 1                      one step of x
//                     +-----+-----+-----+-----+-----+-----+-----+-----+       +----------+----------+
//     16 rows         |  0  |  2  |  0  |  2  |  0  |  2  |  0  |  2  |       | 4 digits | 4 digits |
//                     +-----+-----+-----+-----+-----+-----+-----+-----+   x   | of its   | of its   |
//     16 rows         |  1  |  3  |  1  |  3  |  1  |  3  |  1  |  3  |       | 1st half | 2nd half |
//                     +-----+-----+-----+-----+-----+-----+-----+-----+       +----------+----------+
//                      which warp takes each step, with two k_partitions
#pragma once

#include "kernels/epilogue/gemv.cuh"
#include "kernels/pipeline/gather.cuh"
#include "kernels/pipeline/mainloop.cuh"
#include "kernels/scheduler/grouped.cuh"

namespace hotgemm {

// More threads than a block ever has, which holds the compiler to 64 registers.
constexpr int kGemvBound = 1024;

// All that needs no global memory comes before the wait, and so is off the critical path of a chain.
template <class F, class Scheduler>
HOTGEMM_DEVICE void consume_gemv_tile(const GemvParams& p, const Scheduler& scheduler, const Tile& tile, Ring ring,
                                      int warps) {
  const auto [k_partition, row_warp] = p.row_warps.divide(warp_index());
  const int tile_rows = p.scheduler.raster.tile_rows, row = row_warp * kWarpRows;
  const StepRange steps = scheduler.steps();
  const bool receives = scheduler.slice() == 0;

  DigitPrologue<F> prologue(p, row_of_x<F>(p.epilogue.source, tile.token), steps, warps);
  Mainloop<F, GemvSteps<F>> mainloop({p.mainloop, p.epilogue.rows, row, tile_rows}, scheduler.multicast());
  mainloop.steps().find_digits(steps.begin + p.k_partitions);
  Ring turns = ring.every(p.k_partitions, k_partition);
  const GemvReduction reduction(p, scheduler.slice(), k_partition, row);
  GemvEpilogue epilogue(p, tile, receives);

  wait_and_trigger<F>(p.mainloop);
  prologue.load();
  epilogue.load();
  prologue.convert_all();
  ptx::sync_threads(kConsumersBarrier, warps * kWarpThreads);
  mainloop.run(turns, tile, {steps.begin + k_partition, steps.end}, p.k_partitions, [](int) {});
  reduction.send(mainloop.steps().sums[0]);
  if (!receives) return;
  ptx::sync_threads(kConsumersBarrier, warps * kWarpThreads);
  if (warp_index() * kWarpThreads >= tile_rows) return;
  const auto [sum, squares] = reduction.receive();
  epilogue.finish(sum, squares);
}

template <class F, int kTokens>
__global__ void __launch_bounds__(kGemvBound, 1) gemv(const __grid_constant__ GemvParams p) {
  const SchedulerFor<F, kSplitK | kOneTile, kTokens> scheduler(p.scheduler);
  const Ring ring = ring_of(p.mainloop);
  const int warps = p.row_warps.value() * p.k_partitions;
  const bool produces = warp_index() >= warps, is_split = p.scheduler.split.value() > 1;
  const OperandIndex operand = warp_index() == warps ? kWeightOperand : kScaleOperand;

  if (produces && ptx::elect_one()) {
    prefetch_maps(p, operand);
    if (is_split && operand == kScaleOperand && scheduler.slice() == 0) GemvReduction::open(p);
  }
  if constexpr (!kIsStacked<F>) {
    if (!produces) prefetch_first_steps<narrow_step(F::format()).weight_bytes()>(p, scheduler, warps * kWarpThreads);
  }
  ring.initialize(kGemvProducerWarps, p.row_warps.value());
  ptx::sync_block();
  if (is_split) ptx::cluster_arrive();

  if (produces) {
    if (ptx::elect_one()) produce_weight<F, 1>(operand, p, ring, scheduler);
    ptx::sync_warp();
    if (is_split) ptx::cluster_wait();
    return;
  }

  prefetch_gain(p.raw, warps * kWarpThreads);
  warm_params(p.epilogue, p.weight.data);
  if (is_split) ptx::cluster_wait();  // the first block has started, and is ready for partial sums
  scheduler.for_each([&](const Tile& tile, bool /*last*/) { consume_gemv_tile<F>(p, scheduler, tile, ring, warps); });
  if (kIsStacked<F>) wait_and_trigger<F>(p.mainloop);  // a slot without an expert has no tile
}

}  // namespace hotgemm
