// The loading half of the TMA pipeline. Each operand has a thread of its own, in a warp of its own, so that the weight
// keeps streaming while x still waits for the previous kernel.
#pragma once

#include <hotgemm/tile/ring.cuh>

#include "kernels/params.h"
#include "kernels/sizes.h"

namespace hotgemm {

// The blocks of the cluster that fill each other's rings: `count` ranks, `stride` apart.
struct Sharers {
  int count, first_rank, stride;
  Member member;  // which of them this block is
};

// Never empty.
struct StepRange {
  int begin, end;
};

// The whole block calls it, and leaves with a ring that is ready for use by all of its sharers.
HOTGEMM_DEVICE Ring open_ring(const Feed& feed, int loaders, int warps_per_stage) {
  const SharedAddress base = ptx::warp_uniform(static_cast<int>(ptx::shared_base()));
  const Ring ring(base, base + kHeaderBytes, feed.stages, feed.step_bytes);
  ring.initialize(loaders, warps_per_stage * feed.share);
  if (feed.share > 1) {
    ptx::cluster_arrive();
    ptx::cluster_wait();
  } else {
    ptx::sync_block();
  }
  return ring;
}

template <class Params>
HOTGEMM_DEVICE void prefetch_maps(const Params& p, int stream) {
  ptx::prefetch_tensor_map(p.maps.usual[stream]);
  if (p.feed.streams[stream].ragged_bytes != 0) ptx::prefetch_tensor_map(p.maps.ragged[stream]);
}

HOTGEMM_DEVICE int start_of(const Stream& stream, const Tile& tile) {
  return lesser(stream.follows_tokens ? tile.token : tile.row, stream.last_tile);
}

HOTGEMM_DEVICE int3 origin(const Stream& stream, const Tile& tile, int step) {
  const int position = start_of(stream, tile) >> (stream.halved ? 1 : 0);
  const auto on_axis = [&](int axis) { return stream.axis == axis ? position : 0; };
  return {on_axis(0) + step * stream.inner_step, on_axis(1) + step * stream.middle_step,
          on_axis(2) + (stream.batched ? tile.batch : 0)};
}

// A lone thread pays some twenty clocks for each branch, and a small step is due every two hundred. So the usual cases
// get loops without any: kBoxes is the stream's own count, or 0 for any count.
template <int kBoxes, bool kMayMulticast, class ForEachTile>
HOTGEMM_DEVICE void load_tiles(Ring& ring, const Stream& stream, const Maps& maps, StreamIndex index,
                               const Sharers& sharers, StepRange steps, ForEachTile for_each_tile) {
  const bool multicast = kMayMulticast && (kBoxes != 0 || stream.sharers > 1);
  const Eviction eviction = stream.read_once ? Eviction::kFirst : Eviction::kNormal;
  const Member& member = sharers.member;
  const int set = stream.follows_tokens ? member.token : member.row;
  const auto ranks = static_cast<uint16_t>(stream.ranks << (sharers.first_rank + set * stream.next_ranks));
  const auto load_box = [&](const CUtensorMap& map, int3 at, int box) {
    const SharedAddress to = ring.stage() + stream.offset + box * stream.box_bytes;
    at.x += box * stream.box_distance;
    multicast ? ptx::tma_multicast(to, map, at, ring.full(), eviction, ranks)
              : ptx::tma_load(to, map, at, ring.full(), eviction);
  };

  // Sharers take turns, each loading a whole step for all.
  int until_turn = stream.follows_tokens ? member.row : member.token;
  for_each_tile([&](const Tile& tile, bool /*last*/) {
    int3 at = origin(stream, tile, steps.begin);
    const bool ragged = index != kScaleStream && stream.ragged_bytes != 0 && start_of(stream, tile) == stream.last_tile;
    const CUtensorMap& map = ragged ? maps.ragged[index] : maps.usual[index];
    const int bytes = ragged ? stream.ragged_bytes : stream.landing_bytes;
    int left = steps.end - steps.begin;
    if (!stream.constant) ptx::wait_for_previous_grid();
#pragma unroll 1
    do {
      ring.wait_until_empty();
      ptx::barrier_expect(ring.full(), bytes);
      if (!multicast || until_turn == 0) {
#pragma unroll(kBoxes != 0 ? kBoxes : 1)
        for (int box = 0; box < (kBoxes != 0 ? kBoxes : stream.boxes); ++box) load_box(map, at, box);
      }
      until_turn = (until_turn == 0 ? stream.sharers : until_turn) - 1;
      at.x += stream.inner_step;
      at.y += stream.middle_step;
      ring.advance();
    } while (--left > 0);
  });
}

// A narrow tile's x goes by cp.async, from a whole warp. An SM's TMA works through one queue, where these few bytes,
// which everything waits for, would stand behind all the weights that this kernel and the next have asked for.
template <int kTokens>
HOTGEMM_DEVICE void copy_narrow_x(const SwappedParams& p, Ring ring, const Tile& tile, StepRange steps) {
  const int tokens = p.epilogue.tokens - tile.token;
  const int byte = 16 * lane_index();
  const uint8_t* first_row = p.x.row(tile.batch, tile.token);
  const auto whole_steps = static_cast<int>(p.x.row_bytes / kNarrowTokenBytes);
  const auto copy_step = [&](int64_t offset, int bytes) {
    const SharedAddress to = ring.stage() + p.feed.streams[kXStream].offset;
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
HOTGEMM_DEVICE void run_loader(int loader, const Params& p, Ring ring, const Sharers& sharers, StepRange steps,
                               ForEachTile for_each_tile) {
  const auto run = [&](StreamIndex index, auto usual_boxes) {
    const Stream& stream = p.feed.streams[index];
    if (stream.boxes != usual_boxes.value) {
      load_tiles<0, true>(ring, stream, p.maps, index, sharers, steps, for_each_tile);
    } else if (index != kScaleStream && stream.sharers > 1) {
      load_tiles<usual_boxes.value, true>(ring, stream, p.maps, index, sharers, steps, for_each_tile);
    } else {
      load_tiles<usual_boxes.value, false>(ring, stream, p.maps, index, sharers, steps, for_each_tile);
    }
  };
  if (loader == kWeightStream) {
    run(kWeightStream, std::integral_constant<int, geometry(kFormat).weight_slabs>{});
  } else if (!is_narrow(kFormat, kTokens) && (!has_inner_scales(kFormat) || loader == kXStream)) {
    run(kXStream, std::integral_constant<int, geometry(kFormat).x_slabs>{});
  } else if (has_inner_scales(kFormat)) {
    run(kScaleStream, std::integral_constant<int, 1>{});
  }
  if (sharers.count > 1) ring.drain();
}

}  // namespace hotgemm
