// How x is normed and quantized, in runs of eight columns of one token.
#pragma once

#include <hotgemm/tile/slab.cuh>

#include "kernels/element.cuh"
#include "kernels/prologue/params.h"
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

  // Combines the block's first `threads` threads, through kStatisticsBytes of shared memory.
  HOTGEMM_DEVICE void combine_block(int threads, SharedAddress parts) {
    combine(kWarpThreads);
    if (lane_index() == 0) ptx::store_shared(parts + ptx::thread_index() / 4, float2{squares, largest});
    ptx::sync_threads(kConsumersBarrier, threads);
    const int warp = lane_index() % (kPrepareMaxThreads / kWarpThreads);
    const float2 part = warp * kWarpThreads < threads ? ptx::load_shared<float2>(parts + 8 * warp) : float2{};
    *this = {part.x, part.y};
    combine(kPrepareMaxThreads / kWarpThreads);
  }

  [[nodiscard]] HOTGEMM_DEVICE float norm(const RawX& raw) const {
    return raw.normed() ? ptx::fast_rsqrt(squares / static_cast<float>(raw.k) + raw.epsilon) : 1;
  }
};

// Values are multiplied by the factor to become codes, and codes by the scale to become normed values.
template <XQuantization kTo>
struct Scaling {
  static constexpr float kLargestCode = kTo == XQuantization::kInt8 ? 127 : 448;

  float largest;

  [[nodiscard]] HOTGEMM_DEVICE float factor() const { return kLargestCode / fmaxf(largest, 1e-35F); }
  [[nodiscard]] HOTGEMM_DEVICE float scale(float norm) const { return largest * norm * (1 / kLargestCode); }
};

// Eight columns of a row, with zeros past its end. T is the type of aligned, contiguous rows, or void for any rows.
template <class T>
HOTGEMM_DEVICE void read_run(float (&run)[8], const RawX& raw, const Matrix& matrix, int batch, int row, int k) {
  if constexpr (std::is_void_v<T>) {
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      run[i] = 0;
      if (k + i >= raw.k) continue;
      run[i] =
          load_element(matrix, batch, row, raw.order != nullptr ? ptx::load_global<int>(raw.order + k + i) : k + i);
    }
  } else {
    const uint4 v = k < raw.k ? ptx::load_global<uint4>(address_of(matrix, batch, row, 0) + int64_t{2} * k) : uint4{};
    const uint32_t words[4] = {v.x, v.y, v.z, v.w};
#pragma unroll
    for (int i = 0; i < 8; ++i) run[i] = ptx::widen<T>(static_cast<uint16_t>(words[i / 2] >> i % 2 * 16));
  }
}

// Runs of one token, `stride` columns apart, times their gains if `normed`. All their loads are in flight together.
template <class T, int kRuns>
struct Runs {
  float values[kRuns][8];

  HOTGEMM_DEVICE void read(const RawX& raw, bool normed, int batch, int token, int k, int stride,
                           TokenStatistics& seen) {
#pragma unroll
    for (int r = 0; r < kRuns; ++r) read_run<T>(values[r], raw, raw.x, batch, token, k + r * stride);
    if (normed) {
      float gains[kRuns][8];
#pragma unroll
      for (int r = 0; r < kRuns; ++r) read_run<T>(gains[r], raw, raw.gain, 0, 0, k + r * stride);
#pragma unroll
      for (int i = 0; i < 8 * kRuns; ++i) {
        float& value = values[i / 8][i % 8];
        seen.squares = fmaf(value, value, seen.squares);
        value *= gains[i / 8][i % 8];
      }
    }
#pragma unroll
    for (int i = 0; i < 8 * kRuns; ++i) seen.largest = larger_magnitude(seen.largest, values[i / 8][i % 8]);
  }
};

// Prefetches the norm's gain to L2, which is safe before the wait for the previous kernel.
HOTGEMM_DEVICE void prefetch_gain(const RawX& raw, int threads) {
  if (!raw.normed()) return;
  for (int k = 32 * ptx::thread_index(); k < raw.k; k += 32 * threads) ptx::prefetch_l2(address_of(raw.gain, 0, 0, k));
}

// Rounds run * factor, and calls store(offset, word) with each word of the result and its place in the token's row.
template <XQuantization kTo, class Store>
HOTGEMM_DEVICE void encode_run(const float (&run)[8], int k, float factor, int dtype, Store store) {
  const auto v = [&](int i) { return run[i] * factor; };
  if constexpr (kTo == XQuantization::kInt8) {
    const auto pair = [&](int i) {
      return ptx::permute_bytes(ptx::round_to_int(v(i)), ptx::round_to_int(v(i + 1)), 0x40);
    };
    const auto word = [&](int i) { return ptx::permute_bytes(pair(i), pair(i + 2), 0x5410); };
    store(int64_t{k}, uint2{word(0), word(4)});
  } else if constexpr (kTo != XQuantization::kNone) {
    const auto pair = [&](int i) { return ptx::round_pair_to_e4m3(v(i), v(i + 1)); };
    store(int64_t{k}, uint2{pair(0) | pair(2) << 16, pair(4) | pair(6) << 16});
  } else if (dtype == HOTGEMM_F32) {
    store(int64_t{4} * k, float4{v(0), v(1), v(2), v(3)});
    store(int64_t{4} * k + 16, float4{v(4), v(5), v(6), v(7)});
  } else {
    const auto pair = [&](int i) { return round_pair(v(i), v(i + 1), dtype); };
    store(int64_t{2} * k, uint4{pair(0), pair(2), pair(4), pair(6)});
  }
}

}  // namespace hotgemm
