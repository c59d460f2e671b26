// The portable family: cp.async, ldmatrix and mma.sync, for every GPU from sm_80 on and for operands at any strides.
// In a square tile, warps divide rows and tokens. In a narrow one, they take turns along K.
#pragma once

#include "kernels/epilogue.cuh"
#include "kernels/warp_product.cuh"

namespace hotgemm {

// Sixteen bytes of a row, an element at a time. Kept out of line, since it is long and seldom runs.
template <class Element>
__device__ __noinline__ void gather(SharedAddress to, const uint8_t* from, int64_t stride, int count) {
  constexpr int kPerWord = 4 / sizeof(Element);
  uint32_t words[4] = {};
#pragma unroll
  for (int i = 0; i < 4 * kPerWord; ++i) {
    if (i < count) words[i / kPerWord] |= uint32_t{ptx::load_global<Element>(from + i * stride)} << i % kPerWord * 16;
  }
  ptx::store_shared(to, uint4{words[0], words[1], words[2], words[3]});
}

// kThreads threads copy one step of kRows rows, with zeros beyond the operand's edges.
template <Format kFormat, int kRows, int kSlabs, int kRowBytes, int kThreads>
HOTGEMM_DEVICE void copy_step(SharedAddress to, const Operand& operand, const Rows& rows, int batch, int first_row,
                              int step) {
  using Element = std::conditional_t<kFormat == Format::kTf32, uint32_t, uint16_t>;
  constexpr int kBytes = sizeof(Element);
  constexpr bool kMayGather = is_16_bit(kFormat) || kFormat == Format::kTf32;
  constexpr int kRowThreads = kRowBytes / 16;
  const int thread = ptx::thread_index() % kThreads;
  const int byte = thread % kRowThreads * 16;
#pragma unroll
  for (int slab = 0; slab < kSlabs; ++slab) {
    const int64_t offset = (int64_t{step} * kSlabs + slab) * kRowBytes + byte;
    const auto inside = static_cast<int>(lesser<int64_t>(greater<int64_t>(operand.row_bytes - offset, 0), 16));
#pragma unroll
    for (int lap = 0; lap < kRows * kRowThreads / kThreads; ++lap) {
      const int row = lap * (kThreads / kRowThreads) + thread / kRowThreads;
      const SharedAddress place = Slab<kRowBytes>{to + slab * kRows * kRowBytes}.at(row, byte);
      const uint8_t* from = operand.row(batch, rows.in_weight(first_row + row));
      const int bytes = first_row + row < rows.count ? inside : 0;
      if (!kMayGather || operand.regular) {
        ptx::copy_async(place, from + (inside > 0 ? offset : 0), bytes);
      } else {
        gather<Element>(place, from + offset / kBytes * operand.column_stride, operand.column_stride, bytes / kBytes);
      }
    }
  }
}

template <Format kFormat, int kRows, int kTokens>
__global__ void __launch_bounds__(portable_shape(kFormat, kRows, kTokens).threads(), 1)
    portable(const __grid_constant__ PortableParams p) {
  static constexpr PortableShape kShape = portable_shape(kFormat, kRows, kTokens);
  static constexpr Geometry kStep = geometry(kFormat);
  constexpr int kWarpRows = kRows / kShape.row_warps;
  constexpr int kWarpTokens = kTokens / kShape.token_warps;
  constexpr int kWayThreads = kShape.threads() / kShape.ways;
  constexpr int kXOffset = kRows * kStep.weight_bytes();
  constexpr int kRowGroups = ceil_div(kRows, kGroupRows);
  constexpr int kOctetBytes = kRowGroups * kShape.ways * kPatchBytes;  // patches lie as [octet][row group][way]
  static_assert(kShape.stages >= 2 && kTokens / 8 * kOctetBytes <= kShape.shared_bytes());

  const int warp = warp_index();
  const int row = warp % kShape.row_warps * kWarpRows;
  const int token = warp / kShape.row_warps % kShape.token_warps * kWarpTokens;
  const int way = warp * kWarpThreads / kWayThreads;
  const int stages = ceil_div(p.steps, kShape.ways);
  const auto slot = [&](int stage) {
    return ptx::shared_base() + (stage % kShape.stages * kShape.ways + way) * kShape.step_bytes;
  };
  ptx::let_next_grid_start();
  ptx::wait_for_previous_grid();

#pragma unroll 1
  for (int unit = ptx::block_index(); unit < p.order.units; unit += ptx::grid_blocks()) {
    const Tile tile = p.order.at(unit, 0);
    WarpProduct<kFormat, kWarpRows, kWarpTokens> product(p, {tile.batch, tile.row + row, tile.token + token});

#pragma unroll 1
    for (int stage = 1 - kShape.stages; stage < stages; ++stage) {
      ptx::copy_wait<kShape.stages - 2>();
      ptx::sync_block();
      const int ahead = stage + kShape.stages - 1;
      if (const int step = ahead * kShape.ways + way; step < p.steps) {
        copy_step<kFormat, kRows, kStep.weight_slabs, kStep.weight_row_bytes, kWayThreads>(
            slot(ahead), p.weight, p.epilogue.rows, tile.batch, tile.row, step);
        copy_step<kFormat, kTokens, kStep.x_slabs, kSlabRowBytes, kWayThreads>(
            slot(ahead) + kXOffset, p.x, {p.epilogue.tokens, false}, tile.batch, tile.token, step);
      }
      ptx::copy_commit();
      if (const int step = stage * kShape.ways + way; stage >= 0 && step < p.steps) {
        product.multiply({slot(stage) + row * kStep.weight_row_bytes, slot(stage) + kXOffset + token * kSlabRowBytes,
                          kRows * kStep.weight_row_bytes, kTokens * kSlabRowBytes, step});
      }
    }
    ptx::copy_wait<0>();
    ptx::sync_block();

    const SharedAddress patches =
        ptx::shared_base() + token / 8 * kOctetBytes + (row / kGroupRows * kShape.ways + way) * kPatchBytes;
#pragma unroll
    for (int t = 0; t < kWarpRows / 16; ++t) {
#pragma unroll
      for (int octet = 0; octet < kWarpTokens / 8; ++octet) {
        ptx::store_shared(patches + octet * kOctetBytes + fragment_offset(row % kGroupRows + 16 * t),
                          product.sums(t, octet));
      }
    }
    ptx::sync_block();

    // Warpgroups divide the row groups first, and then the octets.
    constexpr int kParts = kShape.threads() / kWarpgroupThreads / kRowGroups;
    const int group = warp / 4 % kRowGroups;
    const int part = warp / 4 / kRowGroups;
    const Finisher<kFormat, 2> finisher(p.epilogue, tile.batch, tile.row + group * kGroupRows,
                                        lesser(kRows, kGroupRows));
    finisher.finish({ptx::shared_base() + part * kOctetBytes + group * kShape.ways * kPatchBytes, kTokens / 8 / kParts,
                     kParts * kOctetBytes, kShape.ways, tile.token + 8 * part, 8 * kParts});
  }
}

}  // namespace hotgemm
