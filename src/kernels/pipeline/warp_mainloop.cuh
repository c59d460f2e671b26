// A warp multiplies kRows by kTokens out of slabs with mma.sync, in any format, on any GPU from sm_80 on.
#pragma once

#include <hotgemm/tile/accumulator.cuh>
#include <hotgemm/tile/slab.cuh>

#include "formats/dense.h"
#include "formats/dequantize.cuh"
#include "kernels/sm80/portable.h"

namespace hotgemm {

template <class F>
constexpr bool kHasPlainSteps = !F::format().is_dequantized() && !F::format().is_promoted();

// One step's operands, from the warp's first row and token on.
struct StepSlabs {
  SharedAddress weight, x, entries, token_scales;
  int weight_slab_bytes, x_slab_bytes, entry_bytes;  // from one to the next
};

template <class F, int kRows, int kTokens, int kRowBytes>
class WarpMainloop {
 public:
  explicit HOTGEMM_DEVICE WarpMainloop(int entries_per_step) : entries_per_step_(entries_per_step) {}

  HOTGEMM_DEVICE void start(const StepSlabs& first) {
    if constexpr (kHasPlainSteps<F>) ahead_ = load(first, 0);
  }

  // After its last read of `step`, it calls await_next() and then refill(), which may overwrite that step. A plain step
  // keeps its last multiplications for after those, so that the tensor cores have work across the barrier.
  template <class AwaitNext, class Refill>
  HOTGEMM_DEVICE void multiply(const StepSlabs& step, const StepSlabs& next, AwaitNext await_next, Refill refill) {
    if constexpr (kHasPlainSteps<F>) {
      constexpr int kMmas = kRowBytes / kMmaBytes;
#pragma unroll
      for (int i = 1; i <= kMmas; ++i) {
        const Fragments now = ahead_;
        if (i == kMmas) await_next();
        ahead_ = load(i < kMmas ? step : next, i % kMmas);
        if (i == kMmas) refill();
#pragma unroll
        for (int tile = 0; tile < kTiles; ++tile) multiply_tile(sums_[tile], now.a[tile], now.b);
      }
    } else {
      if constexpr (F::format().is_dequantized()) {
        multiply_dequantized(step);
      } else {
        multiply_promoted(step);
      }
      await_next();
      refill();
    }
  }

  [[nodiscard]] HOTGEMM_DEVICE float4 sums(int tile, int fragment) const {
    return sums_[tile].floats(fragment, F::format().weight.unit);
  }

 private:
  using Operand = MmaType<F>;
  static constexpr int kTiles = kRows / 16;
  using Sums = Accumulator<SumOf<Operand>, kTokens>;
  using AllSums = Sums[kTiles];

  // The operands of one mma's worth of K.
  struct Fragments {
    uint4 a[kTiles], b[kTokens / 16];
  };

  // Older GPUs have no fp8 mma. Moved into an fp16's place, an e4m3's bits are worth 1/256 of it, subnormals included.
  static constexpr float kFp8Factor = std::is_same_v<Operand, e4m3> ? 256 * 256 : 1;
  static HOTGEMM_DEVICE uint32_t widen_odd_bytes(uint32_t word) {
    return (word & 0x80008000) | (word >> 1 & 0x3F803F80);
  }

  static HOTGEMM_DEVICE void mma(SumOf<Operand> (&sums)[4], uint4 a, uint2 b) {
    const auto mma_of = [&](auto type, auto f) {
      ptx::mma<decltype(type)>(sums, {f(a.x), f(a.y), f(a.z), f(a.w)}, {f(b.x), f(b.y)});
    };
    if constexpr (std::is_same_v<Operand, e4m3>) {
      mma_of(f16{}, [](uint32_t word) { return widen_odd_bytes(word << 8); });
      mma_of(f16{}, [](uint32_t word) { return widen_odd_bytes(word); });
    } else if constexpr (std::is_same_v<Operand, tf32>) {
      mma_of(tf32{}, [](uint32_t word) { return ptx::round_to_tf32(word); });
    } else {
      mma_of(Operand{}, [](uint32_t word) { return word; });
    }
  }

  static HOTGEMM_DEVICE void multiply_tile(Sums& sums, uint4 a, const uint4 (&b)[kTokens / 16]) {
#pragma unroll
    for (int j = 0; j < kTokens / 16; ++j) {
      mma(sums.fragments[2 * j], a, {b[j].x, b[j].y});
      mma(sums.fragments[2 * j + 1], a, {b[j].z, b[j].w});
    }
  }

  static HOTGEMM_DEVICE Fragments load(const StepSlabs& step, int i) {
    Fragments loaded;
#pragma unroll
    for (int j = 0; j < kTokens / 16; ++j) loaded.b[j] = Slab<kRowBytes>{step.x}.two_columns(16 * j, i * kMmaBytes);
#pragma unroll
    for (int t = 0; t < kTiles; ++t) loaded.a[t] = Slab<kRowBytes>{step.weight}.fragment(16 * t, i * kMmaBytes);
    return loaded;
  }

  // fragment_of(tile, i) is the weight's operand in the slab's i-th mma.
  template <class FragmentOf>
  static HOTGEMM_DEVICE void multiply_fragments(AllSums& sums, FragmentOf fragment_of, SharedAddress x) {
#pragma unroll
    for (int i = 0; i < kMmasPerSlab; ++i) {
      uint4 b[kTokens / 16];
#pragma unroll
      for (int j = 0; j < kTokens / 16; ++j) b[j] = Slab<>{x}.two_columns(16 * j, i * kMmaBytes);
#pragma unroll
      for (int tile = 0; tile < kTiles; ++tile) multiply_tile(sums[tile], fragment_of(tile, i), b);
    }
  }

  static HOTGEMM_DEVICE void multiply_slabs(AllSums& sums, SharedAddress weight, SharedAddress x) {
    multiply_fragments(sums, [&](int tile, int i) { return Slab<>{weight}.fragment(16 * tile, i * kMmaBytes); }, x);
  }

  // The dequantizer for this lane's row of the eight from `row` on, made from the entry of this quarter of the step.
  [[nodiscard]] HOTGEMM_DEVICE auto dequantizer(int row, const StepSlabs& step, int quarter) const {
    if constexpr (F::format().has_groups()) {
      const int entry = quarter * (F::format().takes_group_size() ? entries_per_step_ : most_entries(F::format())) >> 2;
      return typename F::Dequantizer(
          ptx::load_shared<uint32_t>(step.entries + entry * step.entry_bytes + 4 * (row + lane_index() / 4)));
    } else {
      return typename F::Dequantizer{};
    }
  }

  // A format with a fixed group size picks its scale by the mma's index, which must then be a constant: hence the
  // unrolling. A small tile needs it too, to hide its latencies.
  HOTGEMM_DEVICE void multiply_dequantized(const StepSlabs& step) {
    constexpr int kCodeBytes = F::format().step().weight_row_bytes;
#pragma unroll(F::format().scales.group != 0 || kTiles * kTokens <= 64 ? 2 : 1)
    for (int half = 0; half < 2; ++half) {
      uint4 a[kTiles][kMmasPerSlab];
#pragma unroll
      for (int tile = 0; tile < kTiles; ++tile) {
        uint4 words = {};
#pragma unroll
        for (int i = 0; i < kMmasPerSlab; i += 2) {
          const int mma = (F::format().scales.group != 0 ? half * kMmasPerSlab : 0) + i;
          if (i % kMmasPerLoad<F> == 0) {
            words = Slab<kCodeBytes>{step.weight}.fragment(16 * tile, half * kCodeBytes / 2 + i / kMmasPerLoad<F> * 32);
          }
          const typename F::Dequantizer rows[2] = {dequantizer(16 * tile, step, 2 * half + i / 2),
                                                   dequantizer(16 * tile + 8, step, 2 * half + i / 2)};
          a[tile][i] = dequantize_fragment<F>(rows, words, mma);
          a[tile][i + 1] = dequantize_fragment<F>(rows, words, mma + 1);
        }
      }
      multiply_fragments(sums_, [&](int tile, int i) { return a[tile][i]; }, step.x + half * step.x_slab_bytes);
      // A large tile has no registers for both halves at once, and the compiler moves no load across this.
      if (F::format().scales.group != 0 && kTiles * kTokens > 64) ptx::sync_warp();
    }
  }

  static HOTGEMM_DEVICE float block_scales(const StepSlabs& step, int tile, int fragment, int e) {
    return ptx::load_shared<float>(step.entries + 4 * (16 * tile + e / 2 * 8 + lane_index() / 4)) *
           ptx::load_shared<float>(step.token_scales + 4 * (8 * fragment + lane_index() % 4 * 2 + e % 2));
  }

  // One round for each order of product, the least significant first. Only fp32 has more than one.
  HOTGEMM_DEVICE void multiply_promoted(const StepSlabs& step) {
#pragma unroll
    for (int order = F::format().step().x_slabs - 1; order >= 0; --order) {
      AllSums partial = {};
#pragma unroll
      for (int i = 0; i <= order; ++i) {
        multiply_slabs(partial, step.weight + i * step.weight_slab_bytes, step.x + (order - i) * step.x_slab_bytes);
      }
#pragma unroll
      for (int tile = 0; tile < kTiles; ++tile) {
        sums_[tile].for_each([&](float& sum, int fragment, int e) {
          float factor = kFp8Factor * worth_of_order(order);
          if constexpr (F::format().has_blocks()) factor *= block_scales(step, tile, fragment, e);
          sum = fmaf(partial[tile].fragments[fragment][e], factor, sum);
        });
      }
    }
  }

  const int entries_per_step_;
  AllSums sums_ = {};
  Fragments ahead_ = {};
};

}  // namespace hotgemm
