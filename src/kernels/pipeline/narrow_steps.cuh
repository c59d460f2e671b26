// How a narrow tile multiplies a step of a 4-bit or 2-bit weight: each warp decodes its 16 rows and feeds mma.sync.
// It has the interface of the classes in steps.cuh.
#pragma once

#include <hotgemm/tile/accumulator.cuh>

#include "formats/formats.cuh"
#include "kernels/pipeline/consumer_context.cuh"

namespace hotgemm {

template <Format kFormat, int kTokens>
class NarrowSteps {
 public:
  using Operand = typename Dequantizer<kFormat>::Operand;
  static constexpr bool kLeavesWgmmasRunning = false;

  explicit HOTGEMM_DEVICE NarrowSteps(const ConsumerContext& context)
      : context_(context),
        codes_(kept(Slab<>{0}.fragment_address(context.warp_row(), 0))),
        entries_{kept(context.entry_offset(context.lane_row())), kept(context.entry_offset(context.lane_row() + 8))} {
#pragma unroll
    for (int fragment = 0; fragment < kFragments; ++fragment) {
      // The ring holds only the tokens that exist. The last stands in for the others, whose results are dropped.
      const int token = lesser(8 * fragment + lane_index() % 8, context.tokens - 1);
      x_[fragment] = kept(context.mainloop.operands[kXOperand].offset + narrow_x_offset(token, lane_index() / 8 * 16));
    }
  }

  HOTGEMM_DEVICE void start(const Tile& /*tile*/, int /*step*/) {}

  // The variant is how many words of a row lie in one of int4's groups for certain.
  template <class F>
  HOTGEMM_DEVICE void with_variant(F f) const {
    if constexpr (is_int4(kFormat)) {
      if (context_.mainloop.scales.groups_per_step > 1) return f(std::integral_constant<int, 1>{});
    }
    f(std::integral_constant<int, kWords>{});
  }

  template <int kRunWords>
  HOTGEMM_DEVICE void multiply(std::integral_constant<int, kRunWords> /*variant*/, SharedAddress stage, int next_step) {
    const bool fused_prologue = can_fuse_prologue(kFormat, kTokens) && context_.mainloop.fused_prologue;
    const SharedAddress x =
        fused_prologue ? ptx::shared_base() + (next_step - context_.first_next_step) * kNarrowTokenBytes : stage;
    // Both halves at once hide an mma's latency, where there are registers for that.
#pragma unroll(kRunWords == kWords && kFragments == 1 ? 2 : 1)
    for (int half = 0; half < 2; ++half) multiply_half<kRunWords>(stage, x + half * kNarrowTokenBytes / 2, half);
  }

  Accumulator<SumOf<Operand>, kTokens> sums[1];

 private:
  static constexpr int kFragments = kTokens / 8;
  static constexpr int kWords = 4;  // that a lane gets of each of its two rows in half a step, each for two mmas
  using Fragments = Accumulator<SumOf<Operand>, kTokens>;

  template <int kRunWords>
  HOTGEMM_DEVICE void multiply_half(SharedAddress stage, SharedAddress x, int half) {
    const uint4 low = ptx::load_matrices<false>(stage + (codes_ ^ 64 * half));
    const uint4 high = ptx::load_matrices<false>(stage + (codes_ ^ (64 * half + 32)));
    const uint2 words[kWords] = {{low.x, low.y}, {low.z, low.w}, {high.x, high.y}, {high.z, high.w}};
#pragma unroll
    for (int first = 0; first < kWords; first += kRunWords) {
      const auto multiply_run = [&](Fragments& into, const auto& dequantizers) {
#pragma unroll
        for (int word = first; word < first + kRunWords; ++word)
          multiply_word(into, dequantizers, words[word], x, word);
      };
      if constexpr (is_int4(kFormat)) {
        // The few sums are cheaper to scale than the weights are.
        const int group = (half * kWords + first) * context_.mainloop.scales.groups_per_step >> 2;
        const SharedAddress entries =
            stage + context_.mainloop.operands[kScaleOperand].offset + context_.group_offset(group);
        using Unscaled = Int4<Operand, false>;
        const Unscaled dequantizers[2] = {Unscaled(ptx::load_shared<uint32_t>(entries + entries_[0])),
                                          Unscaled(ptx::load_shared<uint32_t>(entries + entries_[1]))};
        Fragments run = {};
        multiply_run(run, dequantizers);
        sums[0].for_each(
            [&](float& sum, int i, int e) { sum = fmaf(run.fragments[i][e], dequantizers[e / 2].scale(), sum); });
      } else {
        const Dequantizer<kFormat> dequantizers[2] = {};
        multiply_run(sums[0], dequantizers);
      }
    }
  }

  template <class C>
  HOTGEMM_DEVICE void multiply_word(Fragments& into, const C (&dequantizers)[2], uint2 rows, SharedAddress x,
                                    int word) const {
    uint4 a[2];
    dequantize_fragments(a, dequantizers, rows.x, rows.y);
#pragma unroll
    for (int fragment = 0; fragment < kFragments; ++fragment) {
      const uint4 b = ptx::load_matrices<false>(x + (x_[fragment] ^ word % 2 * 64) + word / 2 * kSlabRowBytes);
      ptx::mma<Operand>(into.fragments[fragment], a[0], {b.x, b.y});
      ptx::mma<Operand>(into.fragments[fragment], a[1], {b.z, b.w});
    }
  }

  const ConsumerContext context_;
  // Where in a stage this lane reads each of them.
  const uint32_t codes_;
  const int entries_[2];  // NOLINT(modernize-use-default-member-init): they follow from the seat
  uint32_t x_[kFragments] = {};
};

}  // namespace hotgemm
