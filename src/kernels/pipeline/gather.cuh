// The producer of x in a grouped product. Hopper's TMA cannot gather rows, so a whole warp copies them with cp.async.
// It copies only tokens that exist. What a stage holds beyond them goes into sums that are dropped.
#pragma once

#include "kernels/element.cuh"
#include "kernels/pipeline/producer.cuh"

namespace hotgemm {

// How a step of x lies in a stage: as slabs for wgmma, here. A layout has `kRuns` runs of `kRunBytes` for each token.
template <class F, int kTileTokens>
struct SlabsOfX {
  static constexpr int kRuns = F::format().step().x_slabs, kRunBytes = kSlabRowBytes;

  static HOTGEMM_DEVICE int offset(int token, int run, int byte) {
    return static_cast<int>(Slab<>{0}.at(run * kTileTokens + token, byte));
  }
};

// A warp that gathers kTokens of each tile's tokens, from `first` on. All of its lanes arrive at the stage's barrier.
template <class F, class Layout, int kTokens>
class GatheringProducer {
 public:
  template <class Params>
  HOTGEMM_DEVICE GatheringProducer(const Params& p, int first)
      : mainloop_(p.mainloop), epilogue_(p.epilogue), x_(p.x), first_(first) {}

  template <class Scheduler>
  HOTGEMM_DEVICE void run(Ring ring, const Scheduler& scheduler) {
    scheduler.for_each([&](const Tile& tile, bool /*last*/) {
      find_rows(tile);
      const StepRange steps = scheduler.steps();
      if constexpr (F::format().has_blocks()) prefetch_block_scales(tile, steps);
      ptx::wait_for_previous_grid();
#pragma unroll 1
      for (int step = steps.begin; step < steps.end; ++step) {
        ring.wait_until_empty();
        copy_tokens(ring.stage() + mainloop_.operands[kXOperand].offset, step);
        if constexpr (F::format().has_blocks()) copy_scales(ring.stage(), step);
        ptx::copy_arrive(ring.full());
        ring.advance();
      }
    });
    ptx::copy_commit();
    ptx::copy_wait<0>();
  }

 private:
  static constexpr int kLanesPerToken = Layout::kRunBytes / 16, kTokensPerCopy = kWarpThreads / kLanesPerToken;
  static constexpr int kRowsPerLane = ceil_div(kTokens, kWarpThreads);

  // Lane l keeps the rows of tokens l, l + 32 and so on.
  HOTGEMM_DEVICE void find_rows(const Tile& tile) {
    count_ = tile.token_end - tile.token - first_;
#pragma unroll
    for (int i = 0; i < kRowsPerLane; ++i) {
      const int token = i * kWarpThreads + lane_index();
      rows_[i] = token < count_ ? row_of_x<F>(epilogue_.source, tile.token + first_ + token) : 0;
    }
  }

  HOTGEMM_DEVICE void copy_tokens(SharedAddress to, int step) const {
    const int byte = lane_index() % kLanesPerToken * 16, lane_token = lane_index() / kLanesPerToken;
    const uint8_t* from[Layout::kRuns];
    int bytes[Layout::kRuns];
#pragma unroll
    for (int run = 0; run < Layout::kRuns; ++run) {
      const int start = (step * Layout::kRuns + run) * Layout::kRunBytes + byte;
      bytes[run] = lesser(greater(static_cast<int>(x_.row_bytes) - start, 0), 16);
      from[run] = x_.data + (bytes[run] > 0 ? start : 0);
    }
#pragma unroll
    for (int copy = 0; copy < kTokens / kTokensPerCopy; ++copy) {
      const int base = copy * kTokensPerCopy, token = base + lane_token;
      if (copy % 4 == 0 && base >= count_) break;
      const auto row = static_cast<uint32_t>(ptx::shuffle_int(rows_[base / kWarpThreads], token % kWarpThreads));
      const uint64_t offset = uint64_t{row} * static_cast<uint32_t>(x_.row_stride);
#pragma unroll
      for (int run = 0; run < Layout::kRuns; ++run) {
        const SharedAddress place = to + first_ * Layout::kRunBytes + Layout::offset(token, run, byte);
        if (token < count_) ptx::copy_async(place, from[run] + offset, bytes[run]);
      }
    }
  }

  HOTGEMM_DEVICE void copy_scales(SharedAddress stage, int step) const {
    const float* scales = mainloop_.scales.x + int64_t{step} * mainloop_.scales.x_pitch;
#pragma unroll
    for (int i = 0; i < kRowsPerLane; ++i) {
      const int token = i * kWarpThreads + lane_index();
      const SharedAddress to = stage + mainloop_.operands[kScaleOperand].offset + 4 * (first_ + token);
      if (token < lesser(count_, kTokens)) ptx::copy_word_async(to, scales + rows_[i]);
    }
  }

  // Consumers read the weight's scales for themselves, and should not have to wait for DRAM. A lane takes every eighth
  // step of one block of rows; a tile has rows from up to four.
  HOTGEMM_DEVICE void prefetch_block_scales(const Tile& tile, StepRange steps) const {
    const InnerScaleParams& scales = mainloop_.scales;
    const int corner = lane_index() % 4;
    const int row = epilogue_.rows.in_weight(tile.row + corner / 2 * kRepeatRows + corner % 2);
    const uint32_t* first = scales.entries + tile.batch * scales.expert_words + row / kScaleBlock * scales.entry_pitch;
    ptx::prefetch_l2(first + lesser(steps.begin + lane_index() / 4 * 8, steps.end - 1));
  }

  const MainloopParams& mainloop_;
  const EpilogueParams& epilogue_;
  const Operand& x_;
  const int first_;
  int count_ = 0;  // of the tile's tokens from `first_` on, which may be more than kTokens
  int rows_[kRowsPerLane] = {};
};

// The arrivals that fill a stage, where `gathering_warps` bring x. They also bring its scales, if it has any.
HOTGEMM_CONSTEXPR int gathering_arrivals(const Format& format, int gathering_warps) {
  return (format.has_groups() ? 2 : 1) + gathering_warps * kWarpThreads;
}

// One thread of the weight's producer warp calls it, and one of its scales'.
template <class F, int kWeightSlabs, class Params, class Scheduler>
HOTGEMM_DEVICE void produce_weight(int warp, const Params& p, Ring ring, const Scheduler& scheduler) {
  constexpr bool kFences = F::format().is_dequantized();
  if (warp == kWeightOperand) {
    produce<kWeightSlabs, kFences>(kWeightOperand, p, ring, scheduler);
    if (kIsStacked<F> && p.mainloop.trigger == Trigger::kAfterLoads) {
      ptx::wait_for_previous_grid();
      ptx::let_next_grid_start();
    }
  } else if constexpr (F::format().has_groups()) {
    produce<1, kFences>(kScaleOperand, p, ring, scheduler);
  }
}

}  // namespace hotgemm
