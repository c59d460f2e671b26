// Rewrites an operand at any strides as aligned K-major rows, a tile of 64 by 64 at a time. For full fp32 accuracy it
// also splits each value into three bf16 terms, which lie as three slabs for each 64 of K.
#pragma once

#include "kernels/element.cuh"
#include "kernels/prologue/params.h"

namespace hotgemm {

// value = terms[0] + terms[1] / 2^8 + terms[2] / 2^16. The scaling keeps the small terms from underflowing.
//
// The last term meets only the other operand's first. So an infinity or NaN goes there, and a first term is zero only
// for zero: then the product is non-finite exactly where IEEE arithmetic makes it so.
HOTGEMM_DEVICE void split_in_three(uint32_t bits, uint32_t (&terms)[3]) {
  const uint32_t sign = bits >> 16 & 0x8000;
  const uint32_t magnitude = bits & 0x7FFFFFFF;
  const auto round = [](float value) { return ptx::round_pair<bf16>(value, 0); };
  float rest = ptx::float_of(bits);
  if (magnitude >= 0x7F800000) {
    terms[0] = sign | 0x3F80;
    terms[1] = 0;
    terms[2] = round(rest);
    return;
  }
  terms[0] = sign | lesser(greater(round(rest) & 0x7FFF, magnitude != 0 ? 1U : 0U), 0x7F7FU);
#pragma unroll
  for (int i = 1; i < 3; ++i) {
    rest = (rest - ptx::float_of(terms[i - 1] << 16)) * 256;
    terms[i] = round(rest);
  }
}

// F is F16 for any 16-bit type, Tf32 for a plain copy of fp32, or F32 for the split.
template <class F>
__global__ void __launch_bounds__(kRelayoutThreads) relayout(const __grid_constant__ RelayoutParams p) {
  using Element = std::conditional_t<F::format().is_16_bit(), uint16_t, uint32_t>;
  constexpr int kBytes = sizeof(Element);
  constexpr int kRun = F::format().x == XType::kTf32 ? 4 : 8;  // elements that a thread writes together
  constexpr int kLines = kRelayoutThreads / kRelayoutTile;
  const auto cell = [](int row, int k) { return ptx::shared_base() + (row * (kRelayoutTile + 1) + k) * 4; };

  // Neighbouring threads read along the smaller stride.
  const int thread = ptx::thread_index();
  const bool along_k = p.from.column_stride <= p.from.row_stride;
  const int2 first = along_k ? int2{thread / kRelayoutTile, thread % kRelayoutTile}
                             : int2{thread % kRelayoutTile, thread / kRelayoutTile};
  const int2 next = along_k ? int2{kLines, 0} : int2{0, kLines};
  const int64_t jump = (next.x * p.from.row_stride + next.y * p.from.column_stride) * kBytes;
  ptx::let_next_grid_start();
  ptx::wait_for_previous_grid();

#pragma unroll 1
  for (int unit = ptx::block_index(); unit < p.tiles; unit += ptx::grid_blocks()) {
    const auto [strip, k_tile] = p.k_tiles.divide(unit);
    const auto [batch, row_tile] = p.row_tiles.divide(strip);
    const int2 corner{row_tile * kRelayoutTile, k_tile * kRelayoutTile};
    const int2 left{p.rows - corner.x, p.k - corner.y};

    const uint8_t* from = address_of(p.from, batch, corner.x + first.x, corner.y + first.y);
    uint32_t values[kRelayoutTile / kLines];
#pragma unroll
    for (int i = 0; i < kRelayoutTile / kLines; ++i) {
      const bool inside = first.x + i * next.x < left.x && first.y + i * next.y < left.y;
      values[i] = inside ? ptx::load_global<Element>(from + i * jump) : 0;
    }
    ptx::sync_block();
#pragma unroll
    for (int i = 0; i < kRelayoutTile / kLines; ++i) {
      ptx::store_shared(cell(first.x + i * next.x, first.y + i * next.y), values[i]);
    }
    ptx::sync_block();

#pragma unroll
    for (int lap = 0; lap < kRelayoutTile * kRelayoutTile / kRun / kRelayoutThreads; ++lap) {
      const int row = (lap * kRelayoutThreads + thread) * kRun / kRelayoutTile;
      const int k = thread * kRun % kRelayoutTile;
      if (row >= left.x) continue;
      uint32_t v[kRun][3];
#pragma unroll
      for (int i = 0; i < kRun; ++i) {
        v[i][0] = ptx::load_shared<uint32_t>(cell(row, k + i));
        if constexpr (F::format().x == XType::kF32) split_in_three(v[i][0], v[i]);
      }
      constexpr int kTerms = F::format().step().x_slabs;
      uint8_t* to = p.to + (int64_t{batch} * p.rows + corner.x + row) * p.row_bytes +
                    (int64_t{corner.y} * kTerms + k) * (16 / kRun);
#pragma unroll
      for (int t = 0; t < kTerms; ++t) {
        const auto word = [&](int i) {
          return kRun == 4 ? v[i][t] : v[2 * i % kRun][t] | v[(2 * i + 1) % kRun][t] << 16;
        };
        ptx::store_global(to + t * 128, uint4{word(0), word(1), word(2), word(3)});
      }
    }
  }
}

}  // namespace hotgemm
