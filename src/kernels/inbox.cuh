// Where the partial sums of a tile meet. Octets of tokens are dealt to the blocks of a split in turn, and every warp
// sends each octet straight from its registers to the block that owns it. Nothing is atomic, so the order is fixed.
#pragma once

#include "kernels/patch.cuh"

namespace hotgemm {

// Laid out as [owned octet][row group][slice][way] of patches.
struct Inbox {
  SharedAddress base;
  int octets, row_groups, ways;
  Divisor split;
  int slice;       // this block's
  int first_rank;  // of slice 0 in the cluster

  [[nodiscard]] HOTGEMM_DEVICE int owned() const { return split.divide(octets - slice + split.value() - 1).quotient; }
  [[nodiscard]] HOTGEMM_DEVICE int group_bytes() const { return split.value() * ways * kPatchBytes; }
  [[nodiscard]] static HOTGEMM_DEVICE SharedAddress barrier() { return ptx::shared_base() + kInboxBarrierOffset; }

  // One thread calls it, ahead of the cluster barrier that every sender passes.
  HOTGEMM_DEVICE void open(int sending_warps) const {
    ptx::barrier_init(barrier(), 1);
    ptx::barrier_expect(barrier(), owned() * (split.value() - 1) * sending_warps * (kPatchBytes / 4));
    ptx::fence_barrier_init();
  }

  // Where a lane's sums of the first octet go, in a warp that has the tile's 16 rows from `row` on.
  [[nodiscard]] HOTGEMM_DEVICE SharedAddress slot(int row, int way) const {
    return base + row / kGroupRows * group_bytes() + (slice * ways + way) * kPatchBytes +
           fragment_offset(row % kGroupRows);
  }

  // Sends sums_of(octet) for each octet. A branch an octet adds up, so the usual splits get code without any.
  template <int kOctets, class SumsOf>
  HOTGEMM_DEVICE void send(SharedAddress slot, SumsOf sums_of) const {
    if (kOctets <= 2 || split.value() > 2) return deal<kOctets>(slot, split.value(), slice, sums_of);
    if (split.value() == 1) return deal<kOctets>(slot, 1, 0, sums_of);
    slice == 0 ? deal<kOctets>(slot, 2, 0, sums_of) : deal<kOctets>(slot, 2, 1, sums_of);
  }

  template <int kOctets, class SumsOf>
  HOTGEMM_DEVICE void deal(SharedAddress to, int owners, int self, SumsOf sums_of) const {
    int owner = 0;
#pragma unroll
    for (int octet = 0; octet < kOctets; ++octet) {
      if (owner == self) {
        ptx::store_shared(to, sums_of(octet));
      } else {
        const int rank = first_rank + owner;
        ptx::store_async(ptx::in_block(to, rank), sums_of(octet), ptx::in_block(barrier(), rank));
      }
      if (++owner == owners) {
        owner = 0;
        to += row_groups * group_bytes();
      }
    }
  }

  // Waits for other blocks' sums. This block's own need a barrier among its threads.
  HOTGEMM_DEVICE void wait() const {
    if (split.value() > 1) ptx::barrier_wait(barrier(), 0);
  }

  // What one of a row group's `crew` warpgroups finishes, in a tile that starts at `token`.
  [[nodiscard]] HOTGEMM_DEVICE Patches share_of(int group, int hand, int crew, int token) const {
    const int octet_bytes = row_groups * group_bytes();
    return {base + hand * octet_bytes + group * group_bytes(),
            (owned() - hand + crew - 1) >> crew / 2,  // a crew is 1, 2 or 4
            crew * octet_bytes,
            split.value() * ways,
            token + 8 * (hand * split.value() + slice),
            8 * crew * split.value()};
  }
};

}  // namespace hotgemm
