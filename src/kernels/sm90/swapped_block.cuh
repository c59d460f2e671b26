// The frame of the swapped and narrow kernels: who does what in a block, and how its partial sums become results.
//
// Each group of 64 rows has `epilogue_warpgroups` consumer warpgroups. The first `k_partitions` of them take turns at
// the steps, and all of them share the epilogue, which is bound by latency otherwise. The producer warps
// come last.
#pragma once

#include "kernels/epilogue/generic.cuh"
#include "kernels/epilogue/header_scales.cuh"
#include "kernels/pipeline/mainloop.cuh"
#include "kernels/pipeline/split_k.cuh"
#include "kernels/scheduler/grouped.cuh"
#include "kernels/sm90/swapped.h"
#include "kernels/warm_params.cuh"

namespace hotgemm {

// A function that gives f's value: as worked out now and kept in registers, or else afresh when it is called.
template <bool kNow, class Function>
HOTGEMM_DEVICE auto ahead(Function f) {
  if constexpr (kNow) {
    return [value = kept(f())] { return value; };
  } else {
    return f;
  }
}

template <class F, int kTokens, int kCan>
class SwappedBlock {
 public:
  HOTGEMM_DEVICE explicit SwappedBlock(const SwappedParams& p)
      : scheduler(p.scheduler),
        ring(ring_of(p.mainloop)),
        p_(p),
        reduction_{ptx::shared_base() + kHeaderBytes + p.reduction_offset,
                   kTokens / 8,
                   p.row_groups.value(),
                   p.k_partitions,
                   p.scheduler.split,
                   scheduler.slice(),
                   scheduler.rank_of_first_slice()} {}

  // This warp's operand, or a negative number for a consumer.
  [[nodiscard]] HOTGEMM_DEVICE int producer() const { return warp_ - consumer_warps_; }
  [[nodiscard]] HOTGEMM_DEVICE int consumer_threads() const { return consumer_warps_ * kWarpThreads; }

  // All threads call it. A stage is full after `arrivals` from the producers.
  HOTGEMM_DEVICE void set_up(int arrivals) const {
    const int mainloop_warps = 4 * p_.row_groups.value();
    if (reduction_.is_split() && producer() == 1 && ptx::elect_one()) reduction_.open(mainloop_warps * p_.k_partitions);
    ring.initialize(arrivals, mainloop_warps * scheduler.multicast().count);
    sync_multicast_group(scheduler.multicast(), [] { ptx::sync_block(); });
    // No block may send partial sums until all have arrived at the cluster barrier. If the reduction reuses the ring,
    // they arrive after the mainloop instead.
    if (reduction_.is_split() && !reduction_reuses_ring()) ptx::cluster_arrive();
  }

  HOTGEMM_DEVICE void end_producer() const {
    ptx::sync_warp();
    if (reduction_.is_split()) wait_for_cluster();
  }

  [[nodiscard]] HOTGEMM_DEVICE ConsumerContext context() const {
    // In the narrow kernel, warps past a short tile's rows idle. Rotating the rows by the partition of K spreads those
    // warps over the SM's four schedulers.
    constexpr bool kRotates = kFewTokens && F::format().is_dequantized() && !kIsStacked<F>;
    const int shift = kRotates ? (warp_ + p_.row_groups.divide(warp_ / 4).quotient) % 4 - warp_ % 4 : 0;
    return {p_.mainloop, p_.epilogue.rows, row() + kWarpRows * shift, tile_rows()};
  }

  // All consumers call it, before the wait. before_mainloop(scales) follows that, and must see to it that the tile's
  // token scales are in the header. Where there are registers to spare, kLooksAhead works out the epilogue's addresses
  // ahead of the mainloop.
  template <bool kLooksAhead, class Mainloop, class BeforeMainloop>
  HOTGEMM_DEVICE void consume(Mainloop& mainloop, BeforeMainloop before_mainloop) const {
    const Divisor::Result place = p_.row_groups.divide(warp_ / 4);
    const int rank = place.quotient, group = place.remainder;
    Ring turns = ring.every(p_.k_partitions, rank);
    if (!kWaitsLate) wait_for_inputs();
    scheduler.for_each([&](const Tile& tile, bool /*last*/) {
      GenericEpilogue<F, kTokens <= 16 ? 1 : 4> epilogue(p_.epilogue, tile.shifted(row()),
                                                         lesser(tile_rows() - row(), kGroupRows), DeferTerms{});
      const HeaderScales<F, kTokens> scales{p_.epilogue, tile};
      const auto start_loads = [&] {
        epilogue.load_terms();
        before_mainloop(scales);
      };
      if (!kWaitsLate) start_loads();
      const auto slot = ahead<kLooksAhead>([&] { return reduction_.slot(context().row + warp_ % 4 * 16, rank); });
      const auto cursor = ahead<kLooksAhead>(
          [&] { return epilogue.cursor(reduction_.share_of(group, rank, p_.epilogue_warpgroups, tile.token)); });
      const auto threads = ahead<kLooksAhead>([&] { return consumer_threads(); });
      if constexpr (kWaitsLate) {
        const uint8_t* addend = addend_sector(tile);
        wait_for_inputs();
        start_loads();
        // No registers are free to hold the addend, so it waits in L1. Without some use, the read would be dropped.
        if (addend != nullptr && ptx::load_global<uint16_t>(addend) == 0xFFFF) ptx::prefetch_l2(addend);
      }

      if (rank < p_.k_partitions) {
        const StepRange steps = scheduler.steps();
        mainloop.run(turns, tile, {steps.begin + rank, ptx::warp_uniform(steps.end)}, p_.k_partitions, [](int) {});
        if (reduction_.is_split()) {
          if (!meets_cluster_early()) wait_for_cluster();
        } else if (reduction_reuses_ring()) {
          ptx::sync_threads(kMainloopBarrier, p_.row_groups.value() * p_.k_partitions * kWarpgroupThreads);
        }
        reduction_.send<kTokens / 8>(slot(), [&](int fragment) { return mainloop.sums(0, fragment); });
      } else if (reduction_.is_split() && !meets_cluster_early()) {
        wait_for_cluster();
      }
      const Cursor lane_cursor = cursor();
      ptx::sync_threads(kConsumersBarrier, threads());
      reduction_.wait();
      epilogue.finish(lane_cursor, scales);
      if (kIsStacked<F>) ptx::sync_threads(kConsumersBarrier, threads());  // the next tile has the same buffer
    });
  }

  const SchedulerFor<F, kCan, kTokens> scheduler;
  const Ring ring;

 private:
  // With few tokens, a chain is bound by the latency from one wait to the next. So the cluster barrier comes before the
  // wait, and so does the epilogue's set-up, unless the tile depends on the routing.
  static constexpr bool kFewTokens = kTokens <= 24, kWaitsLate = kFewTokens && !kIsStacked<F>;

  [[nodiscard]] HOTGEMM_DEVICE bool meets_cluster_early() const {
    return kFewTokens && reduction_.is_split() && !reduction_reuses_ring();
  }

  HOTGEMM_DEVICE void wait_for_inputs() const {
    if constexpr (F::format().scales.per_row && !kIsStacked<F>) {
      const int first = scheduler.first().row + row();
      ptx::prefetch_l2(p_.epilogue.row_scales + p_.epilogue.rows.in_weight(first + 2 * lane_index()));
    }
    warm_params(p_.epilogue, p_.weight.data);
    if (meets_cluster_early()) ptx::cluster_wait();
    wait_and_trigger<F>(p_.mainloop);
  }

  // This thread's 32 bytes of the tile's addend, or null.
  [[nodiscard]] HOTGEMM_DEVICE const uint8_t* addend_sector(const Tile& tile) const {
    const EpilogueParams& e = p_.epilogue;
    const int token = tile.token + ptx::thread_index() / 16, row = ptx::thread_index() % 16 * 16;
    const bool exists = e.addend.data != nullptr && !e.rows.gated && token < tile.token_end &&
                        row < lesser(tile_rows(), e.rows.count - tile.row);
    return kept(exists ? address_of(e.addend, tile.batch, token, tile.row + row) : nullptr);
  }

  [[nodiscard]] HOTGEMM_DEVICE int tile_rows() const { return p_.scheduler.raster.tile_rows; }
  [[nodiscard]] HOTGEMM_DEVICE int row() const { return p_.row_groups.divide(warp_ / 4).remainder * kGroupRows; }
  [[nodiscard]] HOTGEMM_DEVICE bool reduction_reuses_ring() const { return p_.reduction_offset == 0; }

  HOTGEMM_DEVICE void wait_for_cluster() const {
    if (reduction_reuses_ring()) ptx::cluster_arrive();
    ptx::cluster_wait();
  }

  const SwappedParams& p_;
  const int warp_ = warp_index();
  const int consumer_warps_ = ptx::block_threads() / kWarpThreads - producer_warps(F::format());
  const SplitKReduction reduction_;
};

}  // namespace hotgemm
