// How x is normed and quantized, in runs of eight columns of one token.
#pragma once

#include <hotgemm/tile/slab.cuh>

#include "kernels/element.cuh"
#include "kernels/lanes.cuh"
#include "kernels/prologue/params.h"
#include "kernels/sizes.h"

namespace hotgemm {

// Magnitudes are compared by their bits, so that a NaN wins, reaches the scale and from there the token's results.
HOTGEMM_DEVICE float larger_magnitude(float a, float b) {
  return ptx::float_of(greater(ptx::bits_of(a) & 0x7FFFFFFF, ptx::bits_of(b) & 0x7FFFFFFF));
}

// The same over each aligned run of so many lanes.
HOTGEMM_DEVICE float largest_of_lanes(float largest, int lanes) {
  return reduce_lanes(largest, lanes, [](float a, float b) { return larger_magnitude(a, b); });
}

// What the norm multiplies a token by.
HOTGEMM_DEVICE float norm_factor(const RawX& raw, float squares) {
  return raw.normed() ? ptx::fast_rsqrt(fmaf(squares, raw.inverse_k, raw.epsilon)) : 1;
}

struct TokenStatistics {
  float squares, largest;

  // Combines the block's first `threads` threads, through kStatisticsBytes of shared memory. This is on the critical
  // path, so it combines the squares only if `normed`, and the largest only if kLargest.
  template <bool kLargest>
  HOTGEMM_DEVICE void combine_block(bool normed, int threads, SharedAddress parts) {
    constexpr int kMostWarps = kPrepareMaxThreads / kWarpThreads;
    const auto combine = [&](int lanes) {
      if (kLargest) largest = ptx::float_of(ptx::warp_max(ptx::bits_of(largest)));
      if (normed) squares = sum_of_lanes(squares, lanes);
    };
    combine(kWarpThreads);
    if (lane_index() == 0) ptx::store_shared(parts + ptx::thread_index() / 4, float2{squares, kLargest ? largest : 0});
    ptx::sync_threads(kConsumersBarrier, threads);
    const int warp = lane_index() % kMostWarps;
    const float2 part = warp * kWarpThreads < threads ? ptx::load_shared<float2>(parts + 8 * warp) : float2{};
    *this = {part.x, part.y};
    combine(kMostWarps);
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

// One token of x. T is the type of x and the gain if they are aligned and contiguous, and otherwise void.
template <class T>
class RawToken {
 public:
  // Touches no global memory.
  HOTGEMM_DEVICE RawToken(const RawX& raw, int batch, int token, const int* order)
      : raw_(raw), order_(order), row_(address_of(raw.x, batch, token, 0)) {}

  // Ahead of the wait for the previous kernel, this makes the compiler work out the row's address there too.
  HOTGEMM_DEVICE void prefetch() const { ptx::prefetch_l2(row_); }

  // Runs of eight columns from k on, `stride` apart, times their gains if `normed`, and with zeros past the end. All
  // their loads are in flight together.
  template <int kRuns>
  HOTGEMM_DEVICE void read(float (&values)[kRuns][8], bool normed, int k, int stride, TokenStatistics& seen) const {
    Run x[kRuns], gains[kRuns];
#pragma unroll
    for (int r = 0; r < kRuns; ++r) x[r] = load(raw_.x, row_, k + r * stride, true);
#pragma unroll
    for (int r = 0; r < kRuns; ++r) gains[r] = load(raw_.gain, raw_.gain.data, k + r * stride, normed);
#pragma unroll
    for (int i = 0; i < 8 * kRuns; ++i) values[i / 8][i % 8] = x[i / 8][i % 8];
    if (normed) {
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

 private:
  struct Run {
    uint32_t words[std::is_void_v<T> ? 8 : 4];

    HOTGEMM_DEVICE float operator[](int i) const {
      if constexpr (std::is_void_v<T>) {
        return ptx::float_of(words[i]);
      } else {
        return ptx::widen<T>(static_cast<uint16_t>(words[i / 2] >> i % 2 * 16));
      }
    }
  };

  HOTGEMM_DEVICE Run load(const Matrix& matrix, const void* row, int k, bool wanted) const {
    if constexpr (std::is_void_v<T>) {
      Run run{};
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        if (!wanted || k + i >= raw_.k) continue;
        const int column = order_ != nullptr ? ptx::load_global<int>(order_ + k + i) : k + i;
        const uint8_t* from = static_cast<const uint8_t*>(row) + column * matrix.column_stride * bytes_of(matrix.dtype);
        run.words[i] = ptx::bits_of(widen_bits(load_bits(from, matrix.dtype), matrix.dtype));
      }
      return run;
    } else {
      const uint8_t* from = static_cast<const uint8_t*>(row) + int64_t{2} * k;
      const uint4 v = wanted && k < raw_.k ? ptx::load_global<uint4>(from) : uint4{};
      return {{v.x, v.y, v.z, v.w}};
    }
  }

  const RawX& raw_;
  const int* const order_;
  const uint8_t* const row_;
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
