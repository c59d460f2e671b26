// A ring of stages in shared memory, which producers fill and consumers drain in the same order.
#pragma once

#include <hotgemm/tile/slab.cuh>

namespace hotgemm {

// One thread's place in the ring. Each stage has two mbarriers: "full" counts producers and their bytes, and "empty"
// counts consumers.
class Ring {
 public:
  static constexpr int kBarrierBytes = 16;  // for each stage

  HOTGEMM_DEVICE Ring(SharedAddress barriers, SharedAddress data, int stages, int stage_bytes)
      : barriers_(barriers),
        barriers_end_(barriers + stages * kBarrierBytes),
        data_(data),
        stage_bytes_(stage_bytes),
        full_(barriers),
        stage_(data) {}

  // Stage `first` and every n-th after it, for consumers that take turns. n must divide the number of stages.
  [[nodiscard]] HOTGEMM_DEVICE Ring every(int n, int first) const {
    Ring turns = *this;
    turns.full_ = turns.barriers_ += first * kBarrierBytes;
    turns.stage_ = turns.data_ += first * stage_bytes_;
    turns.barrier_stride_ *= n;
    turns.stage_bytes_ *= n;
    return turns;
  }

  // The block's first `warps` warps call it, and all users then pass a barrier. A warp sets up one mbarrier at a time,
  // however many of its lanes ask, so the stages are dealt to the warps.
  HOTGEMM_DEVICE void initialize(int producers, int consumers, int warps = ptx::block_threads() / kWarpThreads) const {
    const int warp = warp_index();
    if (ptx::elect_one()) {
#pragma unroll 1
      for (SharedAddress full = barriers_ + warp * kBarrierBytes; full < barriers_end_; full += warps * kBarrierBytes) {
        ptx::barrier_init(full, producers);
        ptx::barrier_init(full + 8, consumers);
      }
      ptx::fence_barrier_init();
    }
  }

  [[nodiscard]] HOTGEMM_DEVICE SharedAddress stage() const { return stage_; }
  [[nodiscard]] HOTGEMM_DEVICE SharedAddress full() const { return full_; }
  [[nodiscard]] HOTGEMM_DEVICE SharedAddress empty() const { return full() + 8; }

  HOTGEMM_DEVICE void wait_until_full() const { ptx::barrier_wait(full(), lap_); }
  HOTGEMM_DEVICE void wait_until_empty() const { ptx::barrier_wait(empty(), lap_ ^ 1); }

  HOTGEMM_DEVICE void advance() {
    full_ += barrier_stride_;
    stage_ += stage_bytes_;
    if (full_ >= barriers_end_) {
      full_ = barriers_;
      stage_ = data_;
      lap_ ^= 1;
    }
  }

  // Keeps a producer, and so its block, alive until consumers in other blocks have made their last arrival here.
  HOTGEMM_DEVICE void drain() {
#pragma unroll 1
    for (SharedAddress i = barriers_; i < barriers_end_; i += barrier_stride_, advance()) wait_until_empty();
  }

 private:
  SharedAddress barriers_, barriers_end_, data_;
  int stage_bytes_, barrier_stride_ = kBarrierBytes;
  SharedAddress full_, stage_;
  int lap_ = 0;
};

}  // namespace hotgemm
