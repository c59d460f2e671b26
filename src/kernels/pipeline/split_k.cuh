// Where the partial sums of a tile meet. Its n8 fragments are dealt to the blocks of a split in turn, and every warp
// sends each one straight from its registers to its owner, through DSMEM. Nothing is atomic, so the order is fixed.
#pragma once

#include "kernels/epilogue/patch.cuh"

namespace hotgemm {

// The buffer is laid out as [owned fragment][row group][slice][partition of K] of patches.
struct SplitKReduction {
  SharedAddress base;
  int fragments, row_groups, k_partitions;
  Divisor split;
  int slice;       // this block's
  int first_rank;  // of slice 0 in the cluster

  [[nodiscard]] HOTGEMM_DEVICE bool is_split() const { return split.value() > 1; }
  [[nodiscard]] HOTGEMM_DEVICE int owned() const {
    return split.divide(fragments - slice + split.value() - 1).quotient;
  }
  [[nodiscard]] HOTGEMM_DEVICE int group_bytes() const { return split.value() * k_partitions * kPatchBytes; }
  [[nodiscard]] static HOTGEMM_DEVICE SharedAddress barrier() { return ptx::shared_base() + kReductionBarrierOffset; }

  // Initializes the mbarrier that counts the other blocks' bytes. One thread calls it, before the cluster barrier that
  // every sender passes.
  HOTGEMM_DEVICE void open(int sending_warps) const {
    ptx::barrier_init(barrier(), 1);
    ptx::barrier_expect(barrier(), owned() * (split.value() - 1) * sending_warps * (kPatchBytes / 4));
    ptx::fence_barrier_init();
  }

  // Where a lane's sums of the first fragment go, in a warp that has the tile's 16 rows from `row` on.
  [[nodiscard]] HOTGEMM_DEVICE SharedAddress slot(int row, int k_partition) const {
    return base + row / kGroupRows * group_bytes() + (slice * k_partitions + k_partition) * kPatchBytes +
           fragment_offset(row % kGroupRows);
  }

  // Sends sums_of(fragment) for each fragment. A branch for each adds up, so the usual splits get code without any.
  template <int kFragments, class SumsOf>
  HOTGEMM_DEVICE void send(SharedAddress slot, SumsOf sums_of) const {
    if (kFragments <= 2 || split.value() > 2) return deal<kFragments>(slot, split.value(), slice, sums_of);
    if (split.value() == 1) return deal<kFragments>(slot, 1, 0, sums_of);
    slice == 0 ? deal<kFragments>(slot, 2, 0, sums_of) : deal<kFragments>(slot, 2, 1, sums_of);
  }

  template <int kFragments, class SumsOf>
  HOTGEMM_DEVICE void deal(SharedAddress to, int owners, int self, SumsOf sums_of) const {
    int owner = 0;
#pragma unroll
    for (int fragment = 0; fragment < kFragments; ++fragment) {
      if (owner == self) {
        ptx::store_shared(to, sums_of(fragment));
      } else {
        const int rank = first_rank + owner;
        ptx::store_async(ptx::in_block(to, rank), sums_of(fragment), ptx::in_block(barrier(), rank));
      }
      if (++owner == owners) {
        owner = 0;
        to += row_groups * group_bytes();
      }
    }
  }

  // The same for one fragment, whose index is known only at run time.
  HOTGEMM_DEVICE void send_one(SharedAddress slot, int fragment, float4 sums) const {
    const auto [lap, owner] = split.divide(fragment);
    const SharedAddress to = slot + lap * row_groups * group_bytes();
    if (owner == slice) return ptx::store_shared(to, sums);
    ptx::store_async(ptx::in_block(to, first_rank + owner), sums, ptx::in_block(barrier(), first_rank + owner));
  }

  // Waits for other blocks' sums. This block's own need a barrier among its threads.
  HOTGEMM_DEVICE void wait() const {
    if (is_split()) ptx::barrier_wait(barrier(), 0);
  }

  // What one of a row group's 1, 2 or 4 epilogue warpgroups finishes, in a tile that starts at `token`.
  [[nodiscard]] HOTGEMM_DEVICE Patches share_of(int group, int epilogue_rank, int warpgroups, int token) const {
    const int fragment_bytes = row_groups * group_bytes();
    return {base + epilogue_rank * fragment_bytes + group * group_bytes(),
            (owned() - epilogue_rank + warpgroups - 1) >> warpgroups / 2,
            warpgroups * fragment_bytes,
            split.value() * k_partitions,
            token + 8 * (epilogue_rank * split.value() + slice),
            8 * warpgroups * split.value()};
  }
};

}  // namespace hotgemm
