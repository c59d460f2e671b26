// The three ways in which a warpgroup multiplies one step with wgmma: straight from shared memory, through registers
// that dequantize the weight, or into partial sums that are promoted (promoted_steps.cuh). Each holds the accumulators
// of 64 rows by kTokens, kMRepeat times, kRepeatRows apart. mainloop.cuh describes their interface.
#pragma once

#include "formats/dequantize.cuh"
#include "kernels/pipeline/promoted_steps.cuh"

namespace hotgemm {

// A lane's part of a TF32 A fragment, out of boxes that each have 32 of K by 32 rows. Odd lanes read its two columns in
// the other order, which keeps a warp's loads in different banks.
HOTGEMM_DEVICE uint4 transposed_fragment(SharedAddress boxes, int row, int first_k) {
  const Slab<> box{boxes + row / 32 * 32 * kSlabRowBytes + first_k * kSlabRowBytes};
  const bool odd = lane_index() % 2 != 0;
  const auto column = [&](bool second) {
    const int k = lane_index() % 4 + (second ? 4 : 0);
    return uint2{ptx::load_shared<uint32_t>(box.at(k, row % 32 * 4)),
                 ptx::load_shared<uint32_t>(box.at(k, row % 32 * 4 + 32))};
  };
  const uint2 one = column(odd), other = column(!odd);
  return odd ? uint4{other.x, other.y, one.x, one.y} : uint4{one.x, one.y, other.x, other.y};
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
      if constexpr (!F::format().is_quantized()) {
        if (across(kWeightOperand)) return f(Majors<Major::kMn, Major::kK, kWidth>{});
      }
      f(Majors<Major::kK, Major::kK, kWidth>{});
    });
  }

  template <Major kWeight, Major kX, int kWidth>
  HOTGEMM_DEVICE void multiply(Majors<kWeight, kX, kWidth> /*variant*/, SharedAddress stage, int /*next_step*/) {
    // Of a transposed weight under a gate, each box brings 64 gates and then their partners.
    const bool in_pairs = kWeight == Major::kMn && kMRepeat == 2 && context.rows.halved;
    ptx::wgmma_fence();
#pragma unroll
    for (int m = 0; m < kMRepeat; ++m) {
      const int row = in_pairs ? 2 * context.row + m * kGroupRows : context.row + m * kRepeatRows;
      multiply_slabs<MmaType<F>, kWeight, kX>(first_tokens<kWidth>(sums[m]), stage + row * kSlabRowBytes,
                                              stage + context.tile_rows * kSlabRowBytes, true);
    }
    ptx::wgmma_commit();
  }

  // wgmma transposes only 16-bit operands, so an MN-major TF32 weight passes through registers.
  template <class T = MmaType<F>, std::enable_if_t<std::is_same_v<T, tf32>, int> = 0>
  HOTGEMM_DEVICE void multiply(Majors<Major::kMn, Major::kK> /*variant*/, SharedAddress stage, int /*next_step*/) {
    static_assert(kMRepeat == 1);
    uint4 a[kMmasPerSlab];
#pragma unroll
    for (int i = 0; i < kMmasPerSlab; ++i) a[i] = transposed_fragment(stage, context.lane_row(), 8 * i);
    const Descriptor<> b(stage + context.tile_rows * kSlabRowBytes);
    ptx::wgmma_fence();
#pragma unroll
    for (int i = 0; i < kMmasPerSlab; ++i) ptx::wgmma<T>(sums[0].fragments, a[i], b[i], true);
    ptx::wgmma_commit();
    fence_stage_reads<F>();
    ptx::wgmma_wait<0>();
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
        entry_(kept(context.row_entry_offset(context.lane_row()))) {}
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
    const auto load_words = [&](int begin, int end) {
#pragma unroll
      for (int i = begin; i < end; ++i) words[i] = ptx::load_matrices<false>(codes + (codes_ ^ 32 * i));
    };
    // Given all FP4 codes at once, ptxas decodes both halves ahead of the first wgmma, and runs out of registers.
    constexpr int kEarlyLoads = F::format().is_microscaled() ? 1 : kRowBytes / 32;
    load_words(0, kEarlyLoads);
    Dequantizer rows[2];
    uint4 a[kMmasPerStep];
#pragma unroll
    for (int first = 0; first < kMmasPerStep; first += kMmasPerSlab) {
      if (first != 0) load_words(kEarlyLoads, kRowBytes / 32);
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
        const int offset = context_.row_entry_offset(m * kRepeatRows + 8 * i);
        rows[i] = Dequantizer(ptx::load_shared<uint32_t>(entries + offset + entry_));
      }
    }
  }

  const ConsumerContext context_;
  // Where in a stage this lane reads its codes, and its upper row's entry.
  const uint32_t codes_;
  const int entry_;
  int tokens_ = 0;
};

template <class F, int kMRepeat, int kTokens>
using WgmmaMainloop =
    Mainloop<F, std::conditional_t<F::format().is_dequantized(), DequantizedSteps<F, kMRepeat, kTokens>,
                                   std::conditional_t<F::format().is_promoted(), PromotingSteps<F, kMRepeat, kTokens>,
                                                      PlainSteps<F, kMRepeat, kTokens>>>>;

}  // namespace hotgemm
