// Which tile of the output a block works on.
#pragma once

#include <hotgemm/tile/numbers.h>

namespace hotgemm {

// A tile's first weight row and first token.
struct Tile {
  int batch, row, token;
};

// A tile's place within its unit.
struct Member {
  int row, token;
};

// A unit is the tiles of the blocks that share operands. Units are numbered across a band of tokens, then along the
// weight's rows, so that those in flight cover a patch that fits L2. Odd bands run backwards, to start on warm rows.
//
//   rows ->   0  2  4  6
//   tokens    1  3  5  7
//     |      14 12 10  8
//     v      15 13 11  9
struct TileOrder {
  int units, row_units, full_bands;
  Divisor per_batch, per_band, band_width, last_band_width;
  Divisor row_members;
  int token_members;
  int tile_rows, tile_tokens;

  [[nodiscard]] HOTGEMM_CONSTEXPR Member member(int index) const {
    const auto [token, row] = row_members.divide(index);
    return {row, token};
  }

  [[nodiscard]] HOTGEMM_CONSTEXPR Tile at(int unit, Member member) const {
    const auto [batch, in_batch] = per_batch.divide(unit);
    const auto [band, in_band] = per_band.divide(in_batch);
    const auto [along, across] = (band < full_bands ? band_width : last_band_width).divide(in_band);
    return {batch, ((band % 2 == 0 ? along : row_units - 1 - along) * row_members.value() + member.row) * tile_rows,
            ((band * band_width.value() + across) * token_members + member.token) * tile_tokens};
  }
};

}  // namespace hotgemm
