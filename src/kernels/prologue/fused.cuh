// The fused prologue: a narrow block norms or quantizes a lone token for itself. That every block repeats this work
// costs less than a kernel ahead of the product would. The result lies beside the ring, and covers the block's slice of
// K.
#pragma once

#include "kernels/epilogue/header_scales.cuh"
#include "kernels/prologue/norm_quant.cuh"
#include "kernels/scheduler/scheduler.cuh"
#include "kernels/sm90/narrow.h"

namespace hotgemm {

template <XQuantization kTo, class T, bool kNormed>
HOTGEMM_DEVICE void fused_prologue_as(const SwappedParams& p, StepRange steps, int threads) {
  constexpr bool kQuantizes = kTo != XQuantization::kNone;
  constexpr int kStepColumns = kNarrowTokenBytes / (kQuantizes ? 1 : 2);
  constexpr int kDtype = std::is_same_v<T, f16> ? HOTGEMM_F16 : HOTGEMM_BF16;
  constexpr int kRuns = kQuantizes ? 4 : 2;  // in flight together, as far as registers allow
  const int stride = 8 * threads;

  const RawToken<T> token(p.raw, 0, 0, nullptr);
  TokenStatistics statistics{};
#pragma unroll 1
  for (int k = 8 * ptx::thread_index(); k < p.raw.k; k += kRuns * stride) {
    float runs[kRuns][8];
    token.read(runs, kNormed, k, stride, statistics);
  }
  statistics.combine_block<kQuantizes>(kNormed, threads, ptx::shared_base() + kStatisticsOffset);
  const float norm = norm_factor(p.raw, statistics.squares);
  const Scaling<kTo> scaling{statistics.largest};
  if (kQuantizes && ptx::thread_index() == 0) ptx::store_shared(header_scale(0), float2{scaling.scale(norm), 0});

  // The block's slice is read again, from L1.
  const float factor = kQuantizes ? scaling.factor() : norm;
  const SharedAddress to = ptx::shared_base() + p.mainloop.operands[kXOperand].offset;
  const auto store = [&](int64_t offset, auto word) { ptx::store_shared(to + static_cast<uint32_t>(offset), word); };
  const int columns = (steps.end - steps.begin) * kStepColumns;
#pragma unroll 1
  for (int k = 8 * ptx::thread_index(); k < columns; k += 2 * stride) {
    float runs[2][8];
    token.read(runs, kNormed, steps.begin * kStepColumns + k, stride, statistics);
    encode_run<kTo>(runs[0], k, factor, kDtype, store);
    if (k + stride < columns) encode_run<kTo>(runs[1], k + stride, factor, kDtype, store);
  }
  ptx::sync_threads(kConsumersBarrier, threads);
}

// The block's first `threads` threads call it.
template <class F>
HOTGEMM_DEVICE void fused_prologue(const SwappedParams& p, StepRange steps, int threads) {
  constexpr XQuantization kTo = F::format().x_quantization();
  if constexpr (kTo == XQuantization::kNone) {
    fused_prologue_as<kTo, MmaType<F>, true>(p, steps, threads);
  } else if (p.raw.x.dtype == HOTGEMM_F16) {
    p.raw.normed() ? fused_prologue_as<kTo, f16, true>(p, steps, threads)
                   : fused_prologue_as<kTo, f16, false>(p, steps, threads);
  } else {
    p.raw.normed() ? fused_prologue_as<kTo, bf16, true>(p, steps, threads)
                   : fused_prologue_as<kTo, bf16, false>(p, steps, threads);
  }
}

}  // namespace hotgemm
