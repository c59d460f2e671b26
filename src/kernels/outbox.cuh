// The wide kernel's short way out, for 16-bit results that need only scales and a bias: round in registers, transpose
// with stmatrix, store with TMA. A tile leaves in rounds, which may wait until the next tile's wgmmas are under way.
#pragma once

#include "kernels/epilogue.cuh"

namespace hotgemm {

// One warpgroup's. A piece is 64 rows by 16 tokens: one stmatrix in each warp, and one box for TMA.
template <Format kFormat, int kStack, int kTokens>
class Outbox {
 public:
  HOTGEMM_DEVICE Outbox(const WideParams& p, SharedAddress staging, int barrier)
      : p_(p), staging_(staging), barrier_(barrier) {}

  // `corner` is the warpgroup's own part of the tile.
  template <class Product>
  HOTGEMM_DEVICE void fill(const Product& product, const Tile& corner) {
    corner_ = corner;
    round_ = 0;
    const bool half = kFormat == Format::kF16 || (kFormat != Format::kBf16 && p_.epilogue.out.dtype == HOTGEMM_F16);
    half ? round_to<f16>(product) : round_to<bf16>(product);
  }

  [[nodiscard]] HOTGEMM_DEVICE bool empty() const { return round_ == kRounds; }

  HOTGEMM_DEVICE void send_round() {
    ptx::tma_store_wait<0>();
    ptx::sync_threads(barrier_, kWarpgroupThreads);
    const int lane = lane_index();
    const SharedAddress to = Slab<>{staging_}.at(lane / 16 * 8 + lane % 8, warp() * 32 + lane / 8 % 2 * 16);
#pragma unroll
    for (int i = 0; i < kPieces; ++i) {
      if (i / kRoundPieces == round_) ptx::store_matrices_transposed(to + i % kRoundPieces * kPieceBytes, pieces_[i]);
    }
    ptx::fence_async_proxy();
    ptx::sync_threads(barrier_, kWarpgroupThreads);
    if (ptx::elect_one()) {
#pragma unroll
      for (int lap = 0; lap < kRoundPieces / 4; ++lap) store_piece(4 * lap + warp());
      ptx::tma_store_commit();
    }
    ptx::sync_warp();
    ++round_;
  }

  HOTGEMM_DEVICE void send_all() {
#pragma unroll 1
    while (!empty()) send_round();
  }

  // Shared memory must outlive the stores that read it.
  HOTGEMM_DEVICE void close() {
    send_all();
    ptx::tma_store_wait<0>();
  }

 private:
  static constexpr int kPieceBytes = 16 * kSlabRowBytes;
  static constexpr int kRowPieces = kTokens / 16;
  static constexpr int kPieces = kStack * kRowPieces;
  static constexpr int kRoundPieces = kStagingBytes / kPieceBytes;
  static constexpr int kRounds = ceil_div(kPieces, kRoundPieces);

  static HOTGEMM_DEVICE int warp() { return ptx::thread_index() / kWarpThreads % 4; }

  template <class Out, class Product>
  HOTGEMM_DEVICE void round_to(const Product& product) {
#pragma unroll
    for (int s = 0; s < kStack; ++s) {
      const int row = corner_.row + s * kGroupRows + warp() * 16 + lane_index() / 4;
      const RowTerms upper = row_terms<kFormat>(p_.epilogue, row);
      const RowTerms lower = row_terms<kFormat>(p_.epilogue, row + 8);
      const auto rounded = [&](int octet) {
        float2 by{1, 1};
        if constexpr (has_outer_scales(kFormat)) {
          by = token_scales(p_.epilogue, corner_.token + 8 * octet + lane_index() % 4 * 2);
        }
        const float4 v = product.sums(s, octet);
        return uint2{ptx::round_pair<Out>(upper(v.x * by.x), upper(v.y * by.y)),
                     ptx::round_pair<Out>(lower(v.z * by.x), lower(v.w * by.y))};
      };
#pragma unroll
      for (int i = 0; i < kRowPieces; ++i) {
        const uint2 first = rounded(2 * i);
        const uint2 second = rounded(2 * i + 1);
        pieces_[s * kRowPieces + i] = {first.x, first.y, second.x, second.y};
      }
    }
  }

  HOTGEMM_DEVICE void store_piece(int slot) const {
    const int piece = round_ * kRoundPieces + slot;
    const int3 at{corner_.row + piece / kRowPieces * kGroupRows, corner_.token + piece % kRowPieces * 16,
                  corner_.batch};
    if (piece < kPieces) ptx::tma_store(p_.out_map, at, staging_ + slot * kPieceBytes);
  }

  const WideParams& p_;
  const SharedAddress staging_;
  const int barrier_;
  Tile corner_ = {};
  int round_ = kRounds;
  uint4 pieces_[kPieces] = {};
};

}  // namespace hotgemm
