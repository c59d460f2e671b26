// The narrow kernel: a swapped tile of up to 24 tokens, for weights that are dequantized in registers. A wgmma takes 32
// clocks however few its tokens, which is too slow for a stream of such weights, so this kernel uses mma.sync.
//
//                one step: two of the format's
//              +-------------------------------+
//     warp 0   |  16 rows, by TMA              |      +---------------------------+
//     warp 1   |                               |  x   | kTokens, by cp.async, or  |
//     warp 2   |                               |      | from the fused prologue   |
//     warp 3   |                               |      +---------------------------+
//              +-------------------------------+
//     Warpgroups and blocks divide rows and K as in swapped.cuh.
#pragma once

#include "kernels/pipeline/gather.cuh"
#include "kernels/pipeline/narrow_steps.cuh"
#include "kernels/prologue/fused.cuh"
#include "kernels/sm90/swapped_block.cuh"

namespace hotgemm {

// For the gathering producer.
struct NarrowX {
  static constexpr int kRuns = 1, kRunBytes = kNarrowTokenBytes;

  static HOTGEMM_DEVICE int offset(int token, int byte) { return narrow_x_offset(token, byte); }
};

// x goes by cp.async, from a whole warp. An SM's TMA works through one queue, where these few bytes, which everything
// waits for, would stand behind all the weights that this kernel and the next have asked for.
template <int kTokens>
HOTGEMM_DEVICE void copy_narrow_x(const SwappedParams& p, Ring ring, const Tile& tile, StepRange steps) {
  const int tokens = tile.token_end - tile.token;
  const int byte = 16 * lane_index();
  const uint8_t* first_row = p.x.row(tile.batch, tile.token);
  const auto whole_steps = static_cast<int>(p.x.row_bytes / kNarrowTokenBytes);
  const auto copy_step = [&](int64_t offset, int bytes) {
    const SharedAddress to = ring.stage() + p.mainloop.operands[kXOperand].offset;
    const uint8_t* from = first_row + offset;
    ring.wait_until_empty();
#pragma unroll
    for (int token = 0; token < kTokens; ++token, from += p.x.row_stride) {
      if (token < tokens) ptx::copy_async(to + narrow_x_offset(token, byte), from, bytes);
    }
    ptx::copy_arrive(ring.full());
    ring.advance();
  };

  ptx::wait_for_previous_grid();
#pragma unroll 1
  for (int step = steps.begin; step < lesser(steps.end, whole_steps); ++step) {
    copy_step(int64_t{step} * kNarrowTokenBytes + byte, 16);
  }
  if (steps.end > whole_steps) {
    const int bytes = lesser(greater(static_cast<int>(p.x.row_bytes % kNarrowTokenBytes) - byte, 0), 16);
    copy_step(int64_t{whole_steps} * kNarrowTokenBytes + (bytes > 0 ? byte : 0), bytes);
  }
  ptx::copy_commit();
  ptx::copy_wait<0>();
}

// The compiler spends all the registers that the launch bounds leave it. For later cards it needs a few more.
HOTGEMM_CONSTEXPR int narrow_bound(int tokens, bool grouped, int spare_warpgroups) {
  const int warpgroups = 512 / narrow_registers(tokens, grouped) - spare_warpgroups;
  return greater(warpgroups, narrow_max_warpgroups(tokens, grouped) + 1) * kWarpgroupThreads;
}

template <class F, int kTokens>
__global__ void __launch_bounds__(narrow_bound(kTokens, kIsStacked<F>, HOTGEMM_FROM_SM100(1 +) 0), 1)
    narrow(const __grid_constant__ SwappedParams p) {
  constexpr Geometry kStep = narrow_step(F::format());
  constexpr bool kCanFuse = can_fuse_prologue(kTokens);
  const SwappedBlock<F, kTokens, kSplitK> block(p);
  const auto& scheduler = block.scheduler;
  const int producer = block.producer();
  const bool fused = kCanFuse && p.mainloop.fused_prologue;
  if (producer >= 0 && producer != kXOperand && ptx::elect_one()) prefetch_maps(p, producer);
  if constexpr (!kIsStacked<F>) {
    if (producer < 0) prefetch_first_steps<kStep.weight_bytes()>(p, scheduler, block.consumer_threads());
  }
  block.set_up(gathering_arrivals(F::format(), fused ? 0 : 1));

  if (producer >= 0) {
    if (producer != kXOperand) {
      if (ptx::elect_one()) produce_weight<F, kStep.weight_slabs>(producer, p, block.ring, scheduler);
    } else if (!fused) {
      if constexpr (kIsStacked<F>) {
        GatheringProducer<F, NarrowX, kTokens>(p).run(block.ring, scheduler);
      } else {
        copy_narrow_x<kTokens>(p, block.ring, scheduler.first(), scheduler.steps());
      }
    }
    return block.end_producer();
  }

  Mainloop<F, NarrowSteps<F, kTokens>> mainloop(block.context(), scheduler.multicast());
  mainloop.steps().fused_x_origin = scheduler.steps().begin + p.k_partitions;
  if (fused) prefetch_gain(p.raw, block.consumer_threads());
  constexpr bool kHasSpareRegisters = !kIsStacked<F> && !F::Dequantizer::kLeavesScale;
  block.template consume<kHasSpareRegisters>(mainloop, [&](const auto& scales) {
    if constexpr (kCanFuse) {
      if (fused) return fused_prologue<F>(p, scheduler.steps(), block.consumer_threads());
    }
    scales.fetch();
  });
}

}  // namespace hotgemm
