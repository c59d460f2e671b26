// How a product's output is cut into tiles, and in which order blocks take them.
#pragma once

#include <hotgemm/tile/numbers.h>

namespace hotgemm {

// A tile's matrix in the batch, its first weight row and its first token. Tokens from `token_end` on don't exist.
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
  Divisor per_batch, per_band, band_width, last_band_width;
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

  // The same, where one tile holds all tokens and a unit is one tile.
  [[nodiscard]] HOTGEMM_CONSTEXPR Tile along_rows(int unit) const {
    const auto [batch, along] = per_batch.divide(unit);
    return {batch, along * tile_rows, 0, tokens};
  }
};

// Blocks of a cluster are numbered member * split + slice: members multicast operands, and slices divide K.
struct SchedulerParams {
  Divisor cluster, split;
  int steps;
  int multicast;  // the members of a cluster
  Raster raster;
};

}  // namespace hotgemm
