// Readies x for a product, a token to a block: reorders K, applies the RMS norm and quantizes, each where asked. It
// lets the product start at once, so that weights stream while it works.
#pragma once

#include "kernels/prologue/norm_quant.cuh"

namespace hotgemm {

// One thread's part of one token. It keeps one pass of the block over the row in registers, and reads the rest of a
// longer row twice.
template <XQuantization kTo, class T>
class TokenPreparer {
 public:
  HOTGEMM_DEVICE TokenPreparer(const PrepareParams& p, int index)
      : p_(p), raw_(p.raw), index_(index), token_(p.tokens.divide(index)) {
    if constexpr (std::is_void_v<T>) {
      if (p.experts == nullptr) return;
      token_.remainder = row_of_x(p.source, index);
      raw_.order += ptx::load_global<int>(p.experts + index) * p.expert_words;
    }
  }

  HOTGEMM_DEVICE void run() {
    const int laps = ceil_div(padded_k(), 8 * kRuns * ptx::block_threads());
    TokenStatistics statistics{};
#pragma unroll 1
    for (int lap = 0; lap < laps; ++lap) read(lap, statistics);
    if (p_.raw.normed() || kOneScale) statistics.combine_block(ptx::block_threads(), ptx::shared_base());
    norm_ = statistics.norm(p_.raw);
    const Scaling<kTo> scaling{statistics.largest};
    if (kOneScale && ptx::thread_index() == 0) ptx::store_global(p_.scales + index_, scaling.scale(norm_));
    const float factor = kOneScale ? scaling.factor() : norm_;
#pragma unroll 1
    for (int lap = laps - 1; lap >= 0; --lap) {
      if (TokenStatistics again{}; lap != laps - 1) read(lap, again);
      write(lap, factor);
    }
  }

 private:
  static constexpr int kRuns = std::is_void_v<T> ? 1 : 2;
  static constexpr bool kOneScale = kTo == XQuantization::kInt8 || kTo == XQuantization::kFp8;

  [[nodiscard]] HOTGEMM_DEVICE int padded_k() const { return round_up(p_.raw.k, kScaleBlock); }
  static HOTGEMM_DEVICE int column(int lap, int run) {
    return 8 * ((lap * kRuns + run) * ptx::block_threads() + ptx::thread_index());
  }

  HOTGEMM_DEVICE void read(int lap, TokenStatistics& seen) {
    runs_.read(raw_, raw_.normed(), token_.quotient, token_.remainder, column(lap, 0), 8 * ptx::block_threads(), seen);
  }

  // Stores the scale of the block that this run is in, and returns the factor that goes with it.
  [[nodiscard]] HOTGEMM_DEVICE float scale_block(const float (&run)[8], int k) const {
    TokenStatistics block{};
#pragma unroll
    for (const float value : run) block.largest = larger_magnitude(block.largest, value);
    block.combine(kScaleBlock / 8);
    const Scaling<kTo> scaling{block.largest};
    if (k < padded_k() && k % kScaleBlock == 0) {
      ptx::store_global(p_.scales + int64_t{k / kScaleBlock} * p_.scale_pitch + index_, scaling.scale(norm_));
    }
    return scaling.factor();
  }

  HOTGEMM_DEVICE void write(int lap, float factor) const {
    const auto store = [&](int64_t offset, auto word) {
      ptx::store_global(p_.to + index_ * p_.row_bytes + offset, word);
    };
#pragma unroll
    for (int r = 0; r < kRuns; ++r) {
      const int k = column(lap, r);
      if constexpr (kTo == XQuantization::kFp8Block) factor = scale_block(runs_.values[r], k);
      if (k < padded_k()) encode_run<kTo>(runs_.values[r], k, factor, p_.raw.x.dtype, store);
    }
  }

  const PrepareParams& p_;
  std::conditional_t<std::is_void_v<T>, RawX, const RawX&> raw_;  // a copy only where its order may change
  const int index_;
  Divisor::Result token_;  // its matrix in the batch, and its row there
  float norm_ = 1;
  Runs<T, kRuns> runs_ = {};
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
  ptx::wait_for_previous_grid();
  ptx::let_next_grid_start();
#pragma unroll 1
  for (int index = ptx::block_index(); index < p.all_tokens; index += ptx::grid_blocks()) {
    if constexpr (!std::is_void_v<T>) prefetch_token(p, index + p.tokens_ahead);
    TokenPreparer<kTo, T>(p, index).run();
    ptx::sync_block();
  }
}

}  // namespace hotgemm
