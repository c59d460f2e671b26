// The loading half of the TMA pipeline. Each operand has a thread of its own, in a warp of its own, so that the weight
// keeps streaming while x still waits for the previous kernel.
#pragma once

#include <hotgemm/tile/ring.cuh>
#include <hotgemm/tile/slab.cuh>

#include "kernels/params.h"
#include "kernels/sizes.h"

namespace hotgemm {

// The blocks of the cluster that fill each other's rings: `count` ranks, `stride` apart.
struct Sharers {
  int count, first_rank, stride;
  int member;  // which of them this block is
};

struct StepRange {
  int begin, end;
};

// The whole block calls it, and leaves with a ring that is ready for use by all of its sharers.
HOTGEMM_DEVICE Ring open_ring(const Feed& feed, int loaders, int consumer_warps) {
  const SharedAddress base = ptx::warp_uniform(static_cast<int>(ptx::shared_base()));
  const Ring ring(base, base + kHeaderBytes, feed.stages, feed.depth * feed.step_bytes);
  ring.initialize(loaders, consumer_warps * feed.share);
  if (feed.share > 1) {
    ptx::cluster_arrive();
    ptx::cluster_wait();
  } else {
    ptx::sync_block();
  }
  return ring;
}

class Loader {
 public:
  HOTGEMM_DEVICE Loader(const Feed& feed, int index, const CUtensorMap& map, const Sharers& sharers)
      : feed_(feed), stream_(feed.streams[index]), map_(map), until_wait_(stream_.early_stages) {
    if (!stream_.multicast) return;
    turns_ = sharers.count;
    until_turn_ = sharers.member;
#pragma unroll 1
    for (int i = 0; i < sharers.count; ++i) ranks_ |= 1 << (sharers.first_rank + i * sharers.stride);
  }

  HOTGEMM_DEVICE void load(Ring& ring, const Tile& tile, StepRange steps) {
    int3 at = origin(tile, steps.begin);
#pragma unroll 1
    for (int left = steps.end - steps.begin; left > 0; left -= feed_.depth, ring.advance()) {
      if (until_wait_ >= 0 && until_wait_-- == 0) {
        prefetch(at, lesser(left, stream_.prefetch_steps));
        ptx::wait_for_previous_grid();
      }
      const int count = lesser(left, feed_.depth);
      ring.wait_until_empty();
      ptx::barrier_expect(ring.full(), count * stream_.landing_bytes);
#pragma unroll 1
      for (int i = 0; i < count; ++i, advance(at)) {
        if (take_turn()) load_step(ring.stage() + i * feed_.step_bytes + stream_.offset, at, ring.full());
      }
    }
  }

 private:
  [[nodiscard]] HOTGEMM_DEVICE int3 origin(const Tile& tile, int step) const {
    const int position = (stream_.follows_tokens ? tile.token : tile.row) >> (stream_.halved ? 1 : 0);
    const auto on_axis = [&](int axis) { return stream_.axis == axis ? position : 0; };
    return {on_axis(0) + step * stream_.inner_step, on_axis(1) + step * stream_.middle_step,
            on_axis(2) + (stream_.batched ? tile.batch : 0)};
  }

  HOTGEMM_DEVICE void advance(int3& at) const {
    at.x += stream_.inner_step;
    at.y += stream_.middle_step;
  }

  // Sharers take turns, each loading a whole step for all.
  HOTGEMM_DEVICE bool take_turn() {
    const bool mine = until_turn_ == 0;
    until_turn_ = (mine ? turns_ : until_turn_) - 1;
    return mine;
  }

  [[nodiscard]] HOTGEMM_DEVICE Eviction eviction() const {
    return stream_.read_once ? Eviction::kFirst : Eviction::kNormal;
  }

  HOTGEMM_DEVICE void load_step(SharedAddress to, int3 at, SharedAddress barrier) const {
#pragma unroll 1
    for (int box = 0; box < stream_.boxes; ++box, to += stream_.box_bytes, at.x += stream_.box_distance) {
      if (ranks_ != 0) {
        ptx::tma_multicast(to, map_, at, barrier, eviction(), static_cast<uint16_t>(ranks_));
      } else {
        ptx::tma_load(to, map_, at, barrier, eviction());
      }
    }
  }

  HOTGEMM_DEVICE void prefetch(int3 at, int steps) const {
#pragma unroll 1
    for (int i = 0; i < steps; ++i, advance(at)) {
#pragma unroll 1
      for (int box = 0; box < stream_.boxes; ++box) {
        ptx::tma_prefetch(map_, {at.x + box * stream_.box_distance, at.y, at.z}, eviction());
      }
    }
  }

  const Feed& feed_;
  const Stream stream_;
  const CUtensorMap& map_;
  int until_wait_;
  int turns_ = 1, until_turn_ = 0, ranks_ = 0;
};

}  // namespace hotgemm
