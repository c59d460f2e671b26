// The consumers of the TMA pipeline: a warpgroup takes step after step out of the ring.
//
// How it multiplies a step is up to `Steps`, which holds the accumulators and has
//   kLeavesWgmmasRunning                 whether multiply() returns with its wgmmas still under way
//   kUsesWgmma
//   start(tile, first step)
//   with_variant(f)                      calls f with a tag for what the loop must know at compile time
//   multiply(tag, stage, next step)      which is skipped where the tag is IdleWarp
#pragma once

#include "kernels/pipeline/consumer_context.cuh"
#include "kernels/pipeline/producer.cuh"

namespace hotgemm {

template <class F, class Steps>
class Mainloop {
 public:
  // Whether one warpgroup alone keeps the tensor cores busy.
  static constexpr bool kKeepsTensorCoresBusy = Steps::kLeavesWgmmasRunning;

  HOTGEMM_DEVICE Mainloop(const ConsumerContext& context, const MulticastGroup& group)
      : steps_(context),
        x_is_gathered_(context.mainloop.operands[kXOperand].boxes == 0),
        releases_to_(kept(lane_index() < group.count ? group.first_rank + lane_index() * group.stride : -1)) {}

  // Sums every `stride`-th step of the range, from zero. Calls meanwhile(next step) once a step, with that step's
  // wgmmas under way where the format allows.
  template <class Meanwhile>
  HOTGEMM_DEVICE void run(Ring& ring, const Tile& tile, StepRange range, int stride, Meanwhile meanwhile) {
    steps_.start(tile, range.begin);
    steps_.with_variant([&](auto variant) HOTGEMM_INLINE {
#pragma unroll
      for (auto& sums : steps_.sums) {
        sums.clear();
        sums.pin();
      }
      // A stage that wgmmas may still be reading is released one step late, so that they follow each other closely.
      [[maybe_unused]] SharedAddress held = 0;
      [[maybe_unused]] int held_for = -1;
      int step = range.begin;
#pragma unroll 1
      do {
        step += stride;
        ring.wait_until_full();
        if (kIsStacked<F> && Steps::kUsesWgmma && x_is_gathered_) ptx::fence_async_proxy();
        if constexpr (!std::is_same_v<decltype(variant), IdleWarp>) steps_.multiply(variant, ring.stage(), step);
        if constexpr (Steps::kLeavesWgmmasRunning) {
          ptx::wgmma_wait<1>();
          release(held, held_for);
          held = ring.empty();
          held_for = releases_to_;
        } else {
          ptx::sync_warp();
          release(ring.empty(), releases_to_);
        }
        ring.advance();
        meanwhile(step);
      } while (step < range.end);
      if constexpr (Steps::kLeavesWgmmasRunning) {
        ptx::wgmma_wait<0>();
        release(held, held_for);
      }
#pragma unroll
      for (auto& sums : steps_.sums) sums.pin();
    });
  }

  // One n8 fragment of one repeat along M, in the units of the product.
  [[nodiscard]] HOTGEMM_DEVICE float4 sums(int repeat, int fragment) const {
    return steps_.sums[repeat].floats(fragment, F::format().weight.unit);
  }

  [[nodiscard]] HOTGEMM_DEVICE Steps& steps() { return steps_; }

 private:
  static HOTGEMM_DEVICE void release(SharedAddress empty, int rank) {
    if (rank >= 0) ptx::barrier_arrive(ptx::in_block(empty, rank));
  }

  Steps steps_;
  const bool x_is_gathered_;  // by cp.async, which writes through another proxy than wgmma reads
  const int releases_to_;     // the rank that this lane tells of an emptied stage, or -1
};

}  // namespace hotgemm
