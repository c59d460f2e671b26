// The three ways in which a warpgroup multiplies one step: straight from shared memory, through registers that decode
// the weight, or into partial sums that are then promoted. Each holds the sums of kStack times 64 rows by kTokens.
//
// with_variant(f) calls f with a tag for the run-time properties that multiply() needs at compile time.
#pragma once

#include <hotgemm/tile/slab.cuh>
#include <hotgemm/tile/sums.cuh>

#include "kernels/formats.cuh"
#include "kernels/narrow_steps.cuh"
#include "kernels/seat.cuh"

namespace hotgemm {

// A thread that has read a stage with ordinary loads calls this before the stage is released, since TMA overwrites it
// through the async proxy. While wgmmas run it costs nothing, but it does wait for loads from global memory.
HOTGEMM_DEVICE void fence_stage_reads() { ptx::fence_async_proxy(); }

template <class T, Major kWeight = Major::kK, Major kX = Major::kK, class S>
HOTGEMM_DEVICE void multiply_slabs(S& sums, SharedAddress weight, SharedAddress x, bool accumulate) {
  const Descriptor<kWeight> a(weight);
  const Descriptor<kX> b(x);
#pragma unroll
  for (int i = 0; i < kMmasPerSlab; ++i) {
    ptx::wgmma<T, kWeight == Major::kMn, kX == Major::kMn>(sums.octets, a[i], b[i], accumulate || i > 0);
  }
}

template <Format kFormat, int kStack, int kTokens>
struct PlainSteps {
  using Operand = typename Codec<kFormat>::Operand;
  static constexpr bool kLeavesWgmmasRunning = true;

  template <Major kWeight, Major kX>
  struct Majors {};

  explicit HOTGEMM_DEVICE PlainSteps(const Seat& place) : seat(place) {}
  HOTGEMM_DEVICE void start(const Tile& /*tile*/, int /*step*/) {}

  template <class F>
  HOTGEMM_DEVICE void with_variant(F f) const {
    const auto across = [&](int stream) { return seat.feed.streams[stream].axis == 0; };
    if constexpr (is_16_bit(kFormat) && kTokens % 64 == 0) {
      if (across(kXStream)) {
        return across(kWeightStream) ? f(Majors<Major::kMn, Major::kMn>{}) : f(Majors<Major::kK, Major::kMn>{});
      }
    }
    if constexpr (is_16_bit(kFormat)) {
      if (across(kWeightStream)) return f(Majors<Major::kMn, Major::kK>{});
    }
    f(Majors<Major::kK, Major::kK>{});
  }

  template <Major kWeight, Major kX>
  HOTGEMM_DEVICE void multiply(Majors<kWeight, kX> /*variant*/, SharedAddress stage, int /*next_step*/) {
    ptx::wgmma_fence();
#pragma unroll
    for (int s = 0; s < kStack; ++s) {
      multiply_slabs<Operand, kWeight, kX>(sums[s], stage + (seat.row + s * kStackRows) * kSlabRowBytes,
                                           stage + seat.tile_rows * kSlabRowBytes, true);
    }
    ptx::wgmma_commit();
  }

  const Seat seat;
  Sums<SumOf<Operand>, kTokens> sums[kStack];
};

template <Format kFormat, int kStack, int kTokens>
class DecodedSteps {
 public:
  using Operand = typename Codec<kFormat>::Operand;
  static constexpr bool kLeavesWgmmasRunning = false;

  explicit HOTGEMM_DEVICE DecodedSteps(const Seat& seat)
      : seat_(seat),
        codes_(kept(Slab<kRowBytes>{0}.fragment_address(seat.warp_row(), 0))),
        entries_{kept(seat.entry_offset(seat.lane_row())), kept(seat.entry_offset(seat.lane_row() + 8))} {}
  HOTGEMM_DEVICE void start(const Tile& /*tile*/, int /*step*/) {}

  // The variant says whether a step holds more than one of int4's groups.
  template <class F>
  HOTGEMM_DEVICE void with_variant(F f) const {
    if constexpr (is_int4(kFormat)) {
      if (seat_.feed.scales.groups_per_step > 1) return f(std::true_type{});
    }
    f(std::false_type{});
  }

  template <bool kSmallGroups>
  HOTGEMM_DEVICE void multiply(std::bool_constant<kSmallGroups> /*variant*/, SharedAddress stage, int /*next_step*/) {
#pragma unroll
    for (int s = 0; s < kStack; ++s) multiply_stack<kSmallGroups>(stage, s);
  }

  Sums<SumOf<Operand>, kTokens> sums[kStack];

 private:
  static constexpr int kRowBytes = geometry(kFormat).weight_row_bytes;
  static constexpr int kXSlabBytes = kTokens * kSlabRowBytes;

  // The second half of a step is decoded while the first is multiplied.
  template <bool kSmallGroups>
  HOTGEMM_DEVICE void multiply_stack(SharedAddress stage, int s) {
    const SharedAddress x = stage + seat_.tile_rows * kRowBytes;
    const SharedAddress codes = stage + s * kStackRows * kRowBytes;
    const uint4 words[2] = {ptx::load_matrices<false>(codes + codes_),
                            ptx::load_matrices<false>(codes + (codes_ ^ 32))};
    Codec<kFormat> codecs[2];
    uint4 fragments[2][kMmasPerSlab];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if (kSmallGroups || half == 0) read_group(codecs, x, s, 2 * half);
      decode_fragments(fragments[half], codecs, words[half].x, words[half].y);
      if (kSmallGroups) read_group(codecs, x, s, 2 * half + 1);
      decode_fragments(fragments[half] + 2, codecs, words[half].z, words[half].w);
      const Descriptor<> b(x + half * kXSlabBytes);
      ptx::wgmma_fence();
#pragma unroll
      for (int i = 0; i < kMmasPerSlab; ++i) ptx::wgmma<Operand>(sums[s].octets, fragments[half][i], b[i], true);
    }
    ptx::wgmma_commit();
    if (s == kStack - 1) fence_stage_reads();
    ptx::wgmma_wait<0>();
  }

  HOTGEMM_DEVICE void read_group(Codec<kFormat> (&codecs)[2], SharedAddress x, int s, int quarter) const {
    if constexpr (is_int4(kFormat)) {
      const int group = quarter * seat_.feed.scales.groups_per_step >> 2;
      const SharedAddress entries = x + 2 * kXSlabBytes + seat_.group_offset(group);
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const int offset = s == 0 ? 0 : seat_.entry_offset(kStackRows);
        codecs[i] = Codec<kFormat>(ptx::load_shared<uint32_t>(entries + offset + entries_[i]));
      }
    }
  }

  const Seat seat_;
  // Where this lane reads each of them.
  const uint32_t codes_;
  const int entries_[2];  // NOLINT(modernize-use-default-member-init): they follow from the seat
};

template <Format kFormat, int kStack, int kTokens>
class PromotedSteps {
 public:
  static constexpr bool kLeavesWgmmasRunning = false;

  explicit HOTGEMM_DEVICE PromotedSteps(const Seat& seat) : seat_(seat) {}

  // The planner sees to it that a lane's two rows lie in one block.
  HOTGEMM_DEVICE void start(const Tile& tile, int step) {
    if constexpr (kBlocks) {
#pragma unroll
      for (int s = 0; s < kStack; ++s) {
        const int row = seat_.rows.in_weight(tile.row + seat_.lane_row() + s * kStackRows);
        first_scale_[s] = kept(seat_.first_block_scale(row));
      }
      fetch_block_scale(0, step);
    }
  }

  template <class F>
  HOTGEMM_DEVICE void with_variant(F f) const {
    f(nullptr);
  }

  // One round for each order of product, the least significant first. Only fp32 has more than one.
  HOTGEMM_DEVICE void multiply(std::nullptr_t /*variant*/, SharedAddress stage, int next_step) {
    const int weight_slab_bytes = seat_.tile_rows * kSlabRowBytes;
    const SharedAddress x = stage + kSlabs * weight_slab_bytes;
#pragma unroll
    for (int round = 0; round < kStack * kSlabs; ++round) {
      const int s = round / kSlabs;
      const int order = kSlabs - 1 - round % kSlabs;
      const SharedAddress weight = stage + (seat_.row + s * kStackRows) * kSlabRowBytes;
      partial_.pin();
      ptx::wgmma_fence();
#pragma unroll
      for (int i = 0; i <= order; ++i) {
        multiply_slabs<typename Codec<kFormat>::Operand>(partial_, weight + i * weight_slab_bytes,
                                                         x + (order - i) * kXSlabBytes, i > 0);
      }
      ptx::wgmma_commit();
      promote(s, order, x + kXSlabBytes + lane_index() % 4 * 8);
      if constexpr (kBlocks) s + 1 < kStack ? fetch_block_scale(s + 1, next_step - 1) : fetch_block_scale(0, next_step);
    }
  }

  Sums<float, kTokens> sums[kStack];

 private:
  static constexpr int kSlabs = geometry(kFormat).x_slabs;
  static constexpr int kXSlabBytes = kTokens * kSlabRowBytes;
  static constexpr bool kBlocks = kFormat == Format::kFp8Block;
  static constexpr int kOctets = kTokens / 8;

  HOTGEMM_DEVICE void fetch_block_scale(int s, int step) { block_scale_ = seat_.block_scale(first_scale_[s], step); }

  // The tensor cores idle unless this is over before the other warpgroup's wgmmas are. So as many factors as there are
  // registers for are worked out while our own still run.
  HOTGEMM_DEVICE void promote(int s, int order, SharedAddress x_scales) {
    constexpr int kSpareRegisters = (kStack * kTokens <= 128 ? 142 : 196) - (kStack + 1) * kTokens / 2;
    constexpr int kEarly = lesser(kOctets, greater(kSpareRegisters / 2, 2));
    const auto factors_of = [&](int octet) -> float2 {
      if constexpr (!kBlocks) return {worth_of_order(order), worth_of_order(order)};
      const auto scales = ptx::load_shared<float2>(x_scales + 32 * octet);
      return {scales.x * block_scale_, scales.y * block_scale_};
    };
    float2 factors[kOctets];
    if constexpr (kBlocks) ptx::sync_warp();  // or the compiler puts these loads between the wgmmas
#pragma unroll
    for (int octet = 0; octet < kEarly; ++octet) {
      factors[octet] = factors_of(octet);
      if constexpr (kBlocks) {
        ptx::pin(factors[octet].x);
        ptx::pin(factors[octet].y);
      }
    }
    const bool last_reads = kBlocks && s == kStack - 1;
    if (last_reads && kEarly == kOctets) fence_stage_reads();
    ptx::wgmma_wait<0>();
    partial_.pin();
    sums[s].for_each([&](float& sum, int octet, int e) {
      sum = fmaf(partial_.octets[octet][e], e % 2 == 0 ? factors[octet].x : factors[octet].y, sum);
      if (e == 3 && octet + kEarly < kOctets) factors[(octet + kEarly) % kOctets] = factors_of(octet + kEarly);
    });
    if (last_reads && kEarly < kOctets) fence_stage_reads();
  }

  const Seat seat_;
  int first_scale_[kStack] = {};
  float block_scale_ = 0;  // of the next round
  Sums<float, kTokens> partial_ = {};
};

template <Format kFormat, int kStack, int kTokens>
using StepsOf = std::conditional_t<is_decoded(kFormat),
                                   std::conditional_t<is_narrow(kFormat, kTokens), NarrowSteps<kFormat, kTokens>,
                                                      DecodedSteps<kFormat, kStack, kTokens>>,
                                   std::conditional_t<is_promoted(kFormat), PromotedSteps<kFormat, kStack, kTokens>,
                                                      PlainSteps<kFormat, kStack, kTokens>>>;

}  // namespace hotgemm
