// The wide kernel's epilogue for the common cases with 16-bit results: finish and round in registers, transpose
// with stmatrix, store with TMA. A tile leaves in rounds, which may wait until the next tile's wgmmas are under way.
#pragma once

#include "kernels/epilogue/generic.cuh"
#include "kernels/epilogue/piece.cuh"
#include "kernels/sm90/wide.h"

namespace hotgemm {

// Each warpgroup has its own. A piece is 64 rows by 16 tokens: one stmatrix in each warp, and one box for TMA.
template <class F, int kMRepeat, int kTokens>
class TmaEpilogue {
 public:
  HOTGEMM_DEVICE TmaEpilogue(const PersistentParams& p, SharedAddress staging, int barrier)
      : p_(p), staging_(staging), barrier_(barrier) {}

  // Loads a tile's addend, untransposed, into the registers that its results will take. Call it only while empty().
  HOTGEMM_DEVICE void fetch_addend(const Tile& corner) {
    if (!is(Output::kAdded) || has_addend_) return;
    has_addend_ = true;
    const EpilogueParams& e = p_.epilogue;
    const int row = corner.row + warp() * 16;
    const int token = corner.token + lane_index() / 4;
    const uint8_t* const first = address_of(e.addend, corner.batch, token, row + lane_index() % 4 * 2);
    const uint8_t* from = first;
    int previous = 0;
    for_each_fragment(kMRepeat, [&](uint32_t& upper, uint32_t& lower, int m, int fragment) {
      from = fragment == 0 ? first + 2 * m * kRepeatRows : from + (fragment - previous) * 16 * e.addend.row_stride;
      previous = fragment;
      const int rows_left = token + 8 * fragment < corner.token_end ? e.rows.count - row - m * kRepeatRows : 0;
      upper = rows_left > 0 ? ptx::load_global<uint32_t>(from) : 0;
      lower = rows_left > 8 ? ptx::load_global<uint32_t>(from + 16) : 0;
    });
  }

  // `corner` is the warpgroup's own part of the tile.
  template <class Mainloop>
  HOTGEMM_DEVICE void fill(const Mainloop& mainloop, const Tile& corner) {
    corner_ = corner;
    round_ = 0;
    if (F::format().quantizes_x() ? p_.epilogue.out.dtype == HOTGEMM_F16 : F::format().x == XType::kF16) {
      fill_as<f16>(mainloop);
    } else {
      fill_as<bf16>(mainloop);
    }
  }

  [[nodiscard]] HOTGEMM_DEVICE bool empty() const { return round_ * kRoundPieces >= pieces_in_use(); }

  HOTGEMM_DEVICE void send_round() {
    ptx::tma_store_wait<0>();
    ptx::sync_threads(barrier_, kWarpgroupThreads);
    const SharedAddress to = lane_address(staging_);
#pragma unroll
    for (int i = 0; i < kPieces; ++i) {
      if (i / kRoundPieces == round_) ptx::store_matrices<true>(to + i % kRoundPieces * kOutPieceBytes, pieces_[i]);
    }
    store_pieces<kRoundPieces>(round_ * kRoundPieces, staging_);
    ++round_;
  }

  // Sends a whole tile through a stage of the ring, which has room for it, and so never waits for a store.
  HOTGEMM_DEVICE void send_through(SharedAddress stage) const {
    static_assert(kPieces * kOutPieceBytes <=
                  kMRepeat * kRepeatRows * F::format().step().weight_bytes() + kTokens * F::format().step().x_bytes());
    const SharedAddress to = lane_address(stage);
#pragma unroll
    for (int i = 0; i < kPieces; ++i) {
      ptx::store_matrices<true>(to + i * kOutPieceBytes, pieces_[i]);
      if (i % 4 == 3 || i == kPieces - 1) store_pieces<4>(i / 4 * 4, stage + i / 4 * 4 * kOutPieceBytes);
    }
  }

  HOTGEMM_DEVICE void send_all() {
#pragma unroll 1
    while (!empty()) send_round();
  }

 private:
  static constexpr int kRowPieces = ceil_div(kTokens, 16);
  static constexpr int kPieces = kMRepeat * kRowPieces;
  static constexpr int kRoundPieces = staging_bytes(F::format(), kMRepeat* kRepeatRows, kTokens) / kOutPieceBytes;

  static HOTGEMM_DEVICE int warp() { return ptx::thread_index() / kWarpThreads % 4; }

  // Where the tokens are an odd number of fragments, a repeat's last piece overlaps the one before.
  static HOTGEMM_CONSTEXPR int first_token(int piece) { return lesser(piece % kRowPieces * 16, kTokens - 16); }

  [[nodiscard]] HOTGEMM_DEVICE bool is(Output output) const {
    if (kIsStacked<F> && output == Output::kAdded) return false;
    return tma_epilogue_takes(output, F::format(), kMRepeat * kRepeatRows, kTokens) && p_.output == output;
  }
  [[nodiscard]] HOTGEMM_DEVICE int pieces_in_use() const { return is(Output::kGated) ? kRowPieces : kPieces; }

  // Calls f(its two registers, m, fragment) for each fragment of the first `repeats` repeats along M.
  template <class Function>
  HOTGEMM_DEVICE void for_each_fragment(int repeats, Function f) {
#pragma unroll
    for (int i = 0; i < repeats * kRowPieces; ++i) {
      f(pieces_[i].x, pieces_[i].y, i / kRowPieces, first_token(i) / 8);
      f(pieces_[i].z, pieces_[i].w, i / kRowPieces, first_token(i) / 8 + 1);
    }
  }

  template <class Out, class Mainloop>
  HOTGEMM_DEVICE void fill_as(const Mainloop& mainloop) {
    const EpilogueParams& e = p_.epilogue;
    const int row = corner_.row + warp() * 16;
    RowTerms terms[kMRepeat][2];
#pragma unroll
    for (int i = 0; i < 2 * kMRepeat; ++i) {
      const int own = row + i / 2 * kRepeatRows + i % 2 * 8 + lane_index() / 4;
      terms[i / 2][i % 2] = row_terms<F>(e, corner_, own).times(e.alpha);
    }
    const auto scaled = [&](int m, int fragment) {
      float2 by{1, 1};
      if constexpr (F::format().has_token_scales())
        by = token_scales<F>(e, corner_, corner_.token + 8 * fragment + lane_index() % 4 * 2);
      const float4 v = mainloop.sums(m, fragment);
      return float4{terms[m][0](v.x * by.x), terms[m][0](v.y * by.y), terms[m][1](v.z * by.x), terms[m][1](v.w * by.y)};
    };

    if (is(Output::kGated)) {
      // The gates are the first repeat and their partners the second, so each pair is in one thread.
      with_activation<true>(e.activation, [&](auto f) {
        for_each_fragment(1, [&](uint32_t& upper, uint32_t& lower, int, int fragment) {
          const float4 gate = scaled(0, fragment), up = scaled(kMRepeat - 1, fragment);
          upper = ptx::round_pair<Out>(f(gate.x, up.x), f(gate.y, up.y));
          lower = ptx::round_pair<Out>(f(gate.z, up.z), f(gate.w, up.w));
        });
      });
      corner_.row = e.rows.in_half(corner_.row);
    } else if (is(Output::kAdded)) {
      fetch_addend(corner_);
      has_addend_ = false;
      const auto add = [&](uint32_t& pair, float low, float high) {
        pair = ptx::transpose_matrix(pair);
        pair = ptx::round_pair<Out>(fmaf(e.beta, ptx::widen<Out>(static_cast<uint16_t>(pair)), low),
                                    fmaf(e.beta, ptx::widen<Out>(static_cast<uint16_t>(pair >> 16)), high));
      };
      for_each_fragment(kMRepeat, [&](uint32_t& upper, uint32_t& lower, int m, int fragment) {
        const float4 v = scaled(m, fragment);
        add(upper, v.x, v.y);
        add(lower, v.z, v.w);
      });
    } else {
      for_each_fragment(kMRepeat, [&](uint32_t& upper, uint32_t& lower, int m, int fragment) {
        const float4 v = scaled(m, fragment);
        upper = ptx::round_pair<Out>(v.x, v.y);
        lower = ptx::round_pair<Out>(v.z, v.w);
      });
    }
  }

  // The address that this lane gives stmatrix for a piece.
  static HOTGEMM_DEVICE SharedAddress lane_address(SharedAddress piece) {
    const int lane = lane_index();
    return Slab<>{piece}.at(lane / 16 * 8 + lane % 8, warp() * 32 + lane / 8 % 2 * 16);
  }

  // Once all four warps have written them, they take turns to store kCount pieces from `first` on.
  template <int kCount>
  HOTGEMM_DEVICE void store_pieces(int first, SharedAddress from) const {
    ptx::fence_async_proxy();
    ptx::sync_threads(barrier_, kWarpgroupThreads);
    if (ptx::elect_one()) {
#pragma unroll
      for (int lap = 0; lap < ceil_div(kCount, 4); ++lap) {
        const int slot = 4 * lap + warp();
        const int piece = first + slot;
        if (slot < kCount && piece < pieces_in_use()) send_piece(piece, from + slot * kOutPieceBytes);
      }
      ptx::tma_store_commit();
    }
    ptx::sync_warp();
  }

  HOTGEMM_DEVICE void send_piece(int piece, SharedAddress from) const {
    const int row = corner_.row + piece / kRowPieces * kRepeatRows, token = corner_.token + first_token(piece);
    store_piece<F>(p_.out_map, corner_, row, token, from);
  }

  const PersistentParams& p_;
  const SharedAddress staging_;
  const int barrier_;
  Tile corner_ = {};
  int round_ = kPieces;
  bool has_addend_ = false;
  uint4 pieces_[kPieces] = {};
};

}  // namespace hotgemm
