// The producers of the TMA pipeline. Each operand has a thread of its own, in a warp of its own, so that the weight
// keeps streaming while x still waits for the previous kernel.
#pragma once

#include <hotgemm/tile/ring.cuh>

#include "kernels/pipeline/params.h"
#include "kernels/scheduler/scheduler.cuh"
#include "kernels/sizes.h"

namespace hotgemm {

HOTGEMM_DEVICE Ring ring_of(const MainloopParams& p) {
  const SharedAddress base = ptx::warp_uniform(static_cast<int>(ptx::shared_base()));
  return {base, base + kHeaderBytes, p.stages, p.step_bytes};
}

// A ring that has been set up is ready for use once all blocks that multicast into it have passed this. A block that
// multicasts with none calls sync_locally() instead.
template <class SyncLocally>
HOTGEMM_DEVICE void sync_multicast_group(const MulticastGroup& group, SyncLocally sync_locally) {
  if (group.count == 1) return sync_locally();
  ptx::cluster_arrive();
  ptx::cluster_wait();
}

// Consumers call it before they touch global memory.
template <class F>
HOTGEMM_DEVICE void wait_and_trigger(const MainloopParams& p) {
  ptx::wait_for_previous_grid();
  if (!kIsStacked<F> || !p.late_trigger) ptx::let_next_grid_start();
}

// Whether this producer warp has a tensor map.
template <class F>
HOTGEMM_DEVICE bool uses_tma(int producer) {
  if (!kIsStacked<F>) return producer >= 0 && producer < producer_warps(F::format());
  return producer == kWeightOperand || (producer == kScaleOperand && F::format().has_groups());
}

template <class Params>
HOTGEMM_DEVICE void prefetch_maps(const Params& p, int operand) {
  ptx::prefetch_tensor_map(p.maps.usual[operand]);
  if (p.mainloop.operands[operand].ragged_bytes != 0) ptx::prefetch_tensor_map(p.maps.ragged[operand]);
}

// The producer's first request has to wait for the ring and for a tensor map. So the block's first `threads` threads
// prefetch the weight's first steps meanwhile. Any more than these would stand in the way of the ring's own loads.
template <int kStepBytes, class Params, class Scheduler>
HOTGEMM_DEVICE void prefetch_first_steps(const Params& p, const Scheduler& scheduler, int threads) {
  constexpr int kLines = kStepBytes < 128 ? 2 : 4;
  const Tile tile = scheduler.first();
  const int64_t byte = int64_t{scheduler.steps().begin} * kStepBytes + ptx::thread_index() % kLines * 128;
  if (!p.weight.regular || byte >= p.weight.row_bytes) return;
#pragma unroll 1
  for (int row = ptx::thread_index() / kLines; row < p.scheduler.raster.tile_rows; row += threads / kLines) {
    ptx::prefetch_l2(p.weight.row(tile.batch, p.epilogue.rows.in_weight(tile.row + row)) + byte);
  }
}

// One thread, which loads one operand's part of every step.
//
// TMA may overwrite what consumers have read with ordinary loads only after a proxy fence. kFences puts that fence
// here, off the consumers' critical path. That is enough only where no other block's TMA writes the stage.
template <bool kFences>
class TmaProducer {
 public:
  template <class Params>
  HOTGEMM_DEVICE TmaProducer(const Params& p, OperandIndex index, const MulticastGroup& group)
      : operand_(p.mainloop.operands[index]),
        maps_(p.maps),
        index_(index),
        group_(group),
        eviction_(operand_.read_once ? Eviction::kFirst : Eviction::kNormal),
        until_turn_(operand_.follows_tokens ? group.member.row : group.member.token) {}

  // A lone thread pays some twenty clocks for each branch, and a small step is due every two hundred. So steps of the
  // usual number of boxes get copies of the loop without any.
  template <int kUsualBoxes>
  HOTGEMM_DEVICE void load(Ring& ring, const Tile& tile, StepRange steps) {
    const int start = lesser(operand_.follows_tokens ? tile.token : tile.row, operand_.last_tile);
    const bool of_operand = index_ != kScaleOperand;
    const bool ragged = of_operand && operand_.ragged_bytes != 0 && start == operand_.last_tile;
    const StepBoxes boxes{ragged ? maps_.ragged[index_] : maps_.usual[index_], origin(start, tile.batch, steps.begin),
                          ragged ? operand_.ragged_bytes : operand_.landing_bytes};
    const bool multicasts = of_operand && operand_.multicast > 1;
    const bool usual = operand_.boxes == kUsualBoxes;
    if (usual && !multicasts) return load_steps<kUsualBoxes>(ring, boxes, steps, false);
    usual ? load_steps<kUsualBoxes>(ring, boxes, steps, true) : load_steps<0>(ring, boxes, steps, multicasts);
  }

 private:
  struct StepBoxes {
    const CUtensorMap& map;
    int4 at;    // the first box's coordinates
    int bytes;  // of all of them
  };

  [[nodiscard]] HOTGEMM_DEVICE int4 origin(int start, int batch, int step) const {
    const int position = start >> (operand_.halved ? 1 : 0);
    const auto on_axis = [&](int axis) { return operand_.axis == axis ? position : 0; };
    return {on_axis(0) + step * operand_.inner_step, on_axis(1) + step * operand_.middle_step, on_axis(2),
            operand_.batched ? batch : 0};
  }

  // kBoxes is the operand's own count, or 0 for any count.
  template <int kBoxes>
  HOTGEMM_DEVICE void load_steps(Ring& ring, StepBoxes boxes, StepRange steps, bool multicasts) {
    const int set = operand_.follows_tokens ? group_.member.token : group_.member.row;
    const auto ranks = static_cast<uint16_t>(operand_.ranks << (group_.first_rank + set * operand_.next_ranks));
    int left = steps.end - steps.begin;
    if (!operand_.constant) ptx::wait_for_previous_grid();
#pragma unroll 1
    do {
      ring.wait_until_empty();
      if (kFences) ptx::fence_async_proxy();
      ptx::barrier_expect(ring.full(), boxes.bytes);
      if (!multicasts || until_turn_ == 0) {
#pragma unroll(kBoxes != 0 ? kBoxes : 1)
        for (int box = 0; box < (kBoxes != 0 ? kBoxes : operand_.boxes); ++box) {
          const SharedAddress to = ring.stage() + operand_.offset + box * operand_.box_bytes;
          const int4 at{boxes.at.x + box * operand_.box_distance, boxes.at.y, boxes.at.z, boxes.at.w};
          multicasts ? ptx::tma_multicast(to, boxes.map, at, ring.full(), eviction_, ranks)
                     : ptx::tma_load(to, boxes.map, at, ring.full(), eviction_);
        }
      }
      if (multicasts) until_turn_ = (until_turn_ == 0 ? operand_.multicast : until_turn_) - 1;
      boxes.at.x += operand_.inner_step;
      boxes.at.y += operand_.middle_step;
      ring.advance();
    } while (--left > 0);
  }

  const TmaOperand& operand_;
  const Maps& maps_;
  const OperandIndex index_;
  const MulticastGroup& group_;
  const Eviction eviction_;
  int until_turn_;  // the blocks of a multicast take turns, each loading a whole step for all
};

// One thread loads an operand for all of the block's tiles.
template <int kUsualBoxes, bool kFences = false, class Params, class Scheduler>
HOTGEMM_DEVICE void produce(OperandIndex index, const Params& p, Ring& ring, const Scheduler& scheduler) {
  const MulticastGroup group = scheduler.multicast();
  TmaProducer<kFences> producer(p, index, group);
  scheduler.for_each(
      [&](const Tile& tile, bool /*last*/) { producer.template load<kUsualBoxes>(ring, tile, scheduler.steps()); });
}

// One thread of each producer warp calls it, where all operands come by TMA.
template <class F, class Params, class Scheduler>
HOTGEMM_DEVICE void run_tma_producer(int warp, const Params& p, Ring ring, const Scheduler& scheduler) {
  constexpr Geometry kStep = F::format().step();
  // Where it can, one copy of the code serves both operands: a cold call waits for every line that it has to fetch.
  if constexpr (!F::format().is_quantized()) {
    produce<kStep.x_slabs>(warp == kWeightOperand ? kWeightOperand : kXOperand, p, ring, scheduler);
  } else if (warp == kWeightOperand) {
    produce<kStep.weight_slabs>(kWeightOperand, p, ring, scheduler);
  } else if (!F::format().has_inner_scales() || warp == kXOperand) {
    produce<kStep.x_slabs>(kXOperand, p, ring, scheduler);
  } else {
    produce<1, F::format().has_blocks()>(kScaleOperand, p, ring, scheduler);
  }
  if (scheduler.multicast().count > 1) ring.drain();
}

}  // namespace hotgemm
