// The tcgen05 family, for up to 256 tokens on sm_100 and sm_103. It divides a product as the swapped family does, but
// one thread issues all multiplications, and the sums lie in tensor memory. So the tile's width needs no registers and
// is known only at run time.
//
//     producer warps --TMA--> ring --issuer--> tensor memory --consumers--> split-K reduction --> generic epilogue
//
//                   tokens:   16    16    16    16
//                           +-----+-----+-----+-----+
//     rows 0 to 31, warp 0  |  0  |  1  |  0  |  1  |     which consumer warpgroup
//     ...                   |     |     |     |     |     reads each piece
//     96 to 127, warp 3     |  0  |  1  |  0  |  1  |
//                           +-----+-----+-----+-----+
#pragma once

#include <hotgemm/ptx/tcgen05.cuh>
#include <hotgemm/tile/accumulator.cuh>

#include "kernels/epilogue/generic.cuh"
#include "kernels/pipeline/producer.cuh"
#include "kernels/pipeline/split_k.cuh"
#include "kernels/scheduler/dense.cuh"
#include "kernels/sm100/tcgen05.h"

namespace hotgemm {

HOTGEMM_DEVICE SharedAddress sums_barrier() { return ptx::shared_base() + kSumsBarrierOffset; }

// One thread calls it. A stage is empty again once its multiplications have finished.
template <class F>
HOTGEMM_DEVICE void issue_steps(const Tcgen05Params& p, Ring ring, StepRange steps, uint32_t sums) {
  const uint32_t instruction = tcgen05_instruction(F::format().x, p.mainloop.stage_tokens);
#pragma unroll 1
  for (int step = steps.begin; step < steps.end; ++step, ring.advance()) {
    ring.wait_until_full();
    ptx::tcgen05_fence_after_sync();
    const Descriptor<> weight(ring.stage()), x(ring.stage() + p.mainloop.operands[kXOperand].offset);
#pragma unroll
    for (int i = 0; i < kMmasPerSlab; ++i) {
      ptx::tcgen05_mma(sums, weight[i] | kTcgen05Descriptor, x[i] | kTcgen05Descriptor, instruction,
                       i > 0 || step > steps.begin);
    }
    ptx::tcgen05_commit(ring.empty());
  }
  ptx::tcgen05_commit(sums_barrier());
  ptx::barrier_wait(sums_barrier(), 0);
}

// A consumer warp sends its share of the sums from tensor memory to the blocks that finish them.
HOTGEMM_DEVICE void send_sums(const SplitKReduction& reduction, uint32_t sums, int warp, int warpgroups) {
  const int row = warp % 4 * 32;
  if (row >= reduction.row_groups * kGroupRows) return;
#pragma unroll 1
  for (int first = warp / 4 * 2; first < reduction.fragments; first += 2 * warpgroups) {
    Accumulator<float, 16> halves[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      ptx::tmem_load(halves[half].fragments, sums + ((row + 16 * half) << 16) + 8 * first);
    }
    ptx::tmem_load_wait();
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      halves[half].pin();
#pragma unroll
      for (int i = 0; i < 2; ++i)
        reduction.send_one(reduction.slot(row + 16 * half, 0), first + i, halves[half].floats(i));
    }
  }
}

template <class F>
__global__ void __launch_bounds__(kTcgen05MaxWarpgroups* kWarpgroupThreads + kTcgen05OtherWarps * kWarpThreads, 1)
    tcgen05(const __grid_constant__ Tcgen05Params p) {
  constexpr int kIssuer = 2;
  const DenseScheduler<kSplitK> scheduler(p.scheduler);
  const Ring ring = ring_of(p.mainloop);
  const int warp = warp_index(), warpgroups = p.row_groups.value() * p.epilogue_warpgroups;
  const int role = warp - 4 * warpgroups;  // a producer's operand, kIssuer, or negative for a consumer
  const SplitKReduction reduction{ptx::shared_base() + kHeaderBytes + p.reduction_offset,
                                  p.mainloop.stage_tokens / 8,
                                  p.row_groups.value(),
                                  1,
                                  p.scheduler.split,
                                  scheduler.slice(),
                                  scheduler.rank_of_first_slice()};

  if (uses_tma<F>(role) && ptx::elect_one()) prefetch_maps(p, role);
  if (role == kIssuer && ptx::elect_one()) {
    ptx::barrier_init(sums_barrier(), 1);
    ptx::fence_barrier_init();
    if (reduction.is_split()) reduction.open(4 * p.row_groups.value());
  }
  ring.initialize(producer_warps(F::format()), 1);
  // This comes before the trigger, or the next kernel could hold the columns while it waits for this one.
  if (warp == 0) {
    ptx::sync_warp();
    ptx::tmem_allocate(ptx::shared_base() + kTensorMemoryAddressOffset, p.columns);
    ptx::tmem_relinquish();
  }
  ptx::tcgen05_fence_before_sync();
  ptx::sync_block();
  ptx::tcgen05_fence_after_sync();
  const auto sums = ptx::load_shared<uint32_t>(ptx::shared_base() + kTensorMemoryAddressOffset);

  // No block may send partial sums until all have arrived at the cluster barrier. If the reduction reuses the ring,
  // they arrive after their last multiplication instead.
  const bool reuses_ring = p.reduction_offset == 0;
  if (reduction.is_split() && !reuses_ring) ptx::cluster_arrive();
  const auto wait_for_cluster = [&] {
    if (!reduction.is_split()) return;
    if (reuses_ring) ptx::cluster_arrive();
    ptx::cluster_wait();
  };

  if (role >= 0) {
    if (ptx::elect_one()) {
      role == kIssuer ? issue_steps<F>(p, ring, scheduler.steps(), sums)
                      : run_tma_producer<F>(role, p, ring, scheduler);
    }
    ptx::sync_warp();
    return wait_for_cluster();
  }

  wait_and_trigger<F>(p.mainloop);
  const Tile tile = scheduler.first();
  const Divisor::Result place = p.row_groups.divide(warp / 4);
  const int rank = place.quotient, group = place.remainder, row = group * kGroupRows;
  const GenericEpilogue<F, 2> epilogue(p.epilogue, tile.shifted(row),
                                       lesser(p.scheduler.raster.tile_rows - row, kGroupRows));
  ptx::barrier_wait(sums_barrier(), 0);
  wait_for_cluster();
  ptx::sync_warp();
  ptx::tcgen05_fence_after_sync();
  send_sums(reduction, sums, warp, warpgroups);
  ptx::tcgen05_fence_before_sync();
  ptx::sync_threads(kConsumersBarrier, warpgroups * kWarpgroupThreads);
  if (warp == 0) {
    ptx::tcgen05_fence_after_sync();
    ptx::tmem_free(sums, p.columns);
  }
  reduction.wait();
  epilogue.finish(reduction.share_of(group, rank, p.epilogue_warpgroups, tile.token));
}

}  // namespace hotgemm
