// The loading half of the TMA pipeline. Each operand has a thread of its own, in a warp of its own, so that the weight
// keeps streaming while x still waits for the previous kernel.
#pragma once

#include <hotgemm/tile/ring.cuh>

#include "kernels/params.h"
#include "kernels/sizes.h"

namespace hotgemm {

// The blocks of the cluster that fill each other's rings: `count` ranks, `stride` apart.
struct MulticastGroup {
  int count, first_rank, stride;
  Member member;  // which of them this block is
};

// Never empty.
struct StepRange {
  int begin, end;
};

HOTGEMM_DEVICE Ring ring_of(const MainloopParams& mainloop) {
  const SharedAddress base = ptx::warp_uniform(static_cast<int>(ptx::shared_base()));
  return {base, base + kHeaderBytes, mainloop.stages, mainloop.step_bytes};
}

// A ring that has been set up is ready for use once all of its sharers have passed this. A block that shares with
// none calls sync_locally() instead.
template <class SyncLocally>
HOTGEMM_DEVICE void sync_multicast_group(const MainloopParams& mainloop, SyncLocally sync_locally) {
  if (mainloop.share == 1) return sync_locally();
  ptx::cluster_arrive();
  ptx::cluster_wait();
}

template <class Params>
HOTGEMM_DEVICE void prefetch_maps(const Params& p, int operand) {
  ptx::prefetch_tensor_map(p.maps.usual[operand]);
  if (p.mainloop.operands[operand].ragged_bytes != 0) ptx::prefetch_tensor_map(p.maps.ragged[operand]);
}

HOTGEMM_DEVICE int start_of(const TmaOperand& operand, const Tile& tile) {
  return lesser(operand.follows_tokens ? tile.token : tile.row, operand.last_tile);
}

HOTGEMM_DEVICE int3 origin(const TmaOperand& operand, const Tile& tile, int step) {
  const int position = start_of(operand, tile) >> (operand.halved ? 1 : 0);
  const auto on_axis = [&](int axis) { return operand.axis == axis ? position : 0; };
  return {on_axis(0) + step * operand.inner_step, on_axis(1) + step * operand.middle_step,
          on_axis(2) + (operand.batched ? tile.batch : 0)};
}

// One thread, which loads one stream's part of every step. kFences puts the proxy fence that TMA's overwrite needs
// after the consumers' ordinary reads here, where it is off their critical path. That serves only this block's own
// stages.
template <bool kFences>
class TmaProducer {
 public:
  HOTGEMM_DEVICE TmaProducer(const MainloopParams& mainloop, const Maps& maps, OperandIndex index,
                             const MulticastGroup& multicast)
      : operand_(mainloop.operands[index]),
        maps_(maps),
        index_(index),
        multicast_(multicast),
        eviction_(operand_.read_once ? Eviction::kFirst : Eviction::kNormal),
        until_turn_(operand_.follows_tokens ? multicast.member.row : multicast.member.token) {}

  // A lone thread pays some twenty clocks for each branch, and a small step is due every two hundred. So steps of the
  // usual number of boxes get copies of the loop without any.
  template <int kUsualBoxes>
  HOTGEMM_DEVICE void load(Ring& ring, const Tile& tile, StepRange steps) {
    const int3 at = origin(operand_, tile, steps.begin);
    const bool of_operand = index_ != kScaleOperand;
    const bool ragged = of_operand && operand_.ragged_bytes != 0 && start_of(operand_, tile) == operand_.last_tile;
    const Boxes boxes{ragged ? maps_.ragged[index_] : maps_.usual[index_], at,
                      ragged ? operand_.ragged_bytes : operand_.landing_bytes};
    const bool shared = of_operand && operand_.multicast > 1;
    const bool usual = operand_.boxes == kUsualBoxes;
    if (usual && !shared) return load_steps<kUsualBoxes>(ring, boxes, steps, false);
    usual ? load_steps<kUsualBoxes>(ring, boxes, steps, true) : load_steps<0>(ring, boxes, steps, shared);
  }

 private:
  // Those of one step.
  struct Boxes {
    const CUtensorMap& map;
    int3 at;
    int bytes;
  };

  // kBoxes is the stream's own count, or 0 for any count.
  template <int kBoxes>
  HOTGEMM_DEVICE void load_steps(Ring& ring, Boxes boxes, StepRange steps, bool multicasts) {
    const int set = operand_.follows_tokens ? multicast_.member.token : multicast_.member.row;
    const auto ranks = static_cast<uint16_t>(operand_.ranks << (multicast_.first_rank + set * operand_.next_ranks));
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
          const int3 at{boxes.at.x + box * operand_.box_distance, boxes.at.y, boxes.at.z};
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
  const MulticastGroup& multicast_;
  const Eviction eviction_;
  int until_turn_;  // sharers take turns, each loading a whole step for all
};

// A narrow tile's x goes by cp.async, from a whole warp. An SM's TMA works through one queue, where these few bytes,
// which everything waits for, would stand behind all the weights that this kernel and the next have asked for.
template <int kTokens>
HOTGEMM_DEVICE void copy_narrow_x(const SwappedParams& p, Ring ring, const Tile& tile, StepRange steps) {
  const int tokens = p.epilogue.tokens - tile.token;
  const int byte = 16 * lane_index();
  const uint8_t* first_row = p.x.row(tile.batch, tile.token);
  const auto whole_steps = static_cast<int>(p.x.row_bytes / kNarrowTokenBytes);
  const auto copy_step = [&](int64_t offset, int bytes) {
    const SharedAddress to = ring.stage() + p.mainloop.operands[kXOperand].offset;
    const uint8_t* from = first_row + offset;
    ring.wait_until_empty();
#pragma unroll
    for (int token = 0; token < kTokens; ++token, from += p.x.row_stride) {
      if (token < tokens) ptx::copy_async(to + narrow_x_offset(token, byte), from, bytes);
    }
    ptx::copy_arrive(ring.full());
    ring.advance();
  };

  ptx::wait_for_previous_grid();
#pragma unroll 1
  for (int step = steps.begin; step < lesser(steps.end, whole_steps); ++step) {
    copy_step(int64_t{step} * kNarrowTokenBytes + byte, 16);
  }
  if (steps.end > whole_steps) {
    const int bytes = lesser(greater(static_cast<int>(p.x.row_bytes % kNarrowTokenBytes) - byte, 0), 16);
    copy_step(int64_t{whole_steps} * kNarrowTokenBytes + (bytes > 0 ? byte : 0), bytes);
  }
  ptx::copy_commit();
  ptx::copy_wait<0>();
}

// One thread of each loader warp calls it.
template <Format kFormat, int kTokens, class Params, class ForEachTile>
HOTGEMM_DEVICE void run_producer(int producer, const Params& p, Ring ring, const MulticastGroup& multicast,
                                 StepRange steps, ForEachTile for_each_tile) {
  constexpr Geometry kStep = geometry(kFormat);
  const auto run = [&](OperandIndex index, auto usual_boxes) {
    TmaProducer<is_narrow(kFormat, kTokens)> operand(p.mainloop, p.maps, index, multicast);
    for_each_tile([&](const Tile& tile, bool /*last*/) {
      operand.template load<decltype(usual_boxes)::value>(ring, tile, steps);
    });
  };
  // Where it can, one copy of the code serves both operands: a cold call waits for every line that it has to fetch.
  if constexpr (!is_quantized(kFormat) && kStep.weight_slabs == kStep.x_slabs) {
    run(producer == kWeightOperand ? kWeightOperand : kXOperand, std::integral_constant<int, kStep.x_slabs>{});
  } else if (producer == kWeightOperand) {
    run(kWeightOperand, std::integral_constant<int, kStep.weight_slabs>{});
  } else if (!is_narrow(kFormat, kTokens) && (!has_inner_scales(kFormat) || producer == kXOperand)) {
    run(kXOperand, std::integral_constant<int, kStep.x_slabs>{});
  } else if (has_inner_scales(kFormat)) {
    run(kScaleOperand, std::integral_constant<int, 1>{});
  }
  if (multicast.count > 1) ring.drain();
}

}  // namespace hotgemm
