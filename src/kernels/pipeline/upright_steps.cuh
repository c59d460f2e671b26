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

// fp8 in blocks, for a tile that is one block of the weight wide.
template <class F, int kMRepeat, int kRows>
class UprightBlockSteps {
 public:
  static constexpr bool kUsesWgmma = true, kLeavesWgmmasRunning = false;
  static_assert(kRows == kScaleBlock);

  explicit HOTGEMM_DEVICE UprightBlockSteps(const ConsumerContext& context)
      : context_(context),
        x_scales_(kept(kXOffset + kMRepeat * kRepeatRows * kSlabRowBytes + 4 * context.lane_row())) {}

  // Each half of the tile's rows lies in one block. Under a gate, those are two blocks.
  HOTGEMM_DEVICE void start(const Tile& tile, int step) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      first_scale_[half] = kept(context_.first_block_scale(weight_row<kRows>(context_.rows, tile, half * kRows / 2)));
    }
    fetch_block_scales(step);
  }

  template <class Function>
  HOTGEMM_DEVICE void with_variant(Function f) const {
    f(nullptr);
  }

  HOTGEMM_DEVICE void multiply(std::nullptr_t /*variant*/, SharedAddress stage, int next_step) {
#pragma unroll
    for (int m = 0; m < kMRepeat; ++m) {
      partial_.pin();
      ptx::wgmma_fence();
      multiply_slabs<e4m3>(partial_, stage + kXOffset + (context_.row + m * kRepeatRows) * kSlabRowBytes, stage, false);
      ptx::wgmma_commit();
      float factors[2][2];  // by token and half
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        float& factor = factors[i / 2][i % 2];
        factor = ptx::load_shared<float>(stage + x_scales_ + 4 * (m * kRepeatRows + i / 2 * 8)) * block_scales_[i % 2];
        ptx::pin(factor);
      }
      if (m == kMRepeat - 1) fetch_block_scales(next_step);
      ptx::wgmma_wait<0>();
      partial_.pin();
      sums[m].for_each([&](float& sum, int fragment, int e) {
        sum = fmaf(partial_.fragments[fragment][e], factors[e / 2][fragment / (kRows / 16)], sum);
      });
    }
  }

  Accumulator<float, kRows> sums[kMRepeat];

 private:
  static constexpr int kXOffset = kRows * kSlabRowBytes;

  HOTGEMM_DEVICE void fetch_block_scales(int step) {
#pragma unroll
    for (int half = 0; half < 2; ++half) block_scales_[half] = context_.block_scale(first_scale_[half], step);
  }

  const ConsumerContext context_;
  const uint32_t x_scales_;  // where in a stage this lane reads them
  int first_scale_[2] = {};
  float block_scales_[2] = {};  // of the coming step
  Accumulator<float, kRows> partial_ = {};
};

template <class F, int kMRepeat, int kRows>
using UprightMainloop = Mainloop<F, std::conditional_t<F::format().has_blocks(), UprightBlockSteps<F, kMRepeat, kRows>,
                                                       UprightPlainSteps<F, kMRepeat, kRows>>>;

}  // namespace hotgemm
