// Readies x for a product, a token to a block: reorders K, applies the RMS norm and quantizes, each where asked. It
// lets the product start at once, so that weights stream while it works.
#pragma once

#include <hotgemm/tile/slab.cuh>

#include "kernels/element.cuh"
#include "kernels/packed_layout.h"
#include "kernels/sizes.h"

namespace hotgemm {

// Magnitudes are compared by their bits, so that a NaN wins, reaches the scale and from there the token's results.
HOTGEMM_DEVICE float larger_magnitude(float a, float b) {
  return ptx::float_of(greater(ptx::bits_of(a) & 0x7FFFFFFF, ptx::bits_of(b) & 0x7FFFFFFF));
}

struct TokenStatistics {
  float squares, largest;

  // Combines groups of `lanes` lanes.
  HOTGEMM_DEVICE void combine(int lanes) {
#pragma unroll
    for (int distance = lanes / 2; distance > 0; distance /= 2) {
      squares += ptx::shuffle_xor(squares, distance);
      largest = larger_magnitude(largest, ptx::shuffle_xor(largest, distance));
    }
  }

  HOTGEMM_DEVICE void combine_block() {
    combine(kWarpThreads);
    if (lane_index() == 0) ptx::store_shared(ptx::shared_base() + ptx::thread_index() / 4, float2{squares, largest});
    ptx::sync_block();
    const int warp = lane_index() % (kPrepareMaxThreads / kWarpThreads);
    const float2 part =
        warp * kWarpThreads < ptx::block_threads() ? ptx::load_shared<float2>(ptx::shared_base() + 8 * warp) : float2{};
    *this = {part.x, part.y};
    combine(kPrepareMaxThreads / kWarpThreads);
  }
};

// Eight columns of a row, with zeros past its end. T is the type of aligned, contiguous rows, or void for any rows.
template <class T>
HOTGEMM_DEVICE void read_run(float (&run)[8], const PrepareParams& p, const Matrix& matrix, int batch, int row, int k) {
  if constexpr (std::is_void_v<T>) {
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      run[i] = 0;
      if (k + i >= p.k) continue;
      run[i] = load_element(matrix, batch, row, p.order != nullptr ? ptx::load_global<int>(p.order + k + i) : k + i);
    }
  } else {
    const uint4 v = k < p.k ? ptx::load_global<uint4>(address_of(matrix, batch, row, 0) + int64_t{2} * k) : uint4{};
    const uint32_t words[4] = {v.x, v.y, v.z, v.w};
#pragma unroll
    for (int i = 0; i < 8; ++i) run[i] = ptx::widen<T>(static_cast<uint16_t>(words[i / 2] >> i % 2 * 16));
  }
}

template <Activations kTo>
HOTGEMM_DEVICE void write_run(uint8_t* row, int k, const float (&run)[8], float factor, int dtype) {
  const auto v = [&](int i) { return run[i] * factor; };
  if constexpr (kTo == Activations::kInt8) {
    const auto pair = [&](int i) {
      return ptx::permute_bytes(ptx::round_to_int(v(i)), ptx::round_to_int(v(i + 1)), 0x40);
    };
    const auto word = [&](int i) { return ptx::permute_bytes(pair(i), pair(i + 2), 0x5410); };
    ptx::store_global(row + k, uint2{word(0), word(4)});
  } else if constexpr (kTo != Activations::kUnchanged) {
    const auto pair = [&](int i) { return ptx::round_pair_to_e4m3(v(i), v(i + 1)); };
    ptx::store_global(row + k, uint2{pair(0) | pair(2) << 16, pair(4) | pair(6) << 16});
  } else if (dtype == HOTGEMM_F32) {
    ptx::store_global(row + int64_t{4} * k, float4{v(0), v(1), v(2), v(3)});
    ptx::store_global(row + int64_t{4} * k + 16, float4{v(4), v(5), v(6), v(7)});
  } else {
    const auto pair = [&](int i) { return round_pair(v(i), v(i + 1), dtype); };
    ptx::store_global(row + int64_t{2} * k, uint4{pair(0), pair(2), pair(4), pair(6)});
  }
}

// One thread's part of one token. It holds a lap of the row in registers, and reads the rest of a long row twice.
template <Activations kTo, class T>
class TokenPreparer {
 public:
  HOTGEMM_DEVICE TokenPreparer(const PrepareParams& p, int index)
      : p_(p), index_(index), token_(p.tokens.divide(index)) {}

  HOTGEMM_DEVICE void run() {
    const int laps = ceil_div(padded_k(), 8 * kRuns * ptx::block_threads());
    TokenStatistics statistics{};
#pragma unroll 1
    for (int lap = 0; lap < laps; ++lap) read(lap, statistics);
    if (normed() || kOneScale) statistics.combine_block();
    if (normed()) norm_ = ptx::fast_rsqrt(statistics.squares / static_cast<float>(p_.k) + p_.epsilon);
    if (kOneScale && ptx::thread_index() == 0) ptx::store_global(p_.scales + index_, scale_for(statistics.largest));
    const float factor = kOneScale ? factor_for(statistics.largest) : norm_;
#pragma unroll 1
    for (int lap = laps - 1; lap >= 0; --lap) {
      if (TokenStatistics again{}; lap != laps - 1) read(lap, again);
      write(lap, factor);
    }
  }

 private:
  static constexpr int kRuns = std::is_void_v<T> ? 1 : 2;
  static constexpr bool kOneScale = kTo == Activations::kInt8 || kTo == Activations::kFp8;
  static constexpr float kLargestCode = kTo == Activations::kInt8 ? 127 : 448;

  [[nodiscard]] HOTGEMM_DEVICE bool normed() const { return p_.gain.data != nullptr; }
  [[nodiscard]] HOTGEMM_DEVICE int padded_k() const { return round_up(p_.k, kScaleBlock); }
  [[nodiscard]] HOTGEMM_DEVICE float scale_for(float largest) const { return largest * norm_ * (1 / kLargestCode); }
  static HOTGEMM_DEVICE float factor_for(float largest) { return kLargestCode / fmaxf(largest, 1e-35F); }
  static HOTGEMM_DEVICE int column(int lap, int run) {
    return 8 * ((lap * kRuns + run) * ptx::block_threads() + ptx::thread_index());
  }

  HOTGEMM_DEVICE void read(int lap, TokenStatistics& seen) {
#pragma unroll
    for (int r = 0; r < kRuns; ++r) read_run<T>(runs_[r], p_, p_.x, token_.quotient, token_.remainder, column(lap, r));
    if (normed()) {
      float gains[kRuns][8];
#pragma unroll
      for (int r = 0; r < kRuns; ++r) read_run<T>(gains[r], p_, p_.gain, 0, 0, column(lap, r));
#pragma unroll
      for (int i = 0; i < 8 * kRuns; ++i) {
        float& value = runs_[i / 8][i % 8];
        seen.squares = fmaf(value, value, seen.squares);
        value *= gains[i / 8][i % 8];
      }
    }
#pragma unroll
    for (int i = 0; i < 8 * kRuns; ++i) seen.largest = larger_magnitude(seen.largest, runs_[i / 8][i % 8]);
  }

  // Stores the scale of the block that this run is in, and returns the factor that goes with it.
  [[nodiscard]] HOTGEMM_DEVICE float scale_block(const float (&run)[8], int k) const {
    TokenStatistics block{};
#pragma unroll
    for (const float value : run) block.largest = larger_magnitude(block.largest, value);
    block.combine(kScaleBlock / 8);
    if (k < padded_k() && k % kScaleBlock == 0) {
      ptx::store_global(p_.scales + int64_t{k / kScaleBlock} * p_.scale_pitch + index_, scale_for(block.largest));
    }
    return factor_for(block.largest);
  }

  HOTGEMM_DEVICE void write(int lap, float factor) const {
#pragma unroll
    for (int r = 0; r < kRuns; ++r) {
      const int k = column(lap, r);
      if constexpr (kTo == Activations::kFp8Block) factor = scale_block(runs_[r], k);
      if (k < padded_k()) write_run<kTo>(p_.to + index_ * p_.row_bytes, k, runs_[r], factor, p_.x.dtype);
    }
  }

  const PrepareParams& p_;
  const int index_;
  const Divisor::Result token_;  // its matrix in the batch, and its row there
  float norm_ = 1;
  float runs_[kRuns][8] = {};
};

template <Activations kTo, class T>
__global__ void __launch_bounds__(kPrepareMaxThreads, 2) prepare(const __grid_constant__ PrepareParams p) {
  ptx::let_next_grid_start();
  if (p.gain.data != nullptr) {
    for (int k = 8 * ptx::thread_index(); k < p.k; k += 8 * ptx::block_threads()) {
      ptx::prefetch_l2(address_of(p.gain, 0, 0, k));
    }
  }
  ptx::wait_for_previous_grid();
#pragma unroll 1
  for (int index = ptx::block_index(); index < p.all_tokens; index += ptx::grid_blocks()) {
    TokenPreparer<kTo, T>(p, index).run();
    ptx::sync_block();
  }
}

}  // namespace hotgemm
