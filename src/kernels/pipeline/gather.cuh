// The producer of x in a grouped product. Hopper's TMA cannot gather rows, so a whole warp copies them with cp.async.
// What a stage holds beyond the tokens that exist goes into sums that are dropped.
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

// One of kWarps warps that take turns at a tile's tokens. All of its lanes arrive at the stage's barrier.
template <class F, class Layout, int kTokens, int kWarps = 1>
class GatheringProducer {
 public:
  template <class Params>
  HOTGEMM_DEVICE explicit GatheringProducer(const Params& p, int warp = 0)
      : mainloop_(p.mainloop), epilogue_(p.epilogue), x_(p.x), map_(p.maps.usual[kXOperand]), warp_(warp) {}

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
        by_tma() ? load_box(ring, step) : copy_tokens(ring.stage(), step);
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
  static constexpr int kTurn = kWarps * kTokensPerCopy;  // tokens from one copy of a warp to its next
  static constexpr int kCopies = kTokens / kTurn, kScaleCopies = ceil_div(kTokens, kWarps* kWarpThreads);

  [[nodiscard]] HOTGEMM_DEVICE bool by_tma() const { return kWarps > 1 && mainloop_.operands[kXOperand].boxes != 0; }
  [[nodiscard]] HOTGEMM_DEVICE int first_token() const {
    return warp_ * kTokensPerCopy + lane_index() / kLanesPerToken;
  }
  [[nodiscard]] HOTGEMM_DEVICE int scale_token(int i) const {
    return (i * kWarps + warp_) * kWarpThreads + lane_index();
  }

  // A lone warp runs at its instructions' latency, so each lane keeps all its rows in registers. With a shuffle for
  // each, a step's copies take three times as long as its wgmmas.
  HOTGEMM_DEVICE void find_rows(const Tile& tile) {
    count_ = lesser(tile.token_end - tile.token, kTokens);
    const auto row_of = [&](int token) { return row_of_x(epilogue_.source, tile.token + lesser(token, count_ - 1)); };
#pragma unroll
    for (int i = 0; i < kCopies; ++i) rows_[i] = row_of(i * kTurn + first_token());
#pragma unroll
    for (int i = 0; i < kScaleCopies && F::format().has_blocks(); ++i) scale_rows_[i] = row_of(scale_token(i));
  }

  HOTGEMM_DEVICE void copy_tokens(SharedAddress stage, int step) const {
    const int byte = lane_index() % kLanesPerToken * 16;
    const SharedAddress to = stage + mainloop_.operands[kXOperand].offset;
#pragma unroll
    for (int run = 0; run < Layout::kRuns; ++run) {
      const int start = (step * Layout::kRuns + run) * Layout::kRunBytes + byte;
      const int bytes = lesser(greater(static_cast<int>(x_.row_bytes) - start, 0), 16);
      const uint8_t* from = kept(x_.data + (bytes > 0 ? start : 0));
#pragma unroll
      for (int i = 0; i < kCopies; ++i) {
        // The last token stands in for those that would share a branch with it. A narrow stage has no room for them.
        if ((kTurn == 1 || i * kTurn % 16 == 0) && i * kTurn >= count_) break;
        const int swizzled = i * kTurn % 8, whole = i * kTurn - swizzled;
        const uint64_t offset = uint64_t{static_cast<uint32_t>(rows_[i])} * static_cast<uint32_t>(x_.row_stride);
        ptx::copy_async(to + Layout::offset(swizzled + first_token(), run, byte) + whole * Layout::kRunBytes,
                        from + offset, bytes);
      }
    }
  }

  // Where the rows of x are in order already. The weight's producer expects these bytes with its own.
  HOTGEMM_DEVICE void load_box(const Ring& ring, int step) const {
    const TmaOperand& x = mainloop_.operands[kXOperand];
    if (warp_ != 0 || lane_index() != 0) return;
#pragma unroll
    for (int run = 0; run < Layout::kRuns; ++run) {
      ptx::tma_load(ring.stage() + x.offset + run * x.box_bytes, map_,
                    {step * x.inner_step + run * x.box_distance, rows_[0], 0, 0}, ring.full(), Eviction::kNormal);
    }
  }

  HOTGEMM_DEVICE void copy_scales(SharedAddress stage, int step) const {
    const float* scales = mainloop_.scales.x + int64_t{step} * mainloop_.scales.x_pitch;
#pragma unroll
    for (int i = 0; i < kScaleCopies; ++i) {
      const SharedAddress to = stage + mainloop_.operands[kScaleOperand].offset + 4 * scale_token(i);
      if (scale_token(i) < count_) ptx::copy_word_async(to, scales + scale_rows_[i]);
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
  const CUtensorMap& map_;
  const int warp_;
  int count_ = 0;  // of the tile's tokens
  int rows_[kCopies] = {}, scale_rows_[kScaleCopies] = {};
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
