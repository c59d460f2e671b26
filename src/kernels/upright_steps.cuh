// How a warpgroup of the upright kernel multiplies a step. These have the interface of the classes in steps.cuh, but
// the seat's row is a token, and the sums' columns are rows of the weight.
#pragma once

#include "kernels/steps.cuh"
#include "kernels/upright_outbox.cuh"

namespace hotgemm {

template <Format kFormat, int kStack, int kRows>
struct UprightPlainSteps : PlainSteps<kFormat, kStack, kRows> {
  using PlainSteps<kFormat, kStack, kRows>::PlainSteps;

  template <class F>
  HOTGEMM_DEVICE void with_variant(F f) const {
    f(nullptr);
  }

  HOTGEMM_DEVICE void multiply(std::nullptr_t /*variant*/, SharedAddress stage, int /*next_step*/) {
    ptx::wgmma_fence();
#pragma unroll
    for (int s = 0; s < kStack; ++s) {
      const SharedAddress x = stage + (kRows + this->seat.row + s * kStackRows) * kSlabRowBytes;
      multiply_slabs<typename Codec<kFormat>::Operand>(this->sums[s], x, stage, true);
    }
    ptx::wgmma_commit();
  }
};

// fp8 in blocks, for a tile that is one block of the weight wide.
template <int kStack, int kRows>
class UprightBlockSteps {
 public:
  static constexpr bool kLeavesWgmmasRunning = false;
  static_assert(kRows == kScaleBlock);

  explicit HOTGEMM_DEVICE UprightBlockSteps(const Seat& seat)
      : seat_(seat), x_scales_(kept(kXOffset + kStack * kStackRows * kSlabRowBytes + 4 * seat.lane_row())) {}

  // Each half of the tile's rows lies in one block. Under a gate, those are two blocks.
  HOTGEMM_DEVICE void start(const Tile& tile, int step) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      first_scale_[half] = kept(seat_.first_block_scale(weight_row<kRows>(seat_.rows, tile, half * kRows / 2)));
    }
    fetch_block_scales(step);
  }

  template <class F>
  HOTGEMM_DEVICE void with_variant(F f) const {
    f(nullptr);
  }

  HOTGEMM_DEVICE void multiply(std::nullptr_t /*variant*/, SharedAddress stage, int next_step) {
#pragma unroll
    for (int s = 0; s < kStack; ++s) {
      partial_.pin();
      ptx::wgmma_fence();
      multiply_slabs<e4m3>(partial_, stage + kXOffset + (seat_.row + s * kStackRows) * kSlabRowBytes, stage, false);
      ptx::wgmma_commit();
      float factors[2][2];  // by token and half
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        float& factor = factors[i / 2][i % 2];
        factor = ptx::load_shared<float>(stage + x_scales_ + 4 * (s * kStackRows + i / 2 * 8)) * block_scales_[i % 2];
        ptx::pin(factor);
      }
      if (s == kStack - 1) {
        fence_stage_reads();
        fetch_block_scales(next_step);
      }
      ptx::wgmma_wait<0>();
      partial_.pin();
      sums[s].for_each([&](float& sum, int octet, int e) {
        sum = fmaf(partial_.octets[octet][e], factors[e / 2][octet / (kRows / 16)], sum);
      });
    }
  }

  Sums<float, kRows> sums[kStack];

 private:
  static constexpr int kXOffset = kRows * kSlabRowBytes;

  HOTGEMM_DEVICE void fetch_block_scales(int step) {
#pragma unroll
    for (int half = 0; half < 2; ++half) block_scales_[half] = seat_.block_scale(first_scale_[half], step);
  }

  const Seat seat_;
  const uint32_t x_scales_;  // where in a stage this lane reads them
  int first_scale_[2] = {};
  float block_scales_[2] = {};  // of the coming step
  Sums<float, kRows> partial_ = {};
};

template <Format kFormat, int kStack, int kRows>
using UprightStepsOf =
    std::conditional_t<is_16_bit(kFormat), UprightPlainSteps<kFormat, kStack, kRows>, UprightBlockSteps<kStack, kRows>>;

}  // namespace hotgemm
