// Readies x for a product, a token to a block: reorders K, applies the RMS norm and quantizes, each where asked. It
// lets the product start at once, so that weights stream while it works.
#pragma once

#include "kernels/prologue/norm_quant.cuh"
#include "kernels/warm_params.cuh"

namespace hotgemm {

// One thread's part of one token. It keeps one pass of the block over the row in registers, and reads the rest of a
// longer row twice.
template <XQuantization kTo, class T>
class TokenPreparer {
 public:
  // With aligned rows, it may come before the wait for the previous kernel.
  HOTGEMM_DEVICE TokenPreparer(const PrepareParams& p, int index)
      : p_(p), index_(index), token_(token_of(p, index)), to_(kept(p.to + index * p.row_bytes)) {
    token_.prefetch();
  }

  HOTGEMM_DEVICE void run() {
    const bool normed = p_.raw.normed();
    TokenStatistics statistics{};
    int lap = 0;
#pragma unroll 1
    do {
      read(lap, statistics);
    } while (++lap < p_.laps);
    if (normed || kOneScale) statistics.combine_block<kOneScale>(normed, ptx::block_threads(), shared_);
    norm_ = norm_factor(p_.raw, statistics.squares);
    const Scaling<kTo> scaling{statistics.largest};
    if (kOneScale && ptx::thread_index() == 0) ptx::store_global(p_.scales + index_, scaling.scale(norm_));
    const float factor = kOneScale ? scaling.factor() : norm_;
#pragma unroll 1
    while (true) {
      write(--lap, factor);
      if (lap == 0) break;
      TokenStatistics again{};
      read(lap - 1, again);
    }
  }

 private:
  static constexpr int kRuns = prepare_runs(!std::is_void_v<T>);
  static constexpr bool kOneScale = kTo == XQuantization::kInt8 || kTo == XQuantization::kFp8;

  static HOTGEMM_DEVICE RawToken<T> token_of(const PrepareParams& p, int index) {
    const auto [batch, token] = p.tokens.divide(index);
    if (!std::is_void_v<T> || p.experts == nullptr) return {p.raw, batch, token, p.raw.order};
    const int expert = ptx::load_global<int>(p.experts + index);
    return {p.raw, batch, row_of_x(p.source, index), p.raw.order + expert * p.expert_words};
  }

  [[nodiscard]] HOTGEMM_DEVICE int dtype() const {
    if (std::is_void_v<T>) return p_.raw.x.dtype;
    return std::is_same_v<T, f16> ? HOTGEMM_F16 : HOTGEMM_BF16;
  }
  [[nodiscard]] HOTGEMM_DEVICE int padded_k() const { return round_up(p_.raw.k, kScaleBlock); }
  static HOTGEMM_DEVICE int column(int lap, int run) {
    return 8 * ((lap * kRuns + run) * ptx::block_threads() + ptx::thread_index());
  }

  HOTGEMM_DEVICE void read(int lap, TokenStatistics& seen) {
    token_.read(runs_, p_.raw.normed(), column(lap, 0), 8 * ptx::block_threads(), seen);
  }

  // Stores the scale of the block that this run is in, and returns the factor that goes with it.
  [[nodiscard]] HOTGEMM_DEVICE float scale_block(const float (&run)[8], int k) const {
    float largest = 0;
#pragma unroll
    for (const float value : run) largest = larger_magnitude(largest, value);
    const Scaling<kTo> scaling{largest_of_lanes(largest, kScaleBlock / 8)};
    if (k < padded_k() && k % kScaleBlock == 0) {
      ptx::store_global(p_.scales + int64_t{k / kScaleBlock} * p_.scale_pitch + index_, scaling.scale(norm_));
    }
    return scaling.factor();
  }

  HOTGEMM_DEVICE void write(int lap, float factor) const {
    const auto store = [&](int64_t offset, auto word) { ptx::store_global(to_ + offset, word); };
#pragma unroll
    for (int r = 0; r < kRuns; ++r) {
      const int k = column(lap, r);
      if constexpr (kTo == XQuantization::kFp8Block) factor = scale_block(runs_[r], k);
      if (k < padded_k()) encode_run<kTo>(runs_[r], k, factor, dtype(), store);
    }
  }

  const PrepareParams& p_;
  const int index_;
  const RawToken<T> token_;
  uint8_t* const to_;
  const SharedAddress shared_ = kept(ptx::shared_base());
  float norm_ = 1;
  float runs_[kRuns][8] = {};
};

// The blocks that run at once have too few loads in flight to keep DRAM busy, so each asks L2 for a later block's
// token.
HOTGEMM_DEVICE void prefetch_token(const PrepareParams& p, int index) {
  if (index >= p.all_tokens) return;
  const auto [batch, token] = p.tokens.divide(index);
#pragma unroll 1
  for (int k = 64 * ptx::thread_index(); k < p.raw.k; k += 64 * ptx::block_threads()) {
    ptx::prefetch_l2(address_of(p.raw.x, batch, token, 0) + int64_t{2} * k);
  }
}

template <XQuantization kTo, class T>
__global__ void __launch_bounds__(kPrepareMaxThreads, 2) prepare(const __grid_constant__ PrepareParams p) {
  if (p.early_trigger) ptx::let_next_grid_start();
  prefetch_gain(p.raw, ptx::block_threads());
  warm_params(p, p.to);
  if (std::is_void_v<T>) ptx::wait_for_previous_grid();
  int index = ptx::block_index();
#pragma unroll 1
  while (true) {
    TokenPreparer<kTo, T> preparer(p, index);
    ptx::wait_for_previous_grid();
    ptx::let_next_grid_start();
    if constexpr (!std::is_void_v<T>) prefetch_token(p, index + p.tokens_ahead);
    preparer.run();
    index += ptx::grid_blocks();
    if (index >= p.all_tokens) break;
    ptx::sync_block();
  }
}

}  // namespace hotgemm
