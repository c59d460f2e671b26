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

template <Activations kTo, class T>
__global__ void __launch_bounds__(kPrepareMaxThreads, 2) prepare(const __grid_constant__ PrepareParams p) {
  constexpr int kRuns = std::is_void_v<T> ? 1 : 2;  // that a thread holds; the rest of a long row is read twice
  constexpr float kLargestCode = kTo == Activations::kInt8 ? 127 : 448;
  const bool normed = p.gain.data != nullptr;
  const int stride = 8 * ptx::block_threads();
  const int first = 8 * ptx::thread_index();
  const int padded_k = round_up(p.k, kScaleBlock);
  const int laps = ceil_div(padded_k, kRuns * stride);

  ptx::let_next_grid_start();
  if (normed) {
    for (int k = first; k < p.k; k += stride) ptx::prefetch_l2(address_of(p.gain, 0, 0, k));
  }
  ptx::wait_for_previous_grid();

#pragma unroll 1
  for (int index = ptx::block_index(); index < p.all_tokens; index += ptx::grid_blocks()) {
    const Divisor::Result token = p.tokens.divide(index);
    TokenStatistics statistics{};
    float runs[kRuns][8] = {};
    const auto column = [&](int lap, int r) { return (lap * kRuns + r) * stride + first; };
    const auto read = [&](int lap, TokenStatistics& seen) {
      float gains[kRuns][8];
#pragma unroll
      for (int r = 0; r < kRuns; ++r) read_run<T>(runs[r], p, p.x, token.quotient, token.remainder, column(lap, r));
      if (normed) {
#pragma unroll
        for (int r = 0; r < kRuns; ++r) read_run<T>(gains[r], p, p.gain, 0, 0, column(lap, r));
#pragma unroll
        for (int i = 0; i < 8 * kRuns; ++i) {
          float& value = runs[i / 8][i % 8];
          seen.squares = fmaf(value, value, seen.squares);
          value *= gains[i / 8][i % 8];
        }
      }
#pragma unroll
      for (int i = 0; i < 8 * kRuns; ++i) seen.largest = larger_magnitude(seen.largest, runs[i / 8][i % 8]);
    };

#pragma unroll 1
    for (int lap = 0; lap < laps; ++lap) read(lap, statistics);
    if (normed || kTo == Activations::kInt8 || kTo == Activations::kFp8) statistics.combine_block();
    const float norm = normed ? ptx::fast_rsqrt(statistics.squares / static_cast<float>(p.k) + p.epsilon) : 1;
    const auto scale_for = [&](float largest) { return largest * norm * (1 / kLargestCode); };
    const auto factor_for = [](float largest) { return kLargestCode / fmaxf(largest, 1e-35F); };
    const float factor = kTo == Activations::kUnchanged ? norm : factor_for(statistics.largest);
    if ((kTo == Activations::kInt8 || kTo == Activations::kFp8) && first == 0) {
      ptx::store_global(p.scales + index, scale_for(statistics.largest));
    }

    uint8_t* const row = p.to + index * p.row_bytes;
#pragma unroll 1
    for (int lap = laps - 1; lap >= 0; --lap) {
      if (TokenStatistics again{}; lap != laps - 1) read(lap, again);
#pragma unroll
      for (int r = 0; r < kRuns; ++r) {
        const int k = column(lap, r);
        TokenStatistics block{};
        if constexpr (kTo == Activations::kFp8Block) {
#pragma unroll
          for (const float value : runs[r]) block.largest = larger_magnitude(block.largest, value);
          block.combine(kScaleBlock / 8);
          if (k < padded_k && k % kScaleBlock == 0) {
            ptx::store_global(p.scales + int64_t{k / kScaleBlock} * p.scale_pitch + index, scale_for(block.largest));
          }
        }
        if (k >= padded_k) continue;
        write_run<kTo>(row, k, runs[r], kTo == Activations::kFp8Block ? factor_for(block.largest) : factor, p.x.dtype);
      }
    }
    ptx::sync_block();
  }
}

}  // namespace hotgemm
