// The upright kernel's epilogue, for the same cases as tma.cuh. A warp's sums already lie as the output does, so
// each warp stores its own, and none waits for another. In a layer of experts, it may also quantize them.
#pragma once

#include <hotgemm/tile/accumulator.cuh>
#include <hotgemm/tile/slab.cuh>

#include "kernels/element.cuh"
#include "kernels/epilogue/activation.cuh"
#include "kernels/epilogue/piece.cuh"
#include "kernels/prologue/norm_quant.cuh"
#include "kernels/sm90/upright.h"

namespace hotgemm {

// The weight's row that a column of an upright tile stands for. Under a gate, the tile's first half is gates and its
// second their partners. Columns past the end are clamped to the last row.
template <int kRows>
HOTGEMM_DEVICE int weight_row(const Rows& rows, const Tile& tile, int column) {
  const int partner = column >= kRows / 2 ? (rows.count - kRows) / 2 : 0;
  return lesser(rows.gated ? tile.row / 2 + column + partner : tile.row + column, rows.count - 1);
}

// One warp's part of one tile. A piece is 16 tokens by 64 rows, and one box for TMA.
template <class F, int kMRepeat, int kRows>
class UprightTmaEpilogue {
 public:
  using TileSums = Accumulator<float, kRows>[kMRepeat];

  HOTGEMM_DEVICE UprightTmaEpilogue(const PersistentParams& p, const Tile& tile) : p_(p), e_(p.epilogue), tile_(tile) {}

  HOTGEMM_DEVICE void prefetch() const {
    const int column = lesser(lane_index() * 8, kRows - 1);
    if (e_.bias.data != nullptr)
      ptx::prefetch_l2(address_of(e_.bias, expert(), 0, weight_row<kRows>(e_.rows, tile_, column)));
    if (!adds()) return;
#pragma unroll
    for (int i = 0; i < kMRepeat * ceil_div(kRows, 2 * kPieceRows); ++i) {
      const int piece = i / kMRepeat * 2 + lane_index() % 2;
      ptx::prefetch_l2(addend_at(first_token(i % kMRepeat) + lane_index() / 2, piece * kPieceRows));
    }
  }

  // The warp has room for `slots` pieces at `staging`.
  HOTGEMM_DEVICE void send(TileSums& sums, SharedAddress staging, int slots) const {
    if (kIsStacked<F> && tile_.token + 16 * warp_index() >= tile_.token_end) return;
    if (e_.alpha != 1 || e_.bias.data != nullptr) add_bias(sums);
    const bool half = F::format().is_16_bit() ? F::format().x == XType::kF16 : e_.out.dtype == HOTGEMM_F16;
    half ? send_as<f16>(sums, staging, slots) : send_as<bf16>(sums, staging, slots);
  }

 private:
  static constexpr int kPieceRows = 64;

  [[nodiscard]] HOTGEMM_DEVICE int expert() const { return kIsStacked<F> ? tile_.batch : 0; }
  [[nodiscard]] HOTGEMM_DEVICE bool adds() const { return !kIsStacked<F> && p_.output == Output::kAdded; }

  [[nodiscard]] HOTGEMM_DEVICE int first_token(int m) const {
    return tile_.token + m * kRepeatRows + ptx::thread_index() / kWarpThreads * 16;
  }

  // The last token and pair of rows stand in for those past the edge, whose results TMA drops.
  [[nodiscard]] HOTGEMM_DEVICE const uint8_t* addend_at(int token, int column) const {
    return address_of(e_.addend, tile_.batch, lesser(token, tile_.token_end - 1), 0) +
           int64_t{2} * lesser(tile_.row + column, e_.rows.count - 2);
  }

  // Each lane reads the bias of every 32nd column, and hands it to the lanes that have that column's sums.
  HOTGEMM_DEVICE void add_bias(TileSums& sums) const {
    float biases[ceil_div(kRows, kWarpThreads)] = {};
    if (e_.bias.data != nullptr) {
#pragma unroll
      for (int i = 0; i < ceil_div(kRows, kWarpThreads); ++i) {
        biases[i] =
            load_element(e_.bias, expert(), 0, weight_row<kRows>(e_.rows, tile_, i * kWarpThreads + lane_index()));
      }
    }
#pragma unroll
    for (int i = 0; i < kRows / 4; ++i) {
      const int fragment = i / 2, odd = i % 2;
      const float bias = ptx::shuffle(biases[fragment / 4], fragment % 4 * 8 + lane_index() % 4 * 2 + odd);
#pragma unroll
      for (int j = 0; j < 2 * kMRepeat; ++j) {
        float& sum = sums[j / 2].fragments[fragment][j % 2 * 2 + odd];
        sum = fmaf(sum, e_.alpha, bias);
      }
    }
  }

  template <class Out>
  HOTGEMM_DEVICE void send_as(const TileSums& sums, SharedAddress staging, int slots) const {
    const auto plain = [&](int m, int fragment, int e) { return sums[m].fragments[fragment][e]; };
    const auto added = [&](int m, int fragment, int e) {
      const auto pair = ptx::load_global<uint32_t>(
          addend_at(first_token(m) + lane_index() / 4 + e / 2 * 8, 8 * fragment + lane_index() % 4 * 2));
      return fmaf(e_.beta, ptx::widen<Out>(static_cast<uint16_t>(pair >> e % 2 * 16)), plain(m, fragment, e));
    };
    if (p_.output == Output::kPlain) return send_pieces<Out, kRows>(tile_.row, staging, slots, plain);
    if (adds()) return send_pieces<Out, kRows>(tile_.row, staging, slots, added);
    if constexpr (upright_can_gate(kRows)) {
      with_activation<true>(e_.activation, [&](auto f) {
        send_pieces<Out, kRows / 2>(tile_.row / 2, staging, slots, [&](int m, int fragment, int e) {
          return f(plain(m, fragment, e), plain(m, fragment + kRows / 16, e));
        });
      });
    }
  }

  // result(m, fragment, element) is a lane's value in kColumns columns of the output, from `first_column` on. Where
  // those are not whole pieces, the last piece overlaps the one before. So all are worked out before any is stored,
  // which also keeps an addend that is the output from being read after it has been written.
  template <class Out, int kColumns, class Result>
  HOTGEMM_DEVICE void send_pieces(int first_column, SharedAddress staging, int slots, Result result) const {
    int slot = 0;
#pragma unroll
    for (int m = 0; m < kMRepeat; ++m) {
      uint2 pairs[kColumns / 8];
#pragma unroll
      for (int i = 0; i < kColumns / 8; ++i) {
        pairs[i] = {ptx::round_pair<Out>(result(m, i, 0), result(m, i, 1)),
                    ptx::round_pair<Out>(result(m, i, 2), result(m, i, 3))};
      }
      if constexpr (kIsStacked<F> && kColumns == kScaleBlock) {
        if (p_.out_scales != nullptr) return send_quantized<Out>(pairs, first_column, Slab<>{staging});
      }
#pragma unroll
      for (int piece = 0; piece < ceil_div(kColumns, kPieceRows); ++piece) {
        const int column = lesser(piece * kPieceRows, kColumns - kPieceRows);
        const Slab<> through{staging + slot * kOutPieceBytes};
        if (slot == 0) ptx::tma_store_wait<0>();
        ptx::sync_warp();
#pragma unroll
        for (int i = 0; i < kPieceRows / 8; i += 2) {
          const uint2 left = pairs[column / 8 + i], right = pairs[column / 8 + i + 1];
          ptx::store_matrices<false>(through.fragment_address(0, 16 * i), {left.x, left.y, right.x, right.y});
        }
        send_piece(first_column + column, first_token(m), through);
        slot = slot + 1 == slots ? 0 : slot + 1;
      }
    }
  }

  // Hands the next product its x as `prepare` would have: a block of fp8 codes and a scale for each token, whose
  // results lie in one quad. The codes fill one piece, in which TMA takes two for an element.
  template <class Out>
  HOTGEMM_DEVICE void send_quantized(const uint2 (&pairs)[kScaleBlock / 8], int first_column, Slab<> through) const {
    static_assert(kMRepeat == 1);
    ptx::tma_store_wait<0>();
    ptx::sync_warp();
#pragma unroll
    for (int lower = 0; lower < 2; ++lower) {
      const auto value = [&](int i) {
        return ptx::widen<Out>(static_cast<uint16_t>((lower != 0 ? pairs[i / 2].y : pairs[i / 2].x) >> i % 2 * 16));
      };
      float largest = 0;
#pragma unroll
      for (int i = 0; i < kScaleBlock / 4; ++i) largest = larger_magnitude(largest, value(i));
      const Scaling<XQuantization::kFp8Block> scaling{largest_of_lanes(largest, 4)};
      const int in_piece = lane_index() / 4 + 8 * lower, token = first_token(0) + in_piece;
      if (lane_index() % 4 == 0 && token < tile_.token_end) {
        ptx::store_global(p_.out_scales + int64_t{first_column / kScaleBlock} * p_.out_scale_pitch + token,
                          scaling.scale(1));
      }
      const float factor = scaling.factor();
#pragma unroll
      for (int i = 0; i < kScaleBlock / 8; ++i) {
        const uint32_t codes = ptx::round_pair_to_e4m3(value(2 * i) * factor, value(2 * i + 1) * factor);
        ptx::store_shared(through.at(in_piece, 8 * i) + lane_index() % 4 * 2, static_cast<uint16_t>(codes));
      }
    }
    send_piece(first_column / 2, first_token(0), through);
  }

  HOTGEMM_DEVICE void send_piece(int column, int token, Slab<> through) const {
    ptx::fence_async_proxy();
    ptx::sync_warp();
    if (ptx::elect_one()) {
      store_piece<F>(p_.out_map, tile_, column, token, through.base);
      ptx::tma_store_commit();
    }
  }

  const PersistentParams& p_;
  const EpilogueParams& e_;
  const Tile tile_;
};

}  // namespace hotgemm
