// The direct family, for a few tokens: weights go from DRAM straight into mma fragments, with no ring to set up.
//
// A block has 16 or 32 rows, and the warps of a cluster take turns at chunks of 64 along K. The order of K inside an
// mma is free as long as both operands agree, so a lane reads 16 contiguous bytes of each.
//
//                K:  block 0 of the cluster |  block 1
//                   +-----+-----+-----+-----+-----+-----+-----+-----+-----+--
//         kRows     |  0  |  1  |  2  |  3  |  0  |  1  |  2  |  3  |  0  |  ...   which warp takes each chunk
//                   +-----+-----+-----+-----+-----+-----+-----+-----+-----+--
#pragma once

#include <hotgemm/tile/accumulator.cuh>

#include "kernels/epilogue/generic.cuh"
#include "kernels/pipeline/split_k.cuh"
#include "kernels/scheduler/dense.cuh"
#include "kernels/sm80/direct.h"
#include "kernels/warm_params.cuh"

namespace hotgemm {

// A lane's pointers into kRows rows of an operand, and the last kDepth chunks that it has read.
template <int kRows, int kDepth>
struct Reader {
  const uint8_t* rows[kRows / 8];
  uint4 chunks[kDepth][kRows / 8][2];

  // Reads 16 bytes at `offset` and 16 more half a chunk on, or zeros past the rows' end.
  template <class Load>
  HOTGEMM_DEVICE void read(int slot, uint32_t offset, uint32_t row_bytes, Load load) {
#pragma unroll
    for (int r = 0; r < kRows / 8; ++r) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        chunks[slot][r][half] = offset + 64 * half < row_bytes ? load(rows[r] + offset + 64 * half) : uint4{};
      }
    }
  }
};

// Whether a kernel gets by with 64 registers, so that an SM holds two full blocks.
HOTGEMM_CONSTEXPR bool direct_is_light(int rows, int depth) { return rows * depth == 16; }

// Each warp keeps kDepth chunks in flight.
template <class F, int kRows, int kTokens, int kDepth>
__global__ void __launch_bounds__(kDirectMaxWarps* kWarpThreads, direct_is_light(kRows, kDepth) ? 2 : 1)
    direct(const __grid_constant__ DirectParams p) {
  constexpr int kTiles = kRows / 16;
  constexpr int kFragments = kTokens / 8;

  const int warp = warp_index();
  const int warps = ptx::block_threads() / kWarpThreads;
  const DenseScheduler<kSplitK> scheduler(p.scheduler);
  const Tile tile = scheduler.first<kRows>();
  const int batch = tile.batch, slice = scheduler.slice();
  const auto row_bytes = static_cast<uint32_t>(p.weight.row_bytes);
  const uint32_t stride = p.scheduler.split.value() * warps * 128;
  uint32_t offset = (slice * warps + warp) * 128 + lane_index() % 4 * 16;

  // Rows and tokens past the end repeat the last, and their results are dropped.
  Reader<kRows, kDepth> weight;
  Reader<kTokens, kDepth> x;
#pragma unroll
  for (int r = 0; r < kRows / 8; ++r) {
    weight.rows[r] = kept(p.weight.row(batch, p.epilogue.rows.in_weight(tile.row + 8 * r + lane_index() / 4)));
  }
  const auto read_weight = [&](int slot, uint32_t at) {
    weight.read(slot, at, row_bytes, [](const void* from) { return ptx::load_streaming(from); });
  };
  const auto read_x = [&](int slot, uint32_t at) {
    x.read(slot, at, row_bytes, [](const void* from) { return ptx::load_global<uint4>(from); });
  };

  if (!p.constant_weight) ptx::wait_for_previous_grid();
#pragma unroll
  for (int slot = 0; slot < kDepth; ++slot) read_weight(slot, offset + slot * stride);
#pragma unroll
  for (int i = 0; i < kFragments; ++i) x.rows[i] = p.x.row(batch, lesser(8 * i + lane_index() / 4, tile.token_end - 1));

  // Shared memory holds every warp's sums as they lie in its registers, and then the reduction.
  constexpr int kSumsBytes = kWarpThreads * sizeof(float4);
  constexpr int kWarpBytes = kTiles * kFragments * kSumsBytes;
  const SharedAddress warp_sums = ptx::shared_base() + kHeaderBytes + lane_index() * sizeof(float4);
  const SplitKReduction reduction{
      ptx::shared_base() + kHeaderBytes + warps * kWarpBytes, kFragments, 1, 1, p.scheduler.split, slice, 0};
  const bool split = reduction.is_split();
  if (split) {
    if (ptx::thread_index() == 0) reduction.open(kTiles);
    ptx::cluster_arrive();
  }

  warm_params(p, p.weight.data);
  ptx::wait_for_previous_grid();
  ptx::let_next_grid_start();
#pragma unroll
  for (int slot = 0; slot < kDepth; ++slot) read_x(slot, offset + slot * stride);
  if (warp == 0 && p.epilogue.bias.data != nullptr) {
    ptx::prefetch_l2(address_of(p.epilogue.bias, 0, 0, p.epilogue.rows.in_weight(tile.row + lane_index())));
  }

  Accumulator<float, kTokens> sums[kTiles] = {};
#pragma unroll 1
  while ((offset & ~127U) < row_bytes) {
#pragma unroll
    for (int slot = 0; slot < kDepth; ++slot, offset += stride) {
#pragma unroll
      for (int i = 0; i < 2 * kTiles * kFragments; ++i) {
        const int half = i / (kTiles * kFragments), t = i / kFragments % kTiles, fragment = i % kFragments;
        const uint4 upper = weight.chunks[slot][2 * t][half], lower = weight.chunks[slot][2 * t + 1][half];
        const uint4 b = x.chunks[slot][fragment][half];
        using T = MmaType<F>;
        ptx::mma<T>(sums[t].fragments[fragment], {upper.x, lower.x, upper.y, lower.y}, {b.x, b.y});
        ptx::mma<T>(sums[t].fragments[fragment], {upper.z, lower.z, upper.w, lower.w}, {b.z, b.w});
      }
      read_weight(slot, offset + kDepth * stride);
      read_x(slot, offset + kDepth * stride);
    }
  }

#pragma unroll
  for (int i = 0; i < kTiles * kFragments; ++i) {
    ptx::store_shared(warp_sums + warp * kWarpBytes + i * kSumsBytes, sums[i / kFragments].floats(i % kFragments));
  }
  ptx::sync_block();
  if (split) ptx::cluster_wait();
  if (warp >= 4) return;

  const GenericEpilogue<F, 1> epilogue(p.epilogue, tile, kRows);
  if (warp < kTiles) {
    reduction.send<kFragments>(reduction.slot(16 * warp, 0), [&](int fragment) {
      float4 total{};
#pragma unroll 4
      for (int w = 0; w < warps; ++w) {
        const auto v =
            ptx::load_shared<float4>(warp_sums + w * kWarpBytes + (warp * kFragments + fragment) * kSumsBytes);
        total = {total.x + v.x, total.y + v.y, total.z + v.z, total.w + v.w};
      }
      return total;
    });
  }
  ptx::sync_threads(kConsumersBarrier, kWarpgroupThreads);
  reduction.wait();
  epilogue.finish(reduction.share_of(0, 0, 1, tile.token));
}

}  // namespace hotgemm
