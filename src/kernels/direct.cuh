// The direct family, for a few tokens: weights go from DRAM straight into mma fragments, with no ring to set up.
//
// A block has 16 or 32 rows, and the warps of a cluster take turns at the steps. The order of K inside an mma is free
// as long as both operands agree, so a lane reads whole runs of 16 bytes.
#pragma once

#include <hotgemm/tile/sums.cuh>

#include "kernels/epilogue.cuh"
#include "kernels/formats.cuh"
#include "kernels/inbox.cuh"

namespace hotgemm {

// A warp's product over its own steps, of which it holds kDepth in registers. Rows and tokens past the end repeat the
// last, and their results are dropped.
template <Format kFormat, int kRows, int kTokens, int kDepth>
class StreamedProduct {
 public:
  HOTGEMM_DEVICE StreamedProduct(const DirectParams& p, const Tile& tile) : p_(p) {
#pragma unroll
    for (int r = 0; r < kRows / 8; ++r) {
      rows_[r] = kept(p.epilogue.rows.in_weight(tile.row + 8 * r + lane_index() / 4));
      weight_rows_[r] = kept(p.weight.row(tile.batch, rows_[r]));
    }
#pragma unroll
    for (int i = 0; i < kOctets; ++i) {
      x_rows_[i] = kept(p.x.row(tile.batch, lesser(8 * i + lane_index() / 4, p.epilogue.tokens - 1)));
    }
  }

  // Takes every `stride`-th step from `first` on. Calls before_x() when the first weights are on their way.
  template <class BeforeX>
  HOTGEMM_DEVICE void run(int first, int stride, BeforeX before_x) {
    uint32_t offset = first * kStepBytes + lane_index() % 4 * 16;
    const uint32_t jump = stride * kStepBytes;
#pragma unroll
    for (int slot = 0; slot < kDepth; ++slot) read_weight(slot, offset + slot * jump);
    before_x();
#pragma unroll
    for (int slot = 0; slot < kXDepth; ++slot) read_x(slot, offset + slot * jump);

#pragma unroll 1
    while (true) {
#pragma unroll
      for (int slot = 0; slot < kDepth; ++slot, offset += jump) {
        if (offset / kStepBytes * kStepBytes >= static_cast<uint32_t>(p_.weight.row_bytes)) return;
        multiply(slot);
        read_weight(slot, offset + kDepth * jump);
        read_x(slot % kXDepth, offset + kXDepth * jump);
      }
    }
  }

  [[nodiscard]] HOTGEMM_DEVICE float4 sums(int tile, int octet) const {
    return to_floats<kFormat>(sums_[tile].octets[octet]);
  }

 private:
  using Operand = typename Codec<kFormat>::Operand;
  static constexpr bool kDecoded = is_decoded(kFormat);
  static constexpr int kOctets = kTokens / 8;
  static constexpr uint32_t kStepBytes = geometry(kFormat).weight_bytes();
  static constexpr int kWeightRuns = kStepBytes / 64;
  static constexpr int kXRuns = geometry(kFormat).x_bytes() / 64;
  static constexpr int kXDepth = kDecoded ? 1 : kDepth;  // x comes from L2, and here takes more registers than codes do

  HOTGEMM_DEVICE void read_weight(int slot, uint32_t offset) {
    const auto inside = [&](int run) { return offset + 64 * run < static_cast<uint32_t>(p_.weight.row_bytes); };
    if (kDecoded && !inside(0)) return;  // codes come in whole steps
#pragma unroll
    for (int i = 0; i < kRows / 8 * kWeightRuns; ++i) {
      const int r = i / kWeightRuns, run = i % kWeightRuns;
      weight_[slot][r][run] =
          kDecoded || inside(run) ? ptx::load_streaming(weight_rows_[r] + offset + 64 * run) : uint4{};
      if constexpr (is_int4(kFormat)) {
        const uint32_t entry = offset / 16 * p_.scales.groups_per_step / 4 * p_.scales.weight_pitch + rows_[r];
        entries_[slot][r] = ptx::load_global<uint32_t>(static_cast<const uint32_t*>(p_.scales.weight) + entry);
      }
    }
  }

  // The part of x that goes with the weight's bytes at `offset`.
  HOTGEMM_DEVICE void read_x(int slot, uint32_t offset) {
    constexpr int kRunDistance = kDecoded ? 16 : 64;
    offset *= kXRuns / kWeightRuns;
#pragma unroll
    for (int i = 0; i < kOctets * kXRuns; ++i) {
      const int octet = i / kXRuns, run = i % kXRuns;
      const bool inside = offset + kRunDistance * run < static_cast<uint32_t>(p_.x.row_bytes);
      x_[slot][octet][run] = inside ? ptx::load_global<uint4>(x_rows_[octet] + offset + kRunDistance * run) : uint4{};
    }
  }

  static HOTGEMM_DEVICE uint32_t word(const uint4& run, int i) {
    return i == 0 ? run.x : (i == 1 ? run.y : (i == 2 ? run.z : run.w));
  }

  [[nodiscard]] HOTGEMM_DEVICE Codec<kFormat> codec(int slot, int r) const {
    if constexpr (is_int4(kFormat)) {
      return Codec<kFormat>(entries_[slot][r]);
    } else {
      return {};
    }
  }

  // Word i of a run of codes holds word i of each of four runs of x: see `code_bit`.
  HOTGEMM_DEVICE void multiply(int slot) {
#pragma unroll
    for (int i = 0; i < 2 * kXRuns * (kRows / 16); ++i) {
      const int tile = i % (kRows / 16), pair = i / (kRows / 16) % 2, part = i / (kRows / 16) / 2;
      const auto& upper = weight_[slot][2 * tile];
      const auto& lower = weight_[slot][2 * tile + 1];
      uint4 a[2];
      if constexpr (kDecoded) {
        decode_fragments(a, {codec(slot, 2 * tile), codec(slot, 2 * tile + 1)}, word(upper[0], part),
                         word(lower[0], part));
      } else {
        a[pair] = {word(upper[part], 2 * pair), word(lower[part], 2 * pair), word(upper[part], 2 * pair + 1),
                   word(lower[part], 2 * pair + 1)};
      }
#pragma unroll
      for (int octet = 0; octet < kOctets; ++octet) {
        const auto& x = x_[slot % kXDepth][octet];
        const auto b = [&](int j) { return kDecoded ? word(x[j % kXRuns], part) : word(x[part], j); };
        ptx::mma<Operand>(sums_[tile].octets[octet], a[pair], {b(2 * pair), b(2 * pair + 1)});
      }
    }
  }

  const DirectParams& p_;
  int rows_[kRows / 8];
  const uint8_t* weight_rows_[kRows / 8];
  const uint8_t* x_rows_[kOctets];
  uint4 weight_[kDepth][kRows / 8][kWeightRuns] = {};
  uint32_t entries_[kDepth][kRows / 8] = {};
  uint4 x_[kXDepth][kOctets][kXRuns];
  Sums<SumOf<Operand>, kTokens> sums_[kRows / 16] = {};
};

template <Format kFormat, int kRows, int kTokens, int kDepth>
__global__ void __launch_bounds__(kDirectMaxWarps* kWarpThreads, direct_is_light(kRows, kDepth) ? 2 : 1)
    direct(const __grid_constant__ DirectParams p) {
  constexpr int kTiles = kRows / 16;
  constexpr int kOctets = kTokens / 8;
  ptx::let_next_grid_start();

  const int warp = warp_index();
  const int warps = ptx::block_threads() / kWarpThreads;
  const Divisor::Result unit = p.split.divide(ptx::block_index());
  const auto [batch, row_tile] = p.row_tiles.divide(unit.quotient);
  const Tile tile{batch, row_tile * kRows, 0};
  const bool split = p.split.value() > 1;

  // Shared memory holds every warp's sums as they lie in its registers, and then the inbox.
  constexpr int kFragmentBytes = kWarpThreads * sizeof(float4);
  constexpr int kWarpBytes = kTiles * kOctets * kFragmentBytes;
  const Inbox inbox{ptx::shared_base() + kHeaderBytes + warps * kWarpBytes, kOctets, 1, 1, p.split, unit.remainder, 0};

  StreamedProduct<kFormat, kRows, kTokens, kDepth> product(p, tile);
  if (!p.constant_weight) ptx::wait_for_previous_grid();
  product.run(inbox.slice * warps + warp, p.split.value() * warps, [&] {
    if (split) {
      if (ptx::thread_index() == 0) inbox.open(kTiles);
      ptx::cluster_arrive();
    }
    if (warp == 0) prefetch_row_terms<kFormat>(p.epilogue, tile.row + lane_index());
    ptx::wait_for_previous_grid();
  });

  const SharedAddress fragments = ptx::shared_base() + kHeaderBytes + lane_index() * sizeof(float4);
#pragma unroll
  for (int i = 0; i < kTiles * kOctets; ++i) {
    ptx::store_shared(fragments + warp * kWarpBytes + i * kFragmentBytes, product.sums(i / kOctets, i % kOctets));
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
  finisher.finish(inbox.share_of(0, 0, 1, tile.token));
}

}  // namespace hotgemm
