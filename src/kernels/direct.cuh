// The direct family, for a few tokens: weights go from DRAM straight into mma fragments, with no ring to set up.
//
// A block has 16 or 32 rows, and the warps of a cluster take turns at chunks of 64 along K. The order of K inside an
// mma is free as long as both operands agree, so a lane reads 16 contiguous bytes of each.
#pragma once

#include <hotgemm/tile/sums.cuh>

#include "kernels/epilogue.cuh"
#include "kernels/formats.cuh"
#include "kernels/inbox.cuh"

namespace hotgemm {

// A lane's part of kRows rows of an operand, over one chunk.
template <int kRows>
struct Chunk {
  uint4 parts[kRows / 8][2];

  template <class Load>
  HOTGEMM_DEVICE void read(const uint8_t* const (&rows)[kRows / 8], int chunk, int64_t row_bytes, Load load) {
#pragma unroll
    for (int r = 0; r < kRows / 8; ++r) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const uint32_t byte = static_cast<uint32_t>(chunk) * 128 + half * 64 + lane_index() % 4 * 16;
        parts[r][half] = byte < static_cast<uint32_t>(row_bytes) ? load(rows[r] + byte, r) : uint4{};
      }
    }
  }
};

// Each warp keeps kDepth chunks in flight.
template <Format kFormat, int kRows, int kTokens, int kDepth>
__global__ void __launch_bounds__(kDirectMaxWarps* kWarpThreads, kRows* kDepth == 16 ? 2 : 1)
    direct(const __grid_constant__ DirectParams p) {
  constexpr int kTiles = kRows / 16;
  constexpr int kOctets = kTokens / 8;
  ptx::let_next_grid_start();

  const int warp = warp_index();
  const int warps = ptx::block_threads() / kWarpThreads;
  const auto [unit, slice] = p.split.divide(ptx::block_index());
  const Tile tile = p.order.at(unit, 0);
  const int first_chunk = slice * warps + warp;
  const int stride = p.split.value() * warps;
  const auto chunks = static_cast<int>(ceil_div(p.weight.row_bytes, 128));
  const int quad = lane_index() / 4;
  const int tokens_left = p.epilogue.tokens - tile.token - quad;

  const uint8_t* weight_rows[kRows / 8];
  const uint8_t* x_rows[kOctets];
#pragma unroll
  for (int r = 0; r < kRows / 8; ++r) {
    weight_rows[r] = p.weight.data + tile.batch * p.weight.batch_stride +
                     p.epilogue.rows.in_weight(tile.row + 8 * r + quad) * p.weight.row_stride;
  }
#pragma unroll
  for (int i = 0; i < kOctets; ++i) {
    x_rows[i] = p.x.data + tile.batch * p.x.batch_stride + (tile.token + 8 * i + quad) * p.x.row_stride;
  }

  Chunk<kRows> weights[kDepth];
  Chunk<kTokens> inputs[kDepth];
  const auto read_weight = [&](int slot, int chunk) {
    weights[slot].read(weight_rows, chunk, p.weight.row_bytes,
                       [](const void* from, int) { return ptx::load_streaming(from); });
  };
  const auto read_x = [&](int slot, int chunk) {
    inputs[slot].read(x_rows, chunk, p.weight.row_bytes, [&](const void* from, int octet) {
      return 8 * octet < tokens_left ? ptx::load_global<uint4>(from) : uint4{};
    });
  };

  if (!p.constant_weight) ptx::wait_for_previous_grid();
#pragma unroll
  for (int slot = 0; slot < kDepth; ++slot) read_weight(slot, first_chunk + slot * stride);

  // Shared memory holds every warp's sums as they lie in its registers, and then the inbox.
  constexpr int kFragmentBytes = kWarpThreads * sizeof(float4);
  constexpr int kWarpBytes = kTiles * kOctets * kFragmentBytes;
  const SharedAddress fragments = ptx::shared_base() + kHeaderBytes + lane_index() * sizeof(float4);
  const Inbox inbox{ptx::shared_base() + kHeaderBytes + warps * kWarpBytes, kOctets, 1, 1, p.split, slice, 0};
  const bool split = p.split.value() > 1;
  if (split) {
    if (ptx::thread_index() == 0) inbox.open(kTiles);
    ptx::cluster_arrive();
  }

  ptx::wait_for_previous_grid();
#pragma unroll
  for (int slot = 0; slot < kDepth; ++slot) read_x(slot, first_chunk + slot * stride);
  if (warp == 0 && p.epilogue.bias.data != nullptr) {
    ptx::prefetch_l2(address_of(p.epilogue.bias, 0, 0, p.epilogue.rows.in_weight(tile.row + lane_index())));
  }

  Sums<float, kTokens> sums[kTiles] = {};
#pragma unroll 1
  for (int chunk = first_chunk; chunk < chunks;) {
#pragma unroll
    for (int slot = 0; slot < kDepth; ++slot, chunk += stride) {
#pragma unroll
      for (int i = 0; i < 2 * kTiles * kOctets; ++i) {
        const int half = i / (kTiles * kOctets), t = i / kOctets % kTiles, octet = i % kOctets;
        const uint4 upper = weights[slot].parts[2 * t][half], lower = weights[slot].parts[2 * t + 1][half];
        const uint4 x = inputs[slot].parts[octet][half];
        using T = typename Codec<kFormat>::Operand;
        ptx::mma<T>(sums[t].octets[octet], {upper.x, lower.x, upper.y, lower.y}, {x.x, x.y});
        ptx::mma<T>(sums[t].octets[octet], {upper.z, lower.z, upper.w, lower.w}, {x.z, x.w});
      }
      read_weight(slot, chunk + kDepth * stride);
      read_x(slot, chunk + kDepth * stride);
    }
  }

#pragma unroll
  for (int i = 0; i < kTiles * kOctets; ++i) {
    ptx::store_shared(fragments + warp * kWarpBytes + i * kFragmentBytes,
                      to_floats<kFormat>(sums[i / kOctets].octets[i % kOctets]));
  }
  ptx::sync_block();
  if (split) ptx::cluster_wait();
  if (warp >= 4) return;

  const Finisher<kFormat, 1> finisher(p.epilogue, tile.batch, tile.row, kRows);
  if (warp < kTiles) {
    inbox.send<kOctets>(16 * warp, 0, [&](int octet) {
      float4 total{};
#pragma unroll 4
      for (int w = 0; w < warps; ++w) {
        const auto v = ptx::load_shared<float4>(fragments + w * kWarpBytes + (warp * kOctets + octet) * kFragmentBytes);
        total = {total.x + v.x, total.y + v.y, total.z + v.z, total.w + v.w};
      }
      return total;
    });
  }
  ptx::sync_threads(1, kWarpgroupThreads);
  inbox.wait();
  finisher.finish(inbox.share_of(0, 0, tile.token));
}

}  // namespace hotgemm
