// The three ways in which a warpgroup multiplies one step: straight from shared memory, through registers that decode
// the weight, or into partial sums that are then promoted. Each holds the sums of kStack times 64 rows by kTokens.
//
// with_variant(f) calls f with a tag for the run-time properties that multiply() needs at compile time.
#pragma once

#include <hotgemm/tile/accumulator.cuh>
#include <hotgemm/tile/slab.cuh>

#include "formats/formats.cuh"
#include "kernels/pipeline/consumer_context.cuh"
#include "kernels/pipeline/narrow_steps.cuh"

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
    ptx::wgmma<T, kWeight == Major::kMn, kX == Major::kMn>(sums.fragments, a[i], b[i], accumulate || i > 0);
  }
}

template <Format kFormat, int kMRepeat, int kTokens>
struct PlainSteps {
  using Operand = typename Dequantizer<kFormat>::Operand;
  static constexpr bool kLeavesWgmmasRunning = true;

  template <Major kWeight, Major kX>
  struct Majors {};

  explicit HOTGEMM_DEVICE PlainSteps(const ConsumerContext& place) : context(place) {}
  HOTGEMM_DEVICE void start(const Tile& /*tile*/, int /*step*/) {}

  template <class F>
  HOTGEMM_DEVICE void with_variant(F f) const {
    const auto across = [&](int operand) { return context.mainloop.operands[operand].axis == 0; };
    if constexpr (is_16_bit(kFormat) && kTokens % 64 == 0) {
      if (across(kXOperand)) {
        return across(kWeightOperand) ? f(Majors<Major::kMn, Major::kMn>{}) : f(Majors<Major::kK, Major::kMn>{});
      }
    }
    if constexpr (is_16_bit(kFormat)) {
      if (across(kWeightOperand)) return f(Majors<Major::kMn, Major::kK>{});
    }
    f(Majors<Major::kK, Major::kK>{});
  }

  template <Major kWeight, Major kX>
  HOTGEMM_DEVICE void multiply(Majors<kWeight, kX> /*variant*/, SharedAddress stage, int /*next_step*/) {
    ptx::wgmma_fence();
#pragma unroll
    for (int s = 0; s < kMRepeat; ++s) {
      multiply_slabs<Operand, kWeight, kX>(sums[s], stage + (context.row + s * kRepeatRows) * kSlabRowBytes,
                                           stage + context.tile_rows * kSlabRowBytes, true);
    }
    ptx::wgmma_commit();
  }

  const ConsumerContext context;
  Accumulator<SumOf<Operand>, kTokens> sums[kMRepeat];
};

template <Format kFormat, int kMRepeat, int kTokens>
class DequantizedSteps {
 public:
  using Operand = typename Dequantizer<kFormat>::Operand;
  static constexpr bool kLeavesWgmmasRunning = false;

  explicit HOTGEMM_DEVICE DequantizedSteps(const ConsumerContext& context)
      : context_(context),
        codes_(kept(Slab<kRowBytes>{0}.fragment_address(context.warp_row(), 0))),
        entries_{kept(context.entry_offset(context.lane_row())), kept(context.entry_offset(context.lane_row() + 8))} {}
  HOTGEMM_DEVICE void start(const Tile& /*tile*/, int /*step*/) {}

  // The variant says whether a step holds more than one of int4's groups.
  template <class F>
  HOTGEMM_DEVICE void with_variant(F f) const {
    if constexpr (is_int4(kFormat)) {
      if (context_.mainloop.scales.groups_per_step > 1) return f(std::true_type{});
    }
    f(std::false_type{});
  }

  template <bool kSmallGroups>
  HOTGEMM_DEVICE void multiply(std::bool_constant<kSmallGroups> /*variant*/, SharedAddress stage, int /*next_step*/) {
#pragma unroll
    for (int s = 0; s < kMRepeat; ++s) multiply_repeat<kSmallGroups>(stage, s);
  }

  Accumulator<SumOf<Operand>, kTokens> sums[kMRepeat];

 private:
  static constexpr int kRowBytes = geometry(kFormat).weight_row_bytes;
  static constexpr int kXSlabBytes = kTokens * kSlabRowBytes;

  // The second half of a step is decoded while the first is multiplied.
  template <bool kSmallGroups>
  HOTGEMM_DEVICE void multiply_repeat(SharedAddress stage, int s) {
    const SharedAddress x = stage + context_.tile_rows * kRowBytes;
    const SharedAddress codes = stage + s * kRepeatRows * kRowBytes;
    const uint4 words[2] = {ptx::load_matrices<false>(codes + codes_),
                            ptx::load_matrices<false>(codes + (codes_ ^ 32))};
    Dequantizer<kFormat> dequantizers[2];
    uint4 a[2][kMmasPerSlab];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if (kSmallGroups || half == 0) read_group(dequantizers, x, s, 2 * half);
      dequantize_fragments(a[half], dequantizers, words[half].x, words[half].y);
      if (kSmallGroups) read_group(dequantizers, x, s, 2 * half + 1);
      dequantize_fragments(a[half] + 2, dequantizers, words[half].z, words[half].w);
      const Descriptor<> b(x + half * kXSlabBytes);
      ptx::wgmma_fence();
#pragma unroll
      for (int i = 0; i < kMmasPerSlab; ++i) ptx::wgmma<Operand>(sums[s].fragments, a[half][i], b[i], true);
    }
    ptx::wgmma_commit();
    if (s == kMRepeat - 1) fence_stage_reads();
    ptx::wgmma_wait<0>();
  }

  HOTGEMM_DEVICE void read_group(Dequantizer<kFormat> (&dequantizers)[2], SharedAddress x, int s, int quarter) const {
    if constexpr (is_int4(kFormat)) {
      const int group = quarter * context_.mainloop.scales.groups_per_step >> 2;
      const SharedAddress entries = x + 2 * kXSlabBytes + context_.group_offset(group);
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const int offset = s == 0 ? 0 : context_.entry_offset(kRepeatRows);
        dequantizers[i] = Dequantizer<kFormat>(ptx::load_shared<uint32_t>(entries + offset + entries_[i]));
      }
    }
  }

  const ConsumerContext context_;
  // Where this lane reads each of them.
  const uint32_t codes_;
  const int entries_[2];  // NOLINT(modernize-use-default-member-init): they follow from the seat
};

template <Format kFormat, int kMRepeat, int kTokens>
class PromotedSteps {
 public:
  static constexpr bool kLeavesWgmmasRunning = false;

  explicit HOTGEMM_DEVICE PromotedSteps(const ConsumerContext& context) : context_(context) {}

  // The planner sees to it that a lane's two rows lie in one block.
  HOTGEMM_DEVICE void start(const Tile& tile, int step) {
    if constexpr (kBlocks) {
#pragma unroll
      for (int s = 0; s < kMRepeat; ++s) {
        const int row = context_.rows.in_weight(tile.row + context_.lane_row() + s * kRepeatRows);
        first_scale_[s] = kept(context_.first_block_scale(row));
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
    const int weight_slab_bytes = context_.tile_rows * kSlabRowBytes;
    const SharedAddress x = stage + kSlabs * weight_slab_bytes;
#pragma unroll
    for (int round = 0; round < kMRepeat * kSlabs; ++round) {
      const int s = round / kSlabs;
      const int order = kSlabs - 1 - round % kSlabs;
      const SharedAddress weight = stage + (context_.row + s * kRepeatRows) * kSlabRowBytes;
      partial_.pin();
      ptx::wgmma_fence();
#pragma unroll
      for (int i = 0; i <= order; ++i) {
        multiply_slabs<typename Dequantizer<kFormat>::Operand>(partial_, weight + i * weight_slab_bytes,
                                                               x + (order - i) * kXSlabBytes, i > 0);
      }
      ptx::wgmma_commit();
      promote(s, order, x + kXSlabBytes + lane_index() % 4 * 8);
      if constexpr (kBlocks)
        s + 1 < kMRepeat ? fetch_block_scale(s + 1, next_step - 1) : fetch_block_scale(0, next_step);
    }
  }

  Accumulator<float, kTokens> sums[kMRepeat];

 private:
  static constexpr int kSlabs = geometry(kFormat).x_slabs;
  static constexpr int kXSlabBytes = kTokens * kSlabRowBytes;
  static constexpr bool kBlocks = kFormat == Format::kFp8Block;
  static constexpr int kFragments = kTokens / 8;

  HOTGEMM_DEVICE void fetch_block_scale(int s, int step) { block_scale_ = context_.block_scale(first_scale_[s], step); }

  // The tensor cores idle unless this is over before the other warpgroup's wgmmas are. So as many factors as there are
  // registers for are worked out while our own still run.
  HOTGEMM_DEVICE void promote(int s, int order, SharedAddress x_scales) {
    constexpr int kSpareRegisters = (kMRepeat * kTokens <= 128 ? 142 : 196) - (kMRepeat + 1) * kTokens / 2;
    constexpr int kEarly = lesser(kFragments, greater(kSpareRegisters / 2, 2));
    const auto factors_of = [&](int fragment) -> float2 {
      if constexpr (!kBlocks) return {worth_of_order(order), worth_of_order(order)};
      const auto scales = ptx::load_shared<float2>(x_scales + 32 * fragment);
      return {scales.x * block_scale_, scales.y * block_scale_};
    };
    float2 factors[kFragments];
    if constexpr (kBlocks) ptx::sync_warp();  // or the compiler puts these loads between the wgmmas
#pragma unroll
    for (int fragment = 0; fragment < kEarly; ++fragment) {
      factors[fragment] = factors_of(fragment);
      if constexpr (kBlocks) {
        ptx::pin(factors[fragment].x);
        ptx::pin(factors[fragment].y);
      }
    }
    const bool last_reads = kBlocks && s == kMRepeat - 1;
    if (last_reads && kEarly == kFragments) fence_stage_reads();
    ptx::wgmma_wait<0>();
    partial_.pin();
    sums[s].for_each([&](float& sum, int fragment, int e) {
      sum = fmaf(partial_.fragments[fragment][e], e % 2 == 0 ? factors[fragment].x : factors[fragment].y, sum);
      if (e == 3 && fragment + kEarly < kFragments)
        factors[(fragment + kEarly) % kFragments] = factors_of(fragment + kEarly);
    });
    if (last_reads && kEarly < kFragments) fence_stage_reads();
  }

  const ConsumerContext context_;
  int first_scale_[kMRepeat] = {};
  float block_scale_ = 0;  // of the next round
  Accumulator<float, kTokens> partial_ = {};
};

template <Format kFormat, int kMRepeat, int kTokens>
using StepsOf = std::conditional_t<is_dequantized(kFormat),
                                   std::conditional_t<is_narrow(kFormat, kTokens), NarrowSteps<kFormat, kTokens>,
                                                      DequantizedSteps<kFormat, kMRepeat, kTokens>>,
                                   std::conditional_t<is_promoted(kFormat), PromotedSteps<kFormat, kMRepeat, kTokens>,
                                                      PlainSteps<kFormat, kMRepeat, kTokens>>>;

}  // namespace hotgemm
