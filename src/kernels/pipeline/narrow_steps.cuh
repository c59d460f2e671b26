// How a narrow tile multiplies a step: each warp dequantizes its 16 rows and feeds mma.sync. mainloop.cuh describes
// the interface.
#pragma once

#include <hotgemm/tile/accumulator.cuh>

#include "formats/dequantize.cuh"
#include "kernels/pipeline/consumer_context.cuh"
#include "kernels/sm90/narrow.h"

namespace hotgemm {

template <class F, int kTokens>
class NarrowSteps {
 public:
  static constexpr bool kUsesWgmma = false, kLeavesWgmmasRunning = false;

  explicit HOTGEMM_DEVICE NarrowSteps(const ConsumerContext& context)
      : context_(context),
        codes_(kept(Slab<>{0}.fragment_address(context.warp_row(), 0))),
        entries_{kept(context.row_entry_offset(context.lane_row())),
                 kept(context.row_entry_offset(context.lane_row() + 8))} {
    const MainloopParams& p = context.mainloop;
#pragma unroll
    for (int i = 0; i < kFragments; ++i) {
      // A stage has no room for tokens that don't exist. The last stands in for them, and their results are dropped.
      const int token = lesser(8 * i + lane_index() % 8, p.stage_tokens - 1);
      x_[i] = kept(p.operands[kXOperand].offset + narrow_x_offset(token, lane_index() / 8 * 16));
    }
  }

  HOTGEMM_DEVICE void start(const Tile& /*tile*/, int /*step*/) {}

  template <class Function>
  HOTGEMM_DEVICE void with_variant(Function f) const {
    if (!kIsStacked<F> && ptx::warp_uniform(context_.warp_row()) >= context_.tile_rows) return f(IdleWarp{});
    with_mmas_per_entry<F>(context_.mainloop.scales.entries_per_step, f);
  }

  template <int kMmasPerEntry>
  HOTGEMM_DEVICE void multiply(std::integral_constant<int, kMmasPerEntry> /*variant*/, SharedAddress stage,
                               int next_step) {
    const bool fused = can_fuse_prologue(kTokens) && context_.mainloop.fused_prologue;
    const SharedAddress x = fused ? ptx::shared_base() + (next_step - fused_x_origin) * kNarrowTokenBytes : stage;
    // Both halves at once hide an mma's latency, where there are registers for that.
#pragma unroll(kMmasPerEntry > 2 && kFragments <= (Dequantizer::kLeavesScale ? 1 : 2) ? 2 : 1)
    for (int half = 0; half < 2; ++half) multiply_half<kMmasPerEntry>(stage, x + half * kNarrowTokenBytes / 2, half);
  }

  Accumulator<SumOf<MmaType<F>>, kTokens> sums[1];
  int fused_x_origin = 0;  // the value of `next_step` while the first step of the fused prologue's x is multiplied

 private:
  using Dequantizer = typename F::Dequantizer;
  using Sums = Accumulator<SumOf<MmaType<F>>, kTokens>;
  static constexpr int kFragments = kTokens / 8;
  static constexpr int kHalfBytes = F::format().step().weight_bytes();  // of a row

  // Half of a narrow tile's step is one step of its format.
  template <int kMmasPerEntry>
  HOTGEMM_DEVICE void multiply_half(SharedAddress stage, SharedAddress x, int half) {
    uint4 words[kHalfBytes / 32];
#pragma unroll
    for (int i = 0; i < kHalfBytes / 32; ++i) {
      const int byte = half * kHalfBytes + 32 * i;
      const SharedAddress slab = stage + (kHalfBytes < kSlabRowBytes ? 0 : half * context_.tile_rows * kSlabRowBytes);
      words[i] = ptx::load_matrices<false>(slab + (codes_ ^ (byte & (kSlabRowBytes - 1))));
    }
#pragma unroll
    for (int first = 0; first < kMmasPerStep; first += kMmasPerEntry) {
      Dequantizer rows[2];
      if constexpr (F::format().has_groups()) {
        const int entry = (4 * half + first / 2) * context_.mainloop.scales.entries_per_step >> 2;
        const SharedAddress entries =
            stage + context_.mainloop.operands[kScaleOperand].offset + context_.step_entry_offset(entry);
#pragma unroll
        for (int i = 0; i < 2; ++i) rows[i] = Dequantizer(ptx::load_shared<uint32_t>(entries + entries_[i]));
      }
      const auto multiply_run = [&](Sums& into) {
#pragma unroll
        for (int mma = first; mma < first + kMmasPerEntry; mma += 2) {
          multiply_two(into, rows, words[mma / kMmasPerLoad<F>], x, mma);
        }
      };
      if constexpr (Dequantizer::kLeavesScale) {
        // The few sums are cheaper to scale than the weights are.
        Sums run = {};
        multiply_run(run);
        sums[0].for_each([&](float& sum, int i, int e) { sum = fmaf(run.fragments[i][e], rows[e / 2].scale(), sum); });
      } else {
        multiply_run(sums[0]);
      }
    }
  }

  // One ldmatrix of x serves two mmas.
  HOTGEMM_DEVICE void multiply_two(Sums& into, const Dequantizer (&rows)[2], const uint4& words, SharedAddress x,
                                   int mma) const {
    const uint4 a[2] = {dequantize_fragment<F, false>(rows, words, mma),
                        dequantize_fragment<F, false>(rows, words, mma + 1)};
#pragma unroll
    for (int i = 0; i < kFragments; ++i) {
      const uint4 b = ptx::load_matrices<false>(x + (x_[i] ^ mma % 4 * kMmaBytes) + mma / 4 * kSlabRowBytes);
      ptx::mma<MmaType<F>>(into.fragments[i], a[0], {b.x, b.y});
      ptx::mma<MmaType<F>>(into.fragments[i], a[1], {b.z, b.w});
    }
  }

  const ConsumerContext context_;
  // Where in a stage this lane reads its codes, its two rows' entries, and each fragment of x.
  const uint32_t codes_;
  const int entries_[2];  // NOLINT(modernize-use-default-member-init): they follow from the context
  uint32_t x_[kFragments] = {};
};

}  // namespace hotgemm
