// The three ways in which a warpgroup multiplies one step with wgmma: straight from shared memory, through registers
// that dequantize the weight, or into partial sums that are then promoted. Each holds the accumulators of 64 rows by
// kTokens, kMRepeat times, kRepeatRows apart. mainloop.cuh describes their interface.
#pragma once

#include <hotgemm/tile/accumulator.cuh>

#include "formats/dense.h"
#include "formats/dequantize.cuh"
#include "kernels/pipeline/mainloop.cuh"

namespace hotgemm {

// A thread that has read a stage with ordinary loads calls this before the stage is released, since TMA overwrites it
// through the async proxy. It belongs where wgmmas are running, and ahead of global loads, for which it would wait.
// In a grouped product, the producers see to that.
template <class F>
HOTGEMM_DEVICE void fence_stage_reads() {
  if (!kIsStacked<F>) ptx::fence_async_proxy();
}

template <int kValue>
using Constant = std::integral_constant<int, kValue>;

// Calls f with a constant: the width of the wgmmas for a tile of so many tokens. Most experts' last tile is far from
// full, so a wide grouped tile has loops for every 32.
template <class F, int kTokens, class Function>
HOTGEMM_DEVICE void with_width(int tokens, Function f) {
  if constexpr (kIsStacked<F> && kTokens > 64) {
    if (tokens <= 64) return tokens <= 32 ? f(Constant<32>{}) : f(Constant<64>{});
    if (kTokens > 96 && tokens <= 96) return f(Constant<96>{});
  }
  f(Constant<kTokens>{});
}

// The accumulators of the first kWidth tokens.
template <int kWidth, class S, int kTokens>
HOTGEMM_DEVICE auto& first_tokens(Accumulator<S, kTokens>& sums) {
  return reinterpret_cast<Accumulator<S, kWidth>&>(sums);
}

template <class T, Major kA = Major::kK, Major kB = Major::kK, class S>
HOTGEMM_DEVICE void multiply_slabs(S& sums, SharedAddress a_slab, SharedAddress b_slab, bool accumulate) {
  const Descriptor<kA> a(a_slab);
  const Descriptor<kB> b(b_slab);
#pragma unroll
  for (int i = 0; i < kMmasPerSlab; ++i) {
    ptx::wgmma<T, kA == Major::kMn, kB == Major::kMn>(sums.fragments, a[i], b[i], accumulate || i > 0);
  }
}

template <class F, int kMRepeat, int kTokens>
struct PlainSteps {
  static constexpr bool kUsesWgmma = true, kLeavesWgmmasRunning = true;

  template <Major kWeight, Major kX, int kWidth = kTokens>
  struct Majors {};

  explicit HOTGEMM_DEVICE PlainSteps(const ConsumerContext& place) : context(place) {}
  HOTGEMM_DEVICE void start(const Tile& tile, int /*step*/) { tokens = tile.token_end - tile.token; }

  template <class Function>
  HOTGEMM_DEVICE void with_variant(Function f) const {
    const auto across = [&](int operand) { return context.mainloop.operands[operand].axis == 0; };
    if constexpr (F::format().is_16_bit() && kTokens % 64 == 0 && !kIsStacked<F>) {
      if (across(kXOperand)) {
        return across(kWeightOperand) ? f(Majors<Major::kMn, Major::kMn>{}) : f(Majors<Major::kK, Major::kMn>{});
      }
    }
    with_width<F, kTokens>(tokens, [&](auto width) HOTGEMM_INLINE {
      constexpr int kWidth = decltype(width)::value;
      if constexpr (F::format().is_16_bit()) {
        if (across(kWeightOperand)) return f(Majors<Major::kMn, Major::kK, kWidth>{});
      }
      f(Majors<Major::kK, Major::kK, kWidth>{});
    });
  }

  template <Major kWeight, Major kX, int kWidth>
  HOTGEMM_DEVICE void multiply(Majors<kWeight, kX, kWidth> /*variant*/, SharedAddress stage, int /*next_step*/) {
    // Of a transposed weight under a gate, each box brings 64 gates and then their partners.
    const bool in_pairs = kWeight == Major::kMn && kMRepeat == 2 && context.rows.gated;
    ptx::wgmma_fence();
#pragma unroll
    for (int m = 0; m < kMRepeat; ++m) {
      const int row = in_pairs ? 2 * context.row + m * kGroupRows : context.row + m * kRepeatRows;
      multiply_slabs<MmaType<F>, kWeight, kX>(first_tokens<kWidth>(sums[m]), stage + row * kSlabRowBytes,
                                              stage + context.tile_rows * kSlabRowBytes, true);
    }
    ptx::wgmma_commit();
  }

  const ConsumerContext context;
  int tokens = 0;
  Accumulator<SumOf<MmaType<F>>, kTokens> sums[kMRepeat];
};

template <class F, int kMRepeat, int kTokens>
class DequantizedSteps {
 public:
  static constexpr bool kUsesWgmma = true, kLeavesWgmmasRunning = false;

  template <int kMmasPerEntry, int kWidth>
  struct Variant {};

  explicit HOTGEMM_DEVICE DequantizedSteps(const ConsumerContext& context)
      : context_(context),
        codes_(kept(Slab<kRowBytes>{0}.fragment_address(context.warp_row(), 0))),
        entries_{kept(context.row_entry_offset(context.lane_row())),
                 kept(context.row_entry_offset(context.lane_row() + 8))} {}
  HOTGEMM_DEVICE void start(const Tile& tile, int /*step*/) { tokens_ = tile.token_end - tile.token; }

  template <class Function>
  HOTGEMM_DEVICE void with_variant(Function f) const {
    with_mmas_per_entry<F>(context_.mainloop.scales.entries_per_step, [&](auto mmas) HOTGEMM_INLINE {
      with_width<F, kTokens>(
          tokens_, [&](auto width) HOTGEMM_INLINE { f(Variant<decltype(mmas)::value, decltype(width)::value>{}); });
    });
  }

  template <int kMmasPerEntry, int kWidth>
  HOTGEMM_DEVICE void multiply(Variant<kMmasPerEntry, kWidth> /*variant*/, SharedAddress stage, int /*next_step*/) {
#pragma unroll
    for (int m = 0; m < kMRepeat; ++m) multiply_repeat<kMmasPerEntry, kWidth>(stage, m);
  }

  Accumulator<SumOf<MmaType<F>>, kTokens> sums[kMRepeat];

 private:
  using Dequantizer = typename F::Dequantizer;
  static constexpr int kRowBytes = F::format().step().weight_row_bytes;
  static constexpr int kXSlabBytes = kTokens * kSlabRowBytes;

  // The second half of a step is dequantized while the first is multiplied.
  template <int kMmasPerEntry, int kWidth>
  HOTGEMM_DEVICE void multiply_repeat(SharedAddress stage, int m) {
    const SharedAddress x = stage + context_.tile_rows * kRowBytes;
    const SharedAddress codes = stage + m * kRepeatRows * kRowBytes;
    uint4 words[kRowBytes / 32];
#pragma unroll
    for (int i = 0; i < kRowBytes / 32; ++i) words[i] = ptx::load_matrices<false>(codes + (codes_ ^ 32 * i));
    Dequantizer rows[2];
    uint4 a[kMmasPerStep];
#pragma unroll
    for (int first = 0; first < kMmasPerStep; first += kMmasPerSlab) {
#pragma unroll
      for (int mma = first; mma < first + kMmasPerSlab; ++mma) {
        if (mma % kMmasPerEntry == 0) read_entries(rows, x, m, mma);
        a[mma] = dequantize_fragment<F>(rows, words[mma / kMmasPerLoad<F>], mma);
      }
      const Descriptor<> b(x + first / kMmasPerSlab * kXSlabBytes);
      ptx::wgmma_fence();
#pragma unroll
      for (int i = 0; i < kMmasPerSlab; ++i) {
        ptx::wgmma<MmaType<F>>(first_tokens<kWidth>(sums[m]).fragments, a[first + i], b[i], true);
      }
    }
    ptx::wgmma_commit();
    if (m == kMRepeat - 1) fence_stage_reads<F>();
    ptx::wgmma_wait<0>();
  }

  HOTGEMM_DEVICE void read_entries(Dequantizer (&rows)[2], SharedAddress x, int m, int mma) const {
    if constexpr (F::format().has_groups()) {
      const int entry = mma / 2 * context_.mainloop.scales.entries_per_step >> 2;
      const SharedAddress entries = x + 2 * kXSlabBytes + context_.step_entry_offset(entry);
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const int offset = m == 0 ? 0 : context_.row_entry_offset(kRepeatRows);
        rows[i] = Dequantizer(ptx::load_shared<uint32_t>(entries + offset + entries_[i]));
      }
    }
  }

  const ConsumerContext context_;
  // Where in a stage this lane reads its codes, and its two rows' entries.
  const uint32_t codes_;
  const int entries_[2];  // NOLINT(modernize-use-default-member-init): they follow from the context
  int tokens_ = 0;
};

template <class F, int kMRepeat, int kTokens>
class PromotedSteps {
 public:
  static constexpr bool kUsesWgmma = true, kLeavesWgmmasRunning = false;

  explicit HOTGEMM_DEVICE PromotedSteps(const ConsumerContext& context) : context_(context) {}

  // The planner sees to it that a lane's two rows lie in one block.
  HOTGEMM_DEVICE void start(const Tile& tile, int step) {
    tokens_ = tile.token_end - tile.token;
    if constexpr (kBlocks) {
      if (kIsStacked<F>) expert_ = tile.batch;
#pragma unroll
      for (int m = 0; m < kMRepeat; ++m) {
        const int row = context_.rows.in_weight(tile.row + context_.lane_row() + m * kRepeatRows);
        first_scale_[m] = kept(context_.first_block_scale(row));
      }
      fetch_block_scale(0, step);
    }
  }

  // The tag holds a step's partial sums.
  template <class Function>
  HOTGEMM_DEVICE void with_variant(Function f) const {
    with_width<F, kTokens>(tokens_,
                           [&](auto width) HOTGEMM_INLINE { f(Accumulator<float, decltype(width)::value>{}); });
  }

  // One round for each order of product, the least significant first. Only fp32 has more than one.
  template <int kWidth>
  HOTGEMM_DEVICE void multiply(Accumulator<float, kWidth>& partial, SharedAddress stage, int next_step) {
    const int weight_slab_bytes = context_.tile_rows * kSlabRowBytes;
    const SharedAddress x = stage + kTerms * weight_slab_bytes;
#pragma unroll
    for (int round = 0; round < kMRepeat * kTerms; ++round) {
      const int m = round / kTerms;
      const int order = kTerms - 1 - round % kTerms;
      const SharedAddress weight = stage + (context_.row + m * kRepeatRows) * kSlabRowBytes;
      partial.pin();
      ptx::wgmma_fence();
#pragma unroll
      for (int i = 0; i <= order; ++i) {
        multiply_slabs<MmaType<F>>(partial, weight + i * weight_slab_bytes, x + (order - i) * kXSlabBytes, i > 0);
      }
      ptx::wgmma_commit();
      promote(partial, m, order, x + kXSlabBytes + lane_index() % 4 * 8);
      if constexpr (kBlocks) {
        m + 1 < kMRepeat ? fetch_block_scale(m + 1, next_step - 1) : fetch_block_scale(0, next_step);
      }
    }
  }

  Accumulator<float, kTokens> sums[kMRepeat];

 private:
  static constexpr int kTerms = F::format().terms();
  static constexpr int kXSlabBytes = kTokens * kSlabRowBytes;
  static constexpr bool kBlocks = F::format().has_blocks();

  HOTGEMM_DEVICE void fetch_block_scale(int m, int step) {
    block_scale_ = context_.block_scale(first_scale_[m], step, kIsStacked<F> ? expert_ : 0);
  }

  // The tensor cores idle unless this is over before the other warpgroup's wgmmas are. So as many factors as there are
  // registers for are worked out while our own still run.
  template <int kWidth>
  HOTGEMM_DEVICE void promote(Accumulator<float, kWidth>& partial, int m, int order, SharedAddress x_scales) {
    constexpr int kFragments = kWidth / 8;
    constexpr int kSpareRegisters = (kMRepeat * kTokens <= 128 ? 142 : 196) - (kMRepeat * kTokens + kWidth) / 2;
    constexpr int kEarly = lesser(kFragments, greater(kSpareRegisters / 2, 2));
    const auto factors_of = [&](int fragment) -> float2 {
      if constexpr (!kBlocks) return {worth_of_order(order), worth_of_order(order)};
      const auto scales = ptx::load_shared<float2>(x_scales + 32 * fragment);
      return {scales.x * block_scale_, scales.y * block_scale_};
    };
    float2 factors[kFragments];
    if constexpr (kBlocks) ptx::sync_warp();  // or the compiler puts these loads between the wgmmas
#pragma unroll
    for (int i = 0; i < kEarly; ++i) {
      factors[i] = factors_of(i);
      if constexpr (kBlocks) {
        ptx::pin(factors[i].x);
        ptx::pin(factors[i].y);
      }
    }
    const bool last_reads = kBlocks && m == kMRepeat - 1;
    if (last_reads && kEarly == kFragments) fence_stage_reads<F>();
    ptx::wgmma_wait<0>();
    partial.pin();
    first_tokens<kWidth>(sums[m]).for_each([&](float& sum, int i, int e) {
      sum = fmaf(partial.fragments[i][e], e % 2 == 0 ? factors[i].x : factors[i].y, sum);
      if (e == 3 && i + kEarly < kFragments) factors[(i + kEarly) % kFragments] = factors_of(i + kEarly);
    });
    if (last_reads && kEarly < kFragments) fence_stage_reads<F>();
  }

  const ConsumerContext context_;
  int tokens_ = 0, expert_ = 0;
  int first_scale_[kMRepeat] = {};
  float block_scale_ = 0;  // of the next round
};

template <class F, int kMRepeat, int kTokens>
using WgmmaMainloop =
    Mainloop<F, std::conditional_t<F::format().is_dequantized(), DequantizedSteps<F, kMRepeat, kTokens>,
                                   std::conditional_t<F::format().is_promoted(), PromotedSteps<F, kMRepeat, kTokens>,
                                                      PlainSteps<F, kMRepeat, kTokens>>>>;

}  // namespace hotgemm
