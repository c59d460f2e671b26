// Steps of fp8 and fp32, whose wgmmas go into partial sums that are then added up in registers. mainloop.cuh describes
// the interface.
#pragma once

#include "formats/dense.h"
#include "kernels/pipeline/wgmma_slabs.cuh"

namespace hotgemm {

template <class F, int kMRepeat, int kTokens>
class PromotedSteps {
 public:
  static constexpr bool kUsesWgmma = true, kLeavesWgmmasRunning = false;

  explicit HOTGEMM_DEVICE PromotedSteps(const ConsumerContext& context) : context_(context) {}

  // The planner sees to it that a lane's two rows lie in one block.
  HOTGEMM_DEVICE void start(const Tile& tile, int step) {
    tokens_ = tile.token_end - tile.token;
    if constexpr (kBlocks) {
      if (kIsStacked<F>) expert_ = tile.batch;
#pragma unroll
      for (int m = 0; m < kMRepeat; ++m) {
        const int row = context_.rows.in_weight(tile.row + context_.lane_row() + m * kRepeatRows);
        first_scale_[m] = kept(context_.first_block_scale(row));
      }
      fetch_block_scale(0, step);
    }
  }

  // The tag holds a step's partial sums.
  template <class Function>
  HOTGEMM_DEVICE void with_variant(Function f) const {
    with_width<F, kTokens>(tokens_,
                           [&](auto width) HOTGEMM_INLINE { f(Accumulator<float, decltype(width)::value>{}); });
  }

  // One round for each order of product, the least significant first. Only fp32 has more than one.
  template <int kWidth>
  HOTGEMM_DEVICE void multiply(Accumulator<float, kWidth>& partial, SharedAddress stage, int next_step) {
    const int weight_slab_bytes = context_.tile_rows * kSlabRowBytes;
    const SharedAddress x = stage + kTerms * weight_slab_bytes;
#pragma unroll
    for (int round = 0; round < kMRepeat * kTerms; ++round) {
      const int m = round / kTerms;
      const int order = kTerms - 1 - round % kTerms;
      const SharedAddress weight = stage + (context_.row + m * kRepeatRows) * kSlabRowBytes;
      partial.pin();
      ptx::wgmma_fence();
#pragma unroll
      for (int i = 0; i <= order; ++i) {
        multiply_slabs<MmaType<F>>(partial, weight + i * weight_slab_bytes, x + (order - i) * kXSlabBytes, i > 0);
      }
      ptx::wgmma_commit();
      promote(partial, m, order, x + kXSlabBytes + lane_index() % 4 * 8);
      if constexpr (kBlocks) {
        m + 1 < kMRepeat ? fetch_block_scale(m + 1, next_step - 1) : fetch_block_scale(0, next_step);
      }
    }
  }

  Accumulator<float, kTokens> sums[kMRepeat];

 private:
  static constexpr int kTerms = F::format().terms();
  static constexpr int kXSlabBytes = kTokens * kSlabRowBytes;
  static constexpr bool kBlocks = F::format().has_blocks();

  HOTGEMM_DEVICE void fetch_block_scale(int m, int step) {
    block_scale_ = context_.block_scale(first_scale_[m], step, kIsStacked<F> ? expert_ : 0);
  }

  // The tensor cores idle unless this is over before the other warpgroup's wgmmas are. So as many factors as there are
  // registers for are worked out while our own still run.
  template <int kWidth>
  HOTGEMM_DEVICE void promote(Accumulator<float, kWidth>& partial, int m, int order, SharedAddress x_scales) {
    constexpr int kFragments = kWidth / 8;
    constexpr int kSpareRegisters = (kMRepeat * kTokens <= 128 ? 142 : 196) - (kMRepeat * kTokens + kWidth) / 2;
    constexpr int kEarly = lesser(kFragments, greater(kSpareRegisters / 2, 2));
    const auto factors_of = [&](int fragment) -> float2 {
      if constexpr (!kBlocks) return {worth_of_order(order), worth_of_order(order)};
      const auto scales = ptx::load_shared<float2>(x_scales + 32 * fragment);
      return {scales.x * block_scale_, scales.y * block_scale_};
    };
    float2 factors[kFragments];
    if constexpr (kBlocks) ptx::sync_warp();  // or the compiler puts these loads between the wgmmas
#pragma unroll
    for (int i = 0; i < kEarly; ++i) {
      factors[i] = factors_of(i);
      if constexpr (kBlocks) {
        ptx::pin(factors[i].x);
        ptx::pin(factors[i].y);
      }
    }
    ptx::wgmma_wait<0>();
    partial.pin();
    first_tokens<kWidth>(sums[m]).for_each([&](float& sum, int i, int e) {
      sum = fmaf(partial.fragments[i][e], e % 2 == 0 ? factors[i].x : factors[i].y, sum);
      if (e == 3 && i + kEarly < kFragments) factors[(i + kEarly) % kFragments] = factors_of(i + kEarly);
    });
  }

  const ConsumerContext context_;
  int tokens_ = 0, expert_ = 0;
  int first_scale_[kMRepeat] = {};
  float block_scale_ = 0;  // of the next round
};

// fp8 in a wide grouped tile, which is too narrow for two warpgroups to hide each other's promotion. Each repeat has
// partial sums of its own, so the second's wgmmas run while the first's are promoted.
template <class F, int kTokens>
class OverlappedPromotedSteps {
 public:
  static constexpr bool kUsesWgmma = true, kLeavesWgmmasRunning = false;

  template <int kWidth>
  struct Partials {
    Accumulator<float, kWidth> of[2];
  };

  explicit HOTGEMM_DEVICE OverlappedPromotedSteps(const ConsumerContext& context) : context_(context) {}

  HOTGEMM_DEVICE void start(const Tile& tile, int step) {
    tile_ = tile;
    if constexpr (kBlocks) {
#pragma unroll
      for (int m = 0; m < 2; ++m) {
        const int row = context_.rows.in_weight(tile.row + context_.lane_row() + m * kRepeatRows);
        first_scale_[m] = kept(context_.first_block_scale(row));
      }
      fetch_block_scales(step);
    }
  }

  template <class Function>
  HOTGEMM_DEVICE void with_variant(Function f) const {
    with_width<F, kTokens>(tile_.token_end - tile_.token,
                           [&](auto width) HOTGEMM_INLINE { f(Partials<decltype(width)::value>{}); });
  }

  template <int kWidth>
  HOTGEMM_DEVICE void multiply(Partials<kWidth>& partials, SharedAddress stage, int next_step) {
    const SharedAddress x = stage + context_.tile_rows * kSlabRowBytes;
#pragma unroll
    for (int m = 0; m < 2; ++m) {
      const SharedAddress weight = stage + (context_.row + m * kRepeatRows) * kSlabRowBytes;
      partials.of[m].pin();
      ptx::wgmma_fence();
      multiply_slabs<e4m3>(partials.of[m], weight, x, false);
      ptx::wgmma_commit();
    }
    const float scales[2] = {block_scales_[0], block_scales_[1]};
    if constexpr (kBlocks) fetch_block_scales(next_step);  // so early that the next step's proxy fence need not wait
    const SharedAddress x_scales = x + kTokens * kSlabRowBytes + lane_index() % 4 * 8;
    ptx::wgmma_wait<1>();
    promote(partials.of[0], 0, scales[0], x_scales);
    ptx::wgmma_wait<0>();
    promote(partials.of[1], 1, scales[1], x_scales);
  }

  Accumulator<float, kTokens> sums[2];

 private:
  static constexpr bool kBlocks = F::format().has_blocks();

  HOTGEMM_DEVICE void fetch_block_scales(int step) {
#pragma unroll
    for (int m = 0; m < 2; ++m) block_scales_[m] = context_.block_scale(first_scale_[m], step, tile_.batch);
  }

  template <int kWidth>
  HOTGEMM_DEVICE void promote(Accumulator<float, kWidth>& partial, int m, float block_scale, SharedAddress x_scales) {
    partial.pin();
    float2 factors{1, 1};
    first_tokens<kWidth>(sums[m]).for_each([&](float& sum, int i, int e) {
      if (kBlocks && e == 0) {
        const auto of_x = ptx::load_shared<float2>(x_scales + 32 * i);
        factors = {of_x.x * block_scale, of_x.y * block_scale};
      }
      sum = fmaf(partial.fragments[i][e], e % 2 == 0 ? factors.x : factors.y, sum);
    });
  }

  const ConsumerContext context_;
  Tile tile_ = {};
  int first_scale_[2] = {};
  float block_scales_[2] = {};  // of the coming step
};

template <class F, int kMRepeat, int kTokens>
using PromotingSteps = std::conditional_t<kIsStacked<F> && kMRepeat == 2, OverlappedPromotedSteps<F, kTokens>,
                                          PromotedSteps<F, kMRepeat, kTokens>>;

}  // namespace hotgemm
