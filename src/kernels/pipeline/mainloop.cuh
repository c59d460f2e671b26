// The consuming half of the TMA pipeline: a warpgroup takes step after step out of the ring.
#pragma once

#include "kernels/pipeline/producer.cuh"
#include "kernels/pipeline/wgmma_steps.cuh"

namespace hotgemm {

template <Format kFormat, int kMRepeat, int kTokens, class Steps = StepsOf<kFormat, kMRepeat, kTokens>>
class Mainloop {
 public:
  static constexpr bool kKeepsTensorCoresBusy = Steps::kLeavesWgmmasRunning;  // even with no other warpgroup

  HOTGEMM_DEVICE Mainloop(const ConsumerContext& context, const MulticastGroup& multicast)
      : steps_(context),
        releases_to_(
            kept(lane_index() < multicast.count ? multicast.first_rank + lane_index() * multicast.stride : -1)) {}

  // Sums every `stride`-th step of the range, from zero. Calls meanwhile(next step) once a step, with that step's
  // wgmmas under way where the format allows.
  template <class Meanwhile>
  HOTGEMM_DEVICE void run(Ring& ring, const Tile& tile, StepRange range, int stride, Meanwhile meanwhile) {
    steps_.start(tile, range.begin);
    steps_.with_variant([&](auto variant) {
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
        steps_.multiply(variant, ring.stage(), step);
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

  [[nodiscard]] HOTGEMM_DEVICE float4 sums(int s, int fragment) const {
    return to_floats<kFormat>(steps_.sums[s].fragments[fragment]);
  }

  [[nodiscard]] HOTGEMM_DEVICE auto& all_sums() { return steps_.sums; }

 private:
  static HOTGEMM_DEVICE void release(SharedAddress empty, int rank) {
    if (rank >= 0) ptx::barrier_arrive(ptx::in_block(empty, rank));
  }

  Steps steps_;
  const int releases_to_;  // the rank that this lane tells of an emptied stage, or -1
};

}  // namespace hotgemm
