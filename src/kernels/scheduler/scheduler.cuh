// What every tile scheduler offers a block:
//   slice(), steps()   its share of each tile's K
//   multicast()        the blocks that fill each other's rings
//   for_each(f)        calls f(tile, whether it is known to be the last) for each of its tiles, which may be none
// Every warp goes through the same tiles at its own pace, so producers can run ahead of consumers.
#pragma once

#include <hotgemm/ptx.cuh>

#include "kernels/scheduler/params.h"

namespace hotgemm {

// What a kernel can do with its tiles. The scheduler leaves out the arithmetic for the rest. kOneTile promises
// that no block of a grouped product has a second tile.
enum Scheduling : uint8_t { kPersistent = 1, kSplitK = 2, kMulticast = 4, kOneTile = 8 };

// The blocks that multicast to each other: `count` ranks of the cluster, `stride` apart.
struct MulticastGroup {
  int count, first_rank, stride;
  Member member;  // which of them this block is
};

// The steps of K that a block multiplies. There is always at least one.
struct StepRange {
  int begin, end;
};

// A block's place in its cluster, which is the same for all of its tiles.
template <int kCan>
class ClusterPlace {
 public:
  HOTGEMM_DEVICE explicit ClusterPlace(const SchedulerParams& p)
      : p_(p),
        cluster_(kClustered ? p.cluster.divide(ptx::block_index()) : Divisor::Result{ptx::block_index(), 0}),
        rank_(divide_rank(p, cluster_.remainder)) {}

  [[nodiscard]] HOTGEMM_DEVICE int slice() const { return rank_.remainder; }
  [[nodiscard]] HOTGEMM_DEVICE int rank_of_first_slice() const { return cluster_.remainder - slice(); }

  [[nodiscard]] HOTGEMM_DEVICE StepRange steps() const {
    if (!kSplits) return {0, p_.steps};
    return {p_.split.divide(p_.steps * slice()).quotient, p_.split.divide(p_.steps * (slice() + 1)).quotient};
  }

  [[nodiscard]] HOTGEMM_DEVICE MulticastGroup multicast() const {
    if (!kMulticasts) return {1, slice(), 0, {}};
    return {p_.multicast, slice(), kSplits ? p_.split.value() : 1, p_.raster.member(rank_.quotient)};
  }

 protected:
  [[nodiscard]] HOTGEMM_DEVICE int first_unit() const { return cluster_.quotient; }
  [[nodiscard]] HOTGEMM_DEVICE int clusters() const {
    return kClustered ? p_.cluster.divide(ptx::grid_blocks()).quotient : ptx::grid_blocks();
  }

  const SchedulerParams& p_;

 private:
  static constexpr bool kSplits = (kCan & kSplitK) != 0, kMulticasts = (kCan & kMulticast) != 0;
  static constexpr bool kClustered = kSplits || kMulticasts;

  static HOTGEMM_DEVICE Divisor::Result divide_rank(const SchedulerParams& p, int rank) {
    if (kSplits && kMulticasts) return p.split.divide(rank);
    return kSplits ? Divisor::Result{0, rank} : Divisor::Result{rank, 0};
  }

  const Divisor::Result cluster_;  // the cluster, and the block's rank in it
  const Divisor::Result rank_;     // the member, and the slice
};

}  // namespace hotgemm
