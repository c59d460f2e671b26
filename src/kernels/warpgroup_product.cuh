// The consuming half of the TMA pipeline: a warpgroup multiplies kStack times 64 rows by kTokens, out of the ring.
#pragma once

#include <hotgemm/tile/sums.cuh>

#include "kernels/formats.cuh"
#include "kernels/loader.cuh"

namespace hotgemm {

// Of each stage's `depth` steps, a warpgroup takes `way`, `way + ways` and so on.
struct Turns {
  int depth, way, ways;
};

template <Format kFormat, int kStack, int kTokens>
class WarpgroupProduct {
 public:
  // `row` is the warpgroup's first within a tile of `tile_rows`.
  HOTGEMM_DEVICE WarpgroupProduct(const Feed& feed, const Rows& rows, const Sharers& sharers, int row, int tile_rows)
      : feed_(feed),
        rows_(rows),
        row_(row),
        tile_rows_(tile_rows),
        releases_to_(kept(lane_index() < sharers.count ? sharers.first_rank + lane_index() * sharers.stride : -1)) {
    if constexpr (is_decoded(kFormat)) codes_ = kept(Slab<64>{0}.fragment_address(row + warp_row(), 0));
    if constexpr (is_int4(kFormat)) find_groups();
  }

  // Starts from zero. Calls meanwhile() once a stage, with that stage's wgmmas under way where the format allows.
  template <class Meanwhile>
  HOTGEMM_DEVICE void run(Ring& ring, const Tile& tile, StepRange steps, Turns turns, Meanwhile meanwhile) {
    if constexpr (kFormat == Format::kFp8Block) find_block_scales(tile);
    with_variant([&](auto variant) {
      for_each_stack([&](int s) {
        sums_[s].clear();
        sums_[s].pin();
      });
      SharedAddress previous = 0;
#pragma unroll 1
      for (int first = steps.begin; first < steps.end; first += turns.depth, ring.advance()) {
        ring.wait_until_full();
#pragma unroll 1
        for (int i = turns.way; i < turns.depth && first + i < steps.end; i += turns.ways) {
          multiply(variant, ring.stage() + i * feed_.step_bytes, first + i);
        }
        if constexpr (kPlain) ptx::wgmma_wait<kLagging ? 1 : 0>();
        if (!kLagging || first != steps.begin) release(kLagging ? previous : ring.empty());
        previous = ring.empty();
        meanwhile();
      }
      if constexpr (kLagging) {
        ptx::wgmma_wait<0>();
        release(previous);
      }
      for_each_stack([&](int s) { sums_[s].pin(); });
    });
  }

  [[nodiscard]] HOTGEMM_DEVICE float4 sums(int s, int octet) const {
    return to_floats<kFormat>(sums_[s].octets[octet]);
  }

 private:
  using Operand = typename Codec<kFormat>::Operand;
  static constexpr Geometry kStep = geometry(kFormat);
  static constexpr int kXSlabBytes = kTokens * kSlabRowBytes;
  static constexpr bool kPlain = !is_decoded(kFormat) && !is_promoted(kFormat);
  // Wide wgmmas run back to back, at the price of holding a stage longer. Narrow ones wait for DRAM, not for each
  // other.
  static constexpr bool kLagging = kPlain && kStack * kTokens > 32;

  // Run-time properties that the main loop needs at compile time.
  template <Major kWeight, Major kX, bool kSmallGroups = false>
  struct Variant {};

  template <class F>
  HOTGEMM_DEVICE void with_variant(F f) const {
    const auto across = [&](int stream) { return feed_.streams[stream].axis == 0; };
    if constexpr (is_16_bit(kFormat) && kTokens % 64 == 0) {
      if (across(kXStream)) {
        return across(kWeightStream) ? f(Variant<Major::kMn, Major::kMn>{}) : f(Variant<Major::kK, Major::kMn>{});
      }
    }
    if constexpr (is_16_bit(kFormat)) {
      if (across(kWeightStream)) return f(Variant<Major::kMn, Major::kK>{});
    }
    if constexpr (is_int4(kFormat)) {
      if (feed_.scales.groups_per_step > 1) return f(Variant<Major::kK, Major::kK, true>{});
    }
    f(Variant<Major::kK, Major::kK>{});
  }

  template <class F>
  static HOTGEMM_DEVICE void for_each_stack(F f) {
#pragma unroll
    for (int s = 0; s < kStack; ++s) f(s);
  }

  HOTGEMM_DEVICE void release(SharedAddress empty) const {
    ptx::sync_warp();
    if (releases_to_ >= 0) ptx::barrier_arrive(ptx::in_block(empty, releases_to_));
  }

  template <Major kWeight, Major kX, bool kSmallGroups>
  HOTGEMM_DEVICE void multiply(Variant<kWeight, kX, kSmallGroups> /*variant*/, SharedAddress step, int index) {
    const SharedAddress x = step + tile_rows_ * kStep.weight_bytes();
    if constexpr (kPlain) ptx::wgmma_fence();
    for_each_stack([&](int s) {
      const SharedAddress weight = step + (row_ + s * kGroupRows) * kStep.weight_row_bytes;
      if constexpr (is_decoded(kFormat)) {
        multiply_decoded<kSmallGroups>(s, step, x);
      } else if constexpr (is_promoted(kFormat)) {
        multiply_promoted(s, weight, x, index);
      } else {
        multiply_slabs<kWeight, kX>(sums_[s], weight, x, true);
      }
    });
    if constexpr (kPlain) ptx::wgmma_commit();
  }

  template <Major kWeight = Major::kK, Major kX = Major::kK, class S>
  static HOTGEMM_DEVICE void multiply_slabs(S& sums, SharedAddress weight, SharedAddress x, bool accumulate) {
    const Descriptor<kWeight> a(weight);
    const Descriptor<kX> b(x);
#pragma unroll
    for (int i = 0; i < kMmasPerSlab; ++i) {
      ptx::wgmma<Operand, kWeight == Major::kMn, kX == Major::kMn>(sums.octets, a[i], b[i], accumulate || i > 0);
    }
  }

  static HOTGEMM_DEVICE int warp_row() { return ptx::thread_index() % kWarpgroupThreads / kWarpThreads * 16; }

  // The upper of this lane's two rows, within the tile.
  [[nodiscard]] HOTGEMM_DEVICE int lane_row(int s) const {
    return row_ + s * kGroupRows + warp_row() + lane_index() / 4;
  }

  // The second half of the step is decoded while the first is multiplied.
  template <bool kSmallGroups>
  HOTGEMM_DEVICE void multiply_decoded(int s, SharedAddress step, SharedAddress x) {
    const SharedAddress codes = step + s * kGroupRows * kStep.weight_row_bytes;
    const uint4 words[2] = {ptx::load_matrices<false>(codes + codes_),
                            ptx::load_matrices<false>(codes + (codes_ ^ 32))};
    Codec<kFormat> codecs[2];
    uint4 fragments[2][kMmasPerSlab];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if (kSmallGroups || half == 0) read_group(codecs, s, x, kSmallGroups ? 2 * half : 0);
      decode_fragments(fragments[half], codecs, words[half].x, words[half].y);
      if (kSmallGroups) read_group(codecs, s, x, 2 * half + 1);
      decode_fragments(fragments[half] + 2, codecs, words[half].z, words[half].w);
      const Descriptor<> b(x + half * kXSlabBytes);
      ptx::wgmma_fence();
#pragma unroll
      for (int i = 0; i < kMmasPerSlab; ++i) ptx::wgmma<Operand>(sums_[s].octets, fragments[half][i], b[i], true);
    }
    ptx::wgmma_commit();
    ptx::wgmma_wait<0>();
  }

  // An int4 step's scales follow x, as [group][row], or under gating as [half of the weight][group][row].
  HOTGEMM_DEVICE void find_groups() {
    const int halved = rows_.gated ? 1 : 0;
    entry_ = kept((lane_row(0) & halved) * feed_.streams[kScaleStream].box_bytes + (lane_row(0) >> halved) * 4);
    entry_bytes_ = kept(4 >> halved);
  }

  HOTGEMM_DEVICE void read_group(Codec<kFormat> (&codecs)[2], int s, SharedAddress x, int quarter) const {
    if constexpr (is_int4(kFormat)) {
      const int group = quarter * feed_.scales.groups_per_step >> 2;
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const int rows_on = group * tile_rows_ + s * kGroupRows + 8 * i;
        codecs[i] = Codec<kFormat>(ptx::load_shared<uint32_t>(x + 2 * kXSlabBytes + entry_ + rows_on * entry_bytes_));
      }
    }
  }

  // The planner sees to it that a lane's two rows lie in one block.
  HOTGEMM_DEVICE void find_block_scales(const Tile& tile) {
    for_each_stack([&](int s) {
      block_scales_[s] = rows_.in_weight(tile.row + lane_row(s)) / kScaleBlock * feed_.scales.weight_pitch;
    });
  }

  // One round for each order of product, the least significant first. Only fp32 has more than one.
  HOTGEMM_DEVICE void multiply_promoted(int s, SharedAddress weight, SharedAddress x, int index) {
    [[maybe_unused]] float block_scale = 0;
    if constexpr (kFormat == Format::kFp8Block) {
      block_scale = ptx::load_global<float>(static_cast<const float*>(feed_.scales.weight) + block_scales_[s] + index);
    }
#pragma unroll
    for (int order = kStep.x_slabs - 1; order >= 0; --order) {
      partial_.pin();
      ptx::wgmma_fence();
#pragma unroll
      for (int i = 0; i <= order; ++i) {
        multiply_slabs(partial_, weight + i * tile_rows_ * kSlabRowBytes, x + (order - i) * kXSlabBytes, i > 0);
      }
      ptx::wgmma_commit();
      ptx::wgmma_wait<0>();
      partial_.pin();
      float2 factors{worth_of_order(order), worth_of_order(order)};
      sums_[s].for_each([&](float& sum, int octet, int e) {
        if (kFormat == Format::kFp8Block && e == 0) {
          factors = ptx::load_shared<float2>(x + kXSlabBytes + 32 * octet + lane_index() % 4 * 8);
          factors = {factors.x * block_scale, factors.y * block_scale};
        }
        sum = fmaf(partial_.octets[octet][e], e % 2 == 0 ? factors.x : factors.y, sum);
      });
    }
  }

  const Feed& feed_;
  const Rows rows_;
  const int row_, tile_rows_;
  const int releases_to_;            // the rank that this lane tells of an emptied stage, if any
  uint32_t codes_ = 0;               // this lane's ldmatrix address within a step
  int entry_ = 0, entry_bytes_ = 0;  // its first scale's offset, and the distance from one row's to the next
  int block_scales_[kStack] = {};
  Sums<SumOf<Operand>, kTokens> sums_[kStack];
  Sums<float, is_promoted(kFormat) ? kTokens : 8> partial_ = {};
};

}  // namespace hotgemm
