// Sorts the slots by expert, and writes the grouped scheduler's tables. No block waits for another: one block counts
// and places a few slots, and for many, a first launch counts each block's share. The order within an expert varies
// from run to run, which no result depends on.
#pragma once

#include <hotgemm/tile/slab.cuh>

#include "kernels/element.cuh"
#include "kernels/experts/params.h"
#include "kernels/warm_params.cuh"

namespace hotgemm {

// One thread of the sort, which also stands for the expert of its own index.
class Sorter {
 public:
  HOTGEMM_DEVICE explicit Sorter(const SortParams& p) : p_(p) {
    ptx::store_shared(counter(expert_), 0);
    ptx::sync_block();
  }

  HOTGEMM_DEVICE void count_ids() const {
    const int count = count_own_share(load_batch(first_own_slot()));
    if (expert_ < p_.experts) ptx::store_global(p_.counts + ptx::block_index() * p_.experts + expert_, count);
  }

  HOTGEMM_DEVICE void sort_ids() const {
    const Batch batch = load_batch(first_own_slot());
    int before = 0, count = 0;
    if (p_.counts == nullptr) {
      count = count_own_share(batch);
    } else if (expert_ < p_.experts) {
#pragma unroll
      for (int block = 0; block < kMostSortBlocks; ++block) {
        const int share =
            block < ptx::grid_blocks() ? ptx::load_global<int>(p_.counts + block * p_.experts + expert_) : 0;
        before += block < ptx::block_index() ? share : 0;
        count += share;
      }
    }
    const Scan ends = scan(count, 0, Plus{});
    ptx::store_shared(counter(expert_), ends.own - count + before);
    write_tables(ends.own - count, count);  // whose barriers also publish that cursor

    for_each_own_slot(batch, [&](int slot, int token, int expert) {
      const int position = expert >= 0 ? ptx::atomic_add_shared(counter(expert), 1) : -1;
      ptx::store_global(p_.positions + slot, position);
      if (expert >= 0) describe_position(position, token, expert);
    });
    if (p_.slot_experts == nullptr) return;
    for (int64_t unused = ends.total + grid_thread(); unused < p_.slots; unused += grid_threads()) {
      describe_position(static_cast<int>(unused), 0, 0);
    }
  }

  HOTGEMM_DEVICE void follow_offsets() const {
    const int64_t offset = expert_ < p_.experts ? load_index(p_.offsets, 0, expert_) : 0;
    const Scan ends = scan(static_cast<int>(lesser<int64_t>(greater<int64_t>(offset, 0), p_.slots)), 0, Greater{});
    ptx::store_shared(counter(expert_), ends.own);
    ptx::sync_block();
    const int start = expert_ > 0 ? ptx::load_shared<int>(counter(expert_ - 1)) : 0;
    write_tables(start, ends.own - start);
    if (p_.slot_experts != nullptr) find_experts_of_rows();

    const int64_t spare = int64_t{p_.slots - ends.total} * p_.out_columns;
    for (int64_t i = grid_thread(); i < spare; i += grid_threads()) {
      const auto row = static_cast<int>(ends.total + i / p_.out_columns);
      store_element(p_.out, row, static_cast<int>(i % p_.out_columns), 0);
    }
  }

 private:
  static constexpr int kBatch = 2;

  struct Batch {
    int experts[kBatch];
  };
  struct Plus {
    HOTGEMM_DEVICE int operator()(int a, int b) const { return a + b; }
  };
  struct Greater {
    HOTGEMM_DEVICE int operator()(int a, int b) const { return greater(a, b); }
  };
  struct Scan {
    int own, total;
  };

  // An expert's count of slots, and later the next position for one, or the end of its rows.
  static HOTGEMM_DEVICE SharedAddress counter(int expert) { return ptx::shared_base() + 4 * expert; }

  [[nodiscard]] HOTGEMM_DEVICE int count_own_share(const Batch& batch) const {
    for_each_own_slot(batch, [&](int /*slot*/, int /*token*/, int expert) {
      if (expert >= 0) ptx::atomic_add_shared(counter(expert), 1);
    });
    ptx::sync_block();
    return ptx::load_shared<int>(counter(expert_));
  }

  static HOTGEMM_DEVICE int64_t grid_thread() {
    return ptx::block_index() * ptx::block_threads() + ptx::thread_index();
  }
  static HOTGEMM_DEVICE int grid_threads() { return ptx::grid_blocks() * ptx::block_threads(); }

  // An inclusive scan of values that are not negative, over the block. Each `round` has shared memory of its own.
  template <class Combine>
  static HOTGEMM_DEVICE Scan scan(int value, int round, Combine combine) {
    const auto scan_warp = [&](int v) {
#pragma unroll
      for (int distance = 1; distance < kWarpThreads; distance *= 2) {
        const int below = ptx::shuffle_int(v, greater(lane_index() - distance, 0));
        if (lane_index() >= distance) v = combine(v, below);
      }
      return v;
    };
    const SharedAddress totals = counter(kSortMaxThreads + round * kWarpThreads);
    const int warp = warp_index(), warps = ptx::block_threads() / kWarpThreads;
    value = scan_warp(value);
    if (lane_index() == kWarpThreads - 1) ptx::store_shared(totals + 4 * warp, value);
    ptx::sync_block();
    const int of_warps = scan_warp(lane_index() < warps ? ptx::load_shared<int>(totals + 4 * lane_index()) : 0);
    const int below = ptx::shuffle_int(of_warps, greater(warp - 1, 0));
    return {warp > 0 ? combine(value, below) : value, ptx::shuffle_int(of_warps, kWarpThreads - 1)};
  }

  [[nodiscard]] HOTGEMM_DEVICE int first_own_slot() const { return begin_ + ptx::thread_index(); }

  // The experts of this thread's slots from `first` on, or -1.
  [[nodiscard]] HOTGEMM_DEVICE Batch load_batch(int first) const {
    Batch batch{};
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const int slot = first + i * ptx::block_threads();
      const auto [token, place] = p_.top_k.divide(slot);
      batch.experts[i] = slot < end_ ? load_expert(p_.ids, token, place, p_.experts) : -1;
    }
    return batch;
  }

  // Calls f(slot, token, expert). Both passes are given the first batch, which is often the only one.
  template <class Function>
  HOTGEMM_DEVICE void for_each_own_slot(Batch batch, Function f) const {
    int first = first_own_slot();
#pragma unroll 1
    while (true) {
#pragma unroll
      for (int i = 0; i < kBatch; ++i, first += ptx::block_threads()) {
        if (first < end_) f(first, p_.top_k.divide(first).quotient, batch.experts[i]);
      }
      if (first >= end_) return;
      batch = load_batch(first);
    }
  }

  HOTGEMM_DEVICE void describe_position(int position, int token, int expert) const {
    ptx::store_global(p_.rows_of_x + position, token);
    if (p_.slot_experts != nullptr) ptx::store_global(p_.slot_experts + position, expert);
  }

  // The blocks take turns at each expert's tiles.
  HOTGEMM_DEVICE void write_tables(int start, int count) const {
    if (grid_thread() == 0) ptx::store_global(p_.claimed, int2{});
#pragma unroll
    for (int t = 0; t < 2; ++t) {
      const TileTable& table = p_.tables[t];
      if (table.capacity == 0) break;
      const int width = table.tile_tokens.value(), tiles = table.tile_tokens.divide(count + width - 1).quotient;
      const Scan ends = scan(tiles, 1 + t, Plus{});
      for (int tile = ptx::block_index(); tile < tiles; tile += ptx::grid_blocks()) {
        const int place = tile % TokenTile::kMostInABand, skipped = (tile - place) * width;
        const int tokens = lesser(count - skipped, TokenTile::kMostInABand * width);
        ptx::store_global(table.entries + (ends.own - tiles + tile),
                          TokenTile::of(start + skipped, tokens, place, expert_));
      }
      for (int64_t spare = ends.total + grid_thread(); spare < table.capacity; spare += grid_threads()) {
        ptx::store_global(table.entries + spare, TokenTile{});
      }
    }
  }

  // By bisection of the experts' ends, which follow_offsets has left in shared memory.
  HOTGEMM_DEVICE void find_experts_of_rows() const {
    for (int64_t row = grid_thread(); row < p_.slots; row += grid_threads()) {
      int expert = 0;
      for (int stride = kSortMaxThreads / 2; stride > 0; stride /= 2) {
        if (expert + stride < p_.experts && ptx::load_shared<int>(counter(expert + stride - 1)) <= row)
          expert += stride;
      }
      ptx::store_global(p_.slot_experts + row, expert);
    }
  }

  const SortParams& p_;
  const int expert_ = ptx::thread_index();
  // The block's share of the slots.
  const int begin_ = static_cast<int>(lesser<int64_t>(int64_t{ptx::block_index()} * p_.slots_per_block, p_.slots));
  const int end_ = begin_ + lesser(p_.slots_per_block, p_.slots - begin_);
};

// It has a thread for each expert, or more.
template <SortJob kJob>
__global__ void __launch_bounds__(kSortMaxThreads, 1) sort(const __grid_constant__ SortParams p) {
  const Sorter sorter(p);
  warm_params(p, p.tables[0].entries);
  ptx::wait_for_previous_grid();
  ptx::let_next_grid_start();
  if constexpr (kJob == SortJob::kCount) sorter.count_ids();
  if constexpr (kJob == SortJob::kSortIds) sorter.sort_ids();
  if constexpr (kJob == SortJob::kFollowOffsets) sorter.follow_offsets();
}

}  // namespace hotgemm
