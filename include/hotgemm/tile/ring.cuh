// A ring of stages in shared memory, which loaders fill and consumers drain in the same order.
#pragma once

#include <hotgemm/tile/slab.cuh>

namespace hotgemm {

// One thread's place in the ring. Each stage has two mbarriers: "full" counts loaders and their bytes, and "empty"
// counts consumers.
class Ring {
 public:
  static constexpr int kBarrierBytes = 16;  // for each stage

  HOTGEMM_DEVICE Ring(SharedAddress barriers, SharedAddress data, int stages, int stage_bytes)
      : barriers_(barriers), data_(data), stages_(stages), stage_bytes_(stage_bytes) {}

  // The whole block calls it, and then passes a block or cluster barrier. A warp sets up one mbarrier at a time,
  // however many of its lanes ask, so the stages are dealt to the warps.
  HOTGEMM_DEVICE void initialize(int loaders, int consumers) const {
    const int warp = warp_index();
    if (ptx::elect_one()) {
#pragma unroll 1
      for (int i = warp; i < stages_; i += ptx::block_threads() / kWarpThreads) {
        ptx::barrier_init(barriers_ + i * kBarrierBytes, loaders);
        ptx::barrier_init(barriers_ + i * kBarrierBytes + 8, consumers);
      }
      ptx::fence_barrier_init();
    }
  }

  [[nodiscard]] HOTGEMM_DEVICE SharedAddress stage() const { return data_ + index_ * stage_bytes_; }
  [[nodiscard]] HOTGEMM_DEVICE SharedAddress full() const { return barriers_ + index_ * kBarrierBytes; }
  [[nodiscard]] HOTGEMM_DEVICE SharedAddress empty() const { return full() + 8; }

  HOTGEMM_DEVICE void wait_until_full() const { ptx::barrier_wait(full(), lap_); }
  HOTGEMM_DEVICE void wait_until_empty() const { ptx::barrier_wait(empty(), lap_ ^ 1); }

  HOTGEMM_DEVICE void advance() {
    if (++index_ == stages_) {
      index_ = 0;
      lap_ ^= 1;
    }
  }

  // Keeps a loader, and so its block, alive until consumers in other blocks have made their last arrival here.
  HOTGEMM_DEVICE void drain() {
#pragma unroll 1
    for (int i = 0; i < stages_; ++i, advance()) wait_until_empty();
  }

 private:
  SharedAddress barriers_, data_;
  int stages_, stage_bytes_;
  int index_ = 0, lap_ = 0;
};

}  // namespace hotgemm
