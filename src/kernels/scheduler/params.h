// How a product's output is cut into tiles, and in which order blocks take them.
#pragma once

#include <hotgemm/hotgemm.h>
#include <hotgemm/tile/numbers.h>

namespace hotgemm {

// A tile's matrix in the batch or its expert, its first weight row and its first token. Tokens from `token_end` on
// don't exist.
struct Tile {
  int batch, row, token, token_end;

  [[nodiscard]] HOTGEMM_CONSTEXPR Tile shifted(int rows, int tokens = 0) const {
    return {batch, row + rows, token + tokens, token_end};
  }
};

// A tile's place within its unit.
struct Member {
  int row, token;
};

// A unit is the tiles of the blocks that multicast to each other. Units are numbered across a band of tokens, then
// along the weight's rows, so that those in flight cover an area that fits L2. Odd bands run backwards, to start on
// rows that are still there.
//
//   rows ->   0  2  4  6
//   tokens    1  3  5  7
//     |      14 12 10  8
//     v      15 13 11  9
struct Raster {
  int units, row_units, full_bands;
  Divisor per_batch;  // or, in a grouped product, per entry of its table
  Divisor per_band, band_width, last_band_width;
  Divisor row_members;
  int token_members;
  int tile_rows, tile_tokens, tokens;

  [[nodiscard]] HOTGEMM_CONSTEXPR Member member(int index) const {
    const auto [token, row] = row_members.divide(index);
    return {row, token};
  }

  [[nodiscard]] HOTGEMM_CONSTEXPR Tile at(int unit, Member member) const {
    const auto [batch, in_batch] = per_batch.divide(unit);
    const auto [band, in_band] = per_band.divide(in_batch);
    const auto [along, across] = (band < full_bands ? band_width : last_band_width).divide(in_band);
    return {batch, ((band % 2 == 0 ? along : row_units - 1 - along) * row_members.value() + member.row) * tile_rows,
            ((band * band_width.value() + across) * token_members + member.token) * tile_tokens, tokens};
  }
};

// One tile's worth of an expert's tokens, in a table that experts/sort.cuh writes. An expert's tiles come in bands,
// which share each piece of the weight while it is in L2. A band of no tokens ends the table.
struct alignas(8) TokenTile {
  static constexpr int kMostInABand = 16;

  int band_start;  // its first token
  int fields;      // the three below; bit-fields would cost a kernel several registers

  static HOTGEMM_CONSTEXPR TokenTile of(int band_start, int band_tokens, int place_in_band, int expert) {
    return {band_start, band_tokens << 16 | place_in_band << 12 | expert};
  }
  [[nodiscard]] HOTGEMM_CONSTEXPR int band_tokens() const { return fields >> 16; }
  [[nodiscard]] HOTGEMM_CONSTEXPR int place_in_band() const { return fields >> 12 & 15; }
  [[nodiscard]] HOTGEMM_CONSTEXPR int expert() const { return fields & 0xFFF; }
};

// Where a grouped product finds its tiles.
struct Routing {
  const TokenTile* table;  // null for a lone token, whose slots are a tile each
  hotgemm_matrix ids;      // that token's
  int experts;
  // Whether a kernel ahead of this one has waited for the routing, which can then be read before this one's own wait.
  bool settled;
};

// Blocks of a cluster are numbered member * split + slice: members multicast operands, and slices divide K.
struct SchedulerParams {
  Divisor cluster, split;
  int steps;
  int multicast;  // the members of a cluster
  Raster raster;
  Routing routing;
};

}  // namespace hotgemm
