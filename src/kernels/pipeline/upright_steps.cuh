// How a warpgroup of the upright kernel multiplies a step. mainloop.cuh describes the interface. Here the context's
// row is a token, and the accumulators' columns are rows of the weight.
#pragma once

#include "kernels/epilogue/upright_tma.cuh"
#include "kernels/pipeline/wgmma_steps.cuh"

namespace hotgemm {

template <class F, int kMRepeat, int kRows>
struct UprightPlainSteps : PlainSteps<F, kMRepeat, kRows> {
  using PlainSteps<F, kMRepeat, kRows>::PlainSteps;

  template <class Function>
  HOTGEMM_DEVICE void with_variant(Function f) const {
    f(nullptr);
  }

  HOTGEMM_DEVICE void multiply(std::nullptr_t /*variant*/, SharedAddress stage, int /*next_step*/) {
    ptx::wgmma_fence();
#pragma unroll
    for (int m = 0; m < kMRepeat; ++m) {
      const SharedAddress x = stage + (kRows + this->context.row + m * kRepeatRows) * kSlabRowBytes;
      multiply_slabs<MmaType<F>>(this->sums[m], x, stage, true);
    }
    ptx::wgmma_commit();
  }
};

// fp8 in blocks, for a tile that is one or two blocks of the weight wide. A round multiplies 64 tokens by 128 rows.
template <class F, int kMRepeat, int kRows>
class UprightBlockSteps {
 public:
  static constexpr bool kUsesWgmma = true, kLeavesWgmmasRunning = false;
  static_assert(kRows == kScaleBlock || kRows == 2 * kScaleBlock);

  explicit HOTGEMM_DEVICE UprightBlockSteps(const ConsumerContext& context)
      : context_(context),
        x_scales_(kept(kXOffset + kMRepeat * kRepeatRows * kSlabRowBytes + 4 * context.lane_row())) {}

  // Each half of the tile's rows lies in one block.
  HOTGEMM_DEVICE void start(const Tile& tile, int step) {
    if constexpr (kIsStacked<F>) {
      expert_ = tile.batch;
      has_tokens_ = tile.token + context_.row < tile.token_end;
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      first_scale_[half] = kept(context_.first_block_scale(weight_row<kRows>(context_.rows, tile, half * kRows / 2)));
    }
    fetch_block_scales(step);
  }

  template <class Function>
  HOTGEMM_DEVICE void with_variant(Function f) const {
    !kIsStacked<F> || has_tokens_ ? f(nullptr) : f(IdleWarp{});
  }

  HOTGEMM_DEVICE void multiply(std::nullptr_t /*variant*/, SharedAddress stage, int next_step) {
#pragma unroll
    for (int round = 0; round < kMRepeat * kBlocks; ++round) {
      const int m = round / kBlocks, block = round % kBlocks;
      partial_.pin();
      ptx::wgmma_fence();
      multiply_slabs<e4m3>(partial_, stage + kXOffset + (context_.row + m * kRepeatRows) * kSlabRowBytes,
                           stage + block * kScaleBlock * kSlabRowBytes, false);
      ptx::wgmma_commit();
      float factors[2][kHalves];  // by token and half
#pragma unroll
      for (int i = 0; i < 2 * kHalves; ++i) {
        const int token = i / kHalves, half = i % kHalves;
        const auto x_scale = ptx::load_shared<float>(stage + x_scales_ + 4 * (m * kRepeatRows + 8 * token));
        factors[token][half] = x_scale * block_scales_[block + half];
        ptx::pin(factors[token][half]);
      }
      if (round == kMRepeat * kBlocks - 1) fetch_block_scales(next_step);
      ptx::wgmma_wait<0>();
      partial_.pin();
      partial_.for_each([&](float& part, int fragment, int e) {
        float& sum = sums[m].fragments[block * kScaleBlock / 8 + fragment][e];
        sum = fmaf(part, factors[e / 2][fragment / (kRows / 16)], sum);
      });
    }
  }

  Accumulator<float, kRows> sums[kMRepeat];

 private:
  static constexpr int kXOffset = kRows * kSlabRowBytes;
  static constexpr int kBlocks = kRows / kScaleBlock, kHalves = 2 / kBlocks;  // of the tile, and in a round

  HOTGEMM_DEVICE void fetch_block_scales(int step) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      block_scales_[half] = context_.block_scale(first_scale_[half], step, kIsStacked<F> ? expert_ : 0);
    }
  }

  const ConsumerContext context_;
  const uint32_t x_scales_;  // where in a stage this lane reads them
  int expert_ = 0;
  bool has_tokens_ = true;
  int first_scale_[2] = {};
  float block_scales_[2] = {};  // of the coming step
  Accumulator<float, kScaleBlock> partial_ = {};
};

template <class F, int kMRepeat, int kRows>
using UprightMainloop = Mainloop<F, std::conditional_t<F::format().has_blocks(), UprightBlockSteps<F, kMRepeat, kRows>,
                                                       UprightPlainSteps<F, kMRepeat, kRows>>>;

}  // namespace hotgemm
