// The producer of x in a grouped product. Hopper's TMA cannot gather rows, so a whole warp copies them with cp.async.
// What a stage holds beyond the tokens that exist goes into sums that are dropped.
#pragma once

#include "kernels/element.cuh"
#include "kernels/pipeline/producer.cuh"

namespace hotgemm {

// How a step of x lies in a stage: as slabs for wgmma, here. A layout has `kRuns` runs of `kRunBytes` for each token.
template <class F>
struct SlabsOfX {
  static constexpr int kRuns = F::format().step().x_slabs, kRunBytes = kSlabRowBytes;

  static HOTGEMM_DEVICE int offset(int token, int byte) { return static_cast<int>(Slab<>{0}.at(token, byte)); }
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
      // A lone warp pays for each instruction and branch, so only a ragged last step works out how much to copy.
      const int whole = lesser(steps.end, static_cast<int>(x_.row_bytes) / kStepBytes);
      int step = steps.begin;
      const auto fill_stages = [&](int end, auto bring_x) {
#pragma unroll 1
        for (; step < end; ++step) {
          ring.wait_until_empty();
          bring_x(ring.stage() + mainloop_.operands[kXOperand].offset);
          if constexpr (F::format().has_blocks()) copy_scales(ring.stage(), step);
          ptx::copy_arrive(ring.full());
          ring.advance();
        }
      };
      if (by_tma()) return fill_stages(steps.end, [&](SharedAddress to) { load_box(to, ring.full(), step); });
      fill_stages(whole, [&](SharedAddress to) { copy_runs<Layout::kRuns>(to, step * kStepBytes + lane_byte(), 16); });
      fill_stages(steps.end, [&](SharedAddress to) { copy_ragged_step(to, step); });
    });
    ptx::copy_commit();
    ptx::copy_wait<0>();
  }

 private:
  static constexpr int kLanesPerToken = Layout::kRunBytes / 16, kTokensPerCopy = kWarpThreads / kLanesPerToken;
  static constexpr int kStepBytes = Layout::kRuns * Layout::kRunBytes, kRunStride = kTokens * Layout::kRunBytes;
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
    // Without a table, a tile's rows are consecutive: slots share a row only where each is a tile.
    const TokenSource& source = epilogue_.source;
    const int first = source.rows != nullptr ? tile.token : source.repeats.divide(tile.token).quotient;
    const auto row_of = [&](int token) {
      const int index = first + lesser(token, count_ - 1);
      return source.rows != nullptr ? ptx::load_coherent<int>(source.rows + index) : index;
    };
#pragma unroll
    for (int i = 0; i < kCopies; ++i) rows_[i] = row_of(i * kTurn + first_token());
#pragma unroll
    for (int i = 0; i < kScaleCopies && F::format().has_blocks(); ++i) scale_rows_[i] = row_of(scale_token(i));
  }

  [[nodiscard]] static HOTGEMM_DEVICE int lane_byte() { return lane_index() % kLanesPerToken * 16; }

  // Copies `bytes` of this lane's 16 in each of kRuns runs, which start at byte `start` of the rows.
  template <int kRuns>
  HOTGEMM_DEVICE void copy_runs(SharedAddress to, int start, int bytes) const {
    const uint8_t* from = kept(x_.data + start);
#pragma unroll
    for (int i = 0; i < kCopies; ++i) {
      // The last token stands in for those that would share a branch with it. A narrow stage has no room for them.
      if (i != 0 && (kTurn == 1 || i * kTurn % 32 == 0) && i * kTurn >= count_) break;
      const uint8_t* row = from + uint64_t{static_cast<uint32_t>(rows_[i])} * static_cast<uint32_t>(x_.row_stride);
      const int swizzled = i * kTurn % 8;
      const SharedAddress place =
          to + Layout::offset(swizzled + first_token(), lane_byte()) + (i * kTurn - swizzled) * Layout::kRunBytes;
#pragma unroll
      for (int run = 0; run < kRuns; ++run)
        ptx::copy_async(place + run * kRunStride, row + run * Layout::kRunBytes, bytes);
    }
  }

  HOTGEMM_DEVICE void copy_ragged_step(SharedAddress to, int step) const {
#pragma unroll 1
    for (int run = 0; run < Layout::kRuns; ++run) {
      const int start = step * kStepBytes + run * Layout::kRunBytes + lane_byte();
      const int bytes = kept(lesser(greater(static_cast<int>(x_.row_bytes) - start, 0), 16));
      copy_runs<1>(to + run * kRunStride, bytes > 0 ? start : 0, bytes);
    }
  }

  // Where the rows of x are in order already. The weight's producer expects these bytes with its own.
  HOTGEMM_DEVICE void load_box(SharedAddress to, SharedAddress full, int step) const {
    const TmaOperand& x = mainloop_.operands[kXOperand];
    if (warp_ != 0 || lane_index() != 0) return;
#pragma unroll
    for (int run = 0; run < Layout::kRuns; ++run) {
      const int4 at{step * x.inner_step + run * x.box_distance, rows_[0], 0, 0};
      ptx::tma_load(to + run * x.box_bytes, map_, at, full, Eviction::kNormal);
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
    const int corner = kept(lane_index()) % 4;  // worked out for each tile, to spare a register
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
    if (kIsStacked<F> && p.mainloop.late_trigger) {
      ptx::wait_for_previous_grid();
      ptx::let_next_grid_start();
    }
    if (scheduler.multicast().count > 1) ring.drain();
  } else if constexpr (F::format().has_groups()) {
    produce<1, kFences>(kScaleOperand, p, ring, scheduler);
  }
}

}  // namespace hotgemm
